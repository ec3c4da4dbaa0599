//! What the leader writes: rosters and questions, and what the webhooks could not do as it passed.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use holdfast_controller::event::{self, Severity};
use holdfast_controller::mirror::values;
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::{Complaints, random_name};
use holdfast_formats::peers::vote::Question;
use holdfast_formats::peers::{MAX_MEMBERS, NAMESPACE, QUESTION, ROSTER, ROUND, SITE_ID};
use holdfast_kube::{Api, Error, Patch, Selection, annotation, entry, metadata, name, readiness, strings};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Resource;
use serde_json::json;

use super::shield::{self, VERDICT_ANNOTATION, condition};
use super::tally::{Standing, Verdict};
use super::{Health, TICK};

const AT_ONCE: usize = 16;
/// The least time between two questions, however fast nodes go missing.
const HASTE: Duration = Duration::from_secs(3);
/// A shielded node's pods are read again after this long.
const RESYNC: Duration = Duration::from_secs(30);

/// The two run apart, so that a backlog of pods cannot make the votes run out.
pub async fn perform(health: &Health, api: &Api) -> Infallible {
    let mut settled = BTreeMap::new();
    tokio::select! {
        never = repeat(async || post_notices(health, api).await) => never,
        never = repeat(async || settle_nodes(health, api, &mut settled).await) => never,
    }
}

async fn repeat(mut pass: impl AsyncFnMut() -> Result<Vec<String>, Unready>) -> Infallible {
    let mut complaints = Complaints::default();
    loop {
        // What keeps a pass from starting has been logged where it arose.
        complaints.set(pass().await.unwrap_or_default());
        tokio::time::sleep(TICK).await;
    }
}

fn trouble<T>(doing: &str, outcome: Result<T, Error>) -> Option<String> {
    outcome.err().filter(|it| it.code != 409).map(|error| format!("cannot {doing}: {error}"))
}

async fn post_notices(health: &Health, api: &Api) -> Result<Vec<String>, Unready> {
    let count = health.count()?;
    let mut left = BTreeMap::clone(&*health.notices.objects()?);
    let mut writes = Vec::new();
    let mut problems = Vec::new();
    for (id, site) in &count.sites {
        problems.extend((site.size > MAX_MEMBERS).then(|| {
            format!("site {} has more than the limit of {MAX_MEMBERS} nodes, so it gets no verdicts", site.name)
        }));
        for key in [(!site.roster.is_empty()).then_some(ROSTER), (!site.missed.is_empty()).then_some(QUESTION)]
            .into_iter()
            .flatten()
        {
            let seen = left.remove(&format!("{NAMESPACE}/{key}-{id}"));
            let (old, age) =
                seen.as_ref().map_or(("", Duration::MAX), |it| (entry(&it.object, key), it.since.elapsed()));
            let is_same = || serde_json::from_str::<Question>(old).is_ok_and(|it| it.subjects == site.missed);
            let new = match key {
                ROSTER => json!(site.roster).to_string(),
                _ if age < HASTE || age < ROUND && is_same() => continue,
                _ => json!(Question { round: random_name().map_err(Unready::of)?, subjects: site.missed.clone() })
                    .to_string(),
            };
            if new != old {
                let labels = strings([(SITE_ID, &**id)]);
                let wanted = ConfigMap {
                    metadata: ObjectMeta { labels, ..metadata(NAMESPACE, &format!("{key}-{id}")) },
                    data: strings([("site", &*site.name), (key, &new)]),
                    ..ConfigMap::default()
                };
                writes.push((seen.map(|it| it.object), Some(wanted)));
            }
        }
    }
    writes.extend(left.into_values().map(|it| (Some(it.object), None)));
    let outcomes = stream::iter(writes).map(async |(seen, wanted)| match (seen, wanted) {
        (Some(seen), Some(wanted)) => api.patch(&*seen, "", Patch::Merge(json!(wanted))).await.map(drop),
        (None, Some(wanted)) => api.create(&wanted).await.map(drop),
        (Some(seen), None) => api.delete(&*seen).await,
        (None, None) => Ok(()),
    });
    let outcomes: Vec<_> = outcomes.buffer_unordered(AT_ONCE).collect().await;
    problems.extend(outcomes.into_iter().filter_map(|it| trouble("write a site's ConfigMap", it)));
    Ok(problems)
}

/// `settled` has the standing that each lost node's pods were last brought in line with, and when.
async fn settle_nodes(
    health: &Health,
    api: &Api,
    settled: &mut BTreeMap<String, (Standing, Instant)>,
) -> Result<Vec<String>, Unready> {
    let nodes = health.nodes.objects()?;
    let mut problems = Vec::new();
    settled.retain(|node, _| nodes.get(node).is_some_and(|it| readiness(&it.object) == "Unknown"));
    for node in values(&nodes) {
        let count = health.count()?;
        let standing = count.standings.get(name(node));
        problems.extend(trouble("write a Node", mark(health, api, node, standing).await));
        // A node that has left its site, and is still lost, is like any other.
        let abandoned = settled.get(name(node)).map(|it| Standing { verdict: Verdict::Undecided, ..it.0.clone() });
        let Some(standing) = standing.cloned().or(abandoned).filter(|_| readiness(node) == "Unknown") else {
            continue;
        };
        let is_settled = settled.get(name(node)).is_some_and(|(last, at)| {
            (last.verdict, &last.unready) == (standing.verdict, &standing.unready)
                && (last.verdict != Verdict::Alive || at.elapsed() < RESYNC)
        });
        if !is_settled {
            match settle_pods(api, name(node), &standing).await {
                Ok(true) => drop(settled.insert(name(node).into(), (standing, Instant::now()))),
                outcome => problems.extend(trouble("write a lost node's pods", outcome)),
            }
        }
    }
    Ok(problems)
}

/// Shows the verdict on the Node, and takes off a taint that came while no webhook could answer.
async fn mark(health: &Health, api: &Api, node: &Node, standing: Option<&Standing>) -> Result<(), Error> {
    if standing.is_some_and(|it| it.verdict == Verdict::Pending) {
        return Ok(());
    }
    let word = standing.map(|it| it.verdict.word());
    let taints = shield::taints(node, standing);
    let is_news = annotation(node, VERDICT_ANNOTATION) != word;
    if is_news || taints.is_some() {
        let mut patch = json!({"metadata": {"annotations": {VERDICT_ANNOTATION: word}}});
        if let Some(taints) = taints {
            patch["spec"] = json!({"taints": taints});
        }
        health.nodes.note(api.patch(node, "", Patch::Merge(patch)).await?);
    }
    if let Some(Standing { verdict, summary, .. }) = standing.filter(|_| is_news) {
        let severity = if *verdict == Verdict::Alive { Severity::Normal } else { Severity::Warning };
        event::tell(api, node.object_ref(&()), severity, "PeerVerdict", &format!("{}: {summary}", verdict.word()))
            .await;
    }
    Ok(())
}

/// Returns whether each pod is now as it should be. A replica whose count lags may have undone a write.
async fn settle_pods(api: &Api, node: &str, standing: &Standing) -> Result<bool, Error> {
    let selection = Selection { fields: format!("spec.nodeName={node}"), ..Selection::default() };
    let mut is_settled = true;
    for pod in &api.list::<Pod>(&selection).await? {
        let status = shield::is_ready(pod, standing).map(|it| if it { "True" } else { "False" });
        let Some(status) = status.filter(|it| ![*it, ""].contains(&condition(pod, "Ready"))) else { continue };
        let now = Time(jiff::Timestamp::now());
        let ready =
            json!({"type": "Ready", "status": status, "lastTransitionTime": now, "reason": null, "message": null});
        let written = api.patch(pod, "/status", Patch::Strategic(json!({"status": {"conditions": [ready]}}))).await?;
        is_settled &= condition(&written, "Ready") == status;
    }
    Ok(is_settled)
}
