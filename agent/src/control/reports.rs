//! The routes that only read: status, lists, and why.

use holdfast_core::pod::lookup::{self, Name};
use holdfast_core::report::status::{Part, Status};
use holdfast_core::report::words::age;
use holdfast_core::report::{List, PodRow};
use holdfast_core::server::Query;
use jiff::Timestamp;
use serde::Serialize;

use super::json;
use super::places::Places;
use super::survey::{Known, Survey};
use crate::agent::Agent;
use crate::clock;
use crate::server::reply::{Refusal, Reply};
use crate::task::{blocking, lock};

type Answer = Result<Reply, Refusal>;

fn list(items: Vec<impl Serialize>) -> Answer {
    json(&List { time: clock::now(), items })
}

/// Whether a `namespace/name` is in the namespace that the query asks for, if it asks for one.
fn is_within(query: &Query, title: &str) -> bool {
    let own = title.split_once('/').map_or("", |(own, _)| own);
    query.first("namespace").is_none_or(|it| it == own || it == holdfast_core::local::plain(own))
}

fn rows(agent: &Agent, survey: &Survey) -> Vec<PodRow> {
    survey.pods.iter().map(|it| survey.explain(agent, it).pod).collect()
}

fn manifests(agent: &Agent) -> Vec<String> {
    lock(&agent.store.faults).values().flatten().cloned().collect()
}

fn hold(agent: &Agent, now: Timestamp) -> Option<String> {
    let it = super::hold::report(agent);
    let reason = if it.reason.is_empty() { String::new() } else { format!(" ({})", it.reason) };
    Some(format!("for another {}{reason}; deferred changes: {}", age(now, it.until?), it.deferred.len()))
}

/// The `namespace/name` that the query means, among these.
fn meant<'a>(agent: &Agent, query: &Query, titles: &'a [String]) -> Result<String, String> {
    let name = |title: &'a String| title.split_once('/').map(|(namespace, name)| Name { namespace, name });
    let (typed, known) = (query.first("pod").unwrap_or_default(), Vec::from_iter(titles.iter().filter_map(name)));
    lookup::find(typed, query.first("namespace"), &agent.name, &known).map(|it| format!("{}/{}", it.namespace, it.name))
}

pub async fn status(agent: &Agent) -> Answer {
    let (survey, places) = (Survey::take(agent).await, Places::of(agent));
    let certificates = blocking(move || Ok::<_, String>(crate::certificate::survey(&places))).await;
    let (time, runtime, pressure) = (clock::now(), agent.runtime.state.borrow().clone(), agent.facts.borrow().pressure);
    let pressure =
        [("MemoryPressure", pressure.memory), ("DiskPressure", pressure.disk), ("PIDPressure", pressure.pids)];
    let lasted = age(time.checked_sub(agent.began.elapsed()).unwrap_or(time), time);
    let status = Status {
        node: agent.name.clone(),
        time,
        checks: Vec::new(),
        pods: rows(agent, &survey),
        agent: Part::new(format!("holdfast {}, running for {lasted}", env!("CARGO_PKG_VERSION")), None),
        uplink: survey.uplink,
        runtime: Part::new(format!("{} {}", runtime.name, runtime.version), survey.runtime),
        network: Some(Part::new(lock(&agent.chain).clone(), agent.network_ready().err())),
        plugins: Some(survey.plugins),
        certificates: certificates.map_err(Refusal::internal)?,
        disks: survey.disks,
        pressure: pressure.into_iter().filter(|(_, holds)| *holds).map(|(name, _)| name.into()).collect(),
        manifests: manifests(agent),
        faults: agent.faults.report(),
        hold: hold(agent, time),
        tunnel: lock(&agent.tunnel).clone(),
        peer_health: lock(&agent.peer_health).clone(),
    };
    json(&status.judged())
}

pub async fn pods(agent: &Agent, query: &Query) -> Answer {
    let mut rows = rows(agent, &Survey::take(agent).await);
    rows.retain(|it| is_within(query, &it.title()));
    list(rows)
}

pub async fn volumes(agent: &Agent, query: &Query) -> Answer {
    let Survey { pods, strays, .. } = Survey::take(agent).await;
    list(pods.into_iter().flat_map(|it| it.volumes).chain(strays).filter(|it| is_within(query, &it.pod)).collect())
}

pub async fn plugins(agent: &Agent) -> Answer {
    list(Survey::take(agent).await.plugins)
}

/// A pod that has gone is still known here, while it has events.
pub fn events(agent: &Agent, query: &Query) -> Answer {
    let mut events = agent.events.recent();
    if query.first("pod").is_some() {
        let present = agent.board.all().into_iter().map(|it| it.pod.title());
        let titles = Vec::from_iter(events.iter().filter_map(|it| it.pod.clone()).chain(present));
        let title = meant(agent, query, &titles).map_err(Refusal::not_found)?;
        events.retain(|it| it.pod.as_ref() == Some(&title));
    }
    events.retain(|it| is_within(query, it.pod.as_deref().unwrap_or_default()));
    list(events)
}

pub async fn why(agent: &Agent, query: &Query) -> Answer {
    let survey = Survey::take(agent).await;
    // A pod that is not here at all may have been lost on its way.
    let unknown = |why: String| {
        let outage = survey.uplink.outage(clock::now()).map(|it| format!("no new pod can arrive, as {it}"));
        Refusal::not_found(Vec::from_iter([why].into_iter().chain(manifests(agent)).chain(outage)).join("\n"))
    };
    let title = meant(agent, query, &Vec::from_iter(survey.pods.iter().map(|it| it.pod.title()))).map_err(unknown)?;
    // While one pod replaces another, the new one is meant, and what holds the old one up is what it waits for.
    let (listed, leaving): (Vec<&Known>, _) =
        survey.pods.iter().filter(|it| it.pod.title() == title).partition(|it| it.is_listed);
    let mut all = listed.into_iter().chain(leaving).map(|it| survey.explain(agent, it));
    let mut why = all.next().unwrap_or_default();
    if !why.findings.is_empty() {
        for mut finding in all.flat_map(|it| it.findings) {
            finding.waits_for = format!("the earlier pod of this name, which waits for {}", finding.waits_for);
            why.findings.push(finding);
        }
    }
    json(&why)
}
