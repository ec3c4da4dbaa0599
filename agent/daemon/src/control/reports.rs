//! The routes that only read: status, lists, and why.

use holdfast_core::pod::lookup::{self, Name};
use holdfast_core::release::Release;
use holdfast_core::report::status::{Part, Status};
use holdfast_core::report::words::age;
use holdfast_core::report::{List, PodRow};
use holdfast_core::server::Query;
use holdfast_formats::Invalid;
use holdfast_host::task::{blocking, lock};
use holdfast_node::certificate::places::Places;
use holdfast_server::reply::{Refusal, Reply};
use holdfast_store::clock;
use jiff::Timestamp;
use serde::Serialize;

use super::survey::{Known, Survey};
use super::{Handles, json, outage};

type Answer = Result<Reply, Refusal>;

fn list(items: Vec<impl Serialize>) -> Answer {
    json(&List { time: clock::now(), items })
}

/// Whether a `namespace/name` is in the namespace that the query asks for, if it asks for one.
fn is_within(query: &Query, title: &str) -> bool {
    let own = title.split_once('/').map_or("", |(own, _)| own);
    query.first("namespace").is_none_or(|it| it == own || it == holdfast_core::local::plain(own))
}

fn rows(handles: &Handles, survey: &Survey) -> Vec<PodRow> {
    survey.pods.iter().map(|it| survey.explain(handles, it).pod).collect()
}

fn manifests(handles: &Handles) -> Vec<String> {
    lock(&handles.store.faults).values().flatten().cloned().collect()
}

fn hold(handles: &Handles, now: Timestamp) -> Option<String> {
    let it = super::hold::report(handles);
    let reason = if it.reason.is_empty() { String::new() } else { format!(" ({})", it.reason) };
    Some(format!("for another {}{reason}; deferred changes: {}", age(now, it.until?), it.deferred.len()))
}

/// The `namespace/name` that the query means, among these.
fn meant<'a>(handles: &Handles, query: &Query, titles: &'a [String]) -> Result<String, Invalid> {
    let name = |title: &'a String| title.split_once('/').map(|(namespace, name)| Name { namespace, name });
    let typed = query.first("pod").unwrap_or_default();
    let known = Vec::from_iter(titles.iter().filter_map(name));
    lookup::find(typed, query.first("namespace"), &handles.node.name, &known)
        .map(|it| format!("{}/{}", it.namespace, it.name))
}

pub async fn status(handles: &Handles) -> Answer {
    let survey = Survey::take(handles).await;
    let outage = Box::pin(outage::risks(handles, &survey)).await;
    let places = Places::of(&handles.settings, &handles.node.name);
    let certificates = blocking(move || holdfast_node::certificate::survey(&places)).await;
    let time = clock::now();
    let runtime = handles.runtime.state.borrow().clone();
    let pressure = handles.node.facts.borrow().pressure;
    let pressure =
        [("MemoryPressure", pressure.memory), ("DiskPressure", pressure.disk), ("PIDPressure", pressure.pids)];
    let lasted = age(time.checked_sub(handles.node.began.elapsed()).unwrap_or(time), time);
    let status = Status {
        node: handles.node.name.clone(),
        time,
        checks: Vec::new(),
        pods: rows(handles, &survey),
        agent: Part::new(format!("holdfast {}, running for {lasted}", env!("CARGO_PKG_VERSION")), None),
        uplink: survey.uplink,
        runtime: Part::new(format!("{} {}", runtime.name, runtime.version), survey.runtime),
        network: Some(Part::new(
            handles.network.chain_summary(),
            handles.network.check().err().map(|it| it.to_string()),
        )),
        plugins: Some(survey.plugins),
        certificates,
        disks: survey.disks,
        pressure: pressure.into_iter().filter(|(_, holds)| *holds).map(|(name, _)| name.into()).collect(),
        manifests: manifests(handles),
        faults: handles.faults.report(),
        hold: hold(handles, time),
        skew: handles
            .node
            .control_plane
            .borrow()
            .and_then(Release::skew)
            .map(|(what, remedy)| format!("{what}; {remedy}")),
        services: handles.services.borrow().clone(),
        network_policy: handles.enforcer.as_ref().and_then(|it| it.line()),
        storage: handles.storage.borrow().clone(),
        outage,
        link_peers: handles.site.borrow().clone(),
        tunnel: handles.tunnel.borrow().clone(),
        peer_health: handles.peer_health.borrow().clone(),
    };
    json(&status.judged())
}

pub async fn pods(handles: &Handles, query: &Query) -> Answer {
    let mut rows = rows(handles, &Survey::take(handles).await);
    rows.retain(|it| is_within(query, &it.title()));
    list(rows)
}

pub async fn volumes(handles: &Handles, query: &Query) -> Answer {
    let Survey { pods, strays, .. } = Survey::take(handles).await;
    list(pods.into_iter().flat_map(|it| it.volumes).chain(strays).filter(|it| is_within(query, &it.pod)).collect())
}

pub async fn plugins(handles: &Handles) -> Answer {
    list(Survey::take(handles).await.plugins)
}

/// A pod that has gone is still known here, while it has events.
pub fn events(handles: &Handles, query: &Query) -> Answer {
    let mut events = handles.events.recent();
    if query.first("pod").is_some() {
        let present = handles.pods.all().into_iter().map(|it| it.pod.title());
        let titles = Vec::from_iter(events.iter().filter_map(|it| it.pod.clone()).chain(present));
        let title = meant(handles, query, &titles).map_err(Refusal::not_found)?;
        events.retain(|it| it.pod.as_ref() == Some(&title));
    }
    events.retain(|it| is_within(query, it.pod.as_deref().unwrap_or_default()));
    list(events)
}

pub fn connection(handles: &Handles, query: &Query) -> Answer {
    let target = query.first("to").unwrap_or_default().parse().map_err(Refusal::bad)?;
    let views = handles.pods.all();
    let title =
        meant(handles, query, &Vec::from_iter(views.iter().map(|it| it.pod.title()))).map_err(Refusal::not_found)?;
    let view = views.iter().filter(|it| it.pod.title() == title).max_by_key(|it| it.runs());
    let view = view.ok_or_else(|| Refusal::not_found(title))?;
    let Handles { settings, node, pods, service_feed, enforcer, .. } = handles;
    let parts = holdfast_edge::connection::Parts {
        settings,
        node,
        pods,
        feed: service_feed.get(),
        enforcer: enforcer.as_ref(),
    };
    json(&parts.explain(&view.pod, &view.status, &target).map_err(Refusal::not_found)?)
}

pub async fn why(handles: &Handles, query: &Query) -> Answer {
    let survey = Survey::take(handles).await;
    // A pod that is not here at all may have been lost on its way.
    let unknown = |why: Invalid| {
        let outage = survey.uplink.outage(clock::now()).map(|it| format!("no new pod can arrive, as {it}"));
        Refusal::not_found(
            Vec::from_iter([why.to_string()].into_iter().chain(manifests(handles)).chain(outage)).join("\n"),
        )
    };
    let title = meant(handles, query, &Vec::from_iter(survey.pods.iter().map(|it| it.pod.title()))).map_err(unknown)?;
    // While one pod replaces another, the new one is meant, and what holds the old one up is what it waits for.
    let (listed, leaving): (Vec<&Known>, _) =
        survey.pods.iter().filter(|it| it.pod.title() == title).partition(|it| it.is_listed);
    let mut all = listed.into_iter().chain(leaving).map(|it| survey.explain(handles, it));
    let mut why = all.next().unwrap_or_default();
    if !why.findings.is_empty() {
        for mut finding in all.flat_map(|it| it.findings) {
            finding.waits_for = format!("the earlier pod of this name, which waits for {}", finding.waits_for);
            why.findings.push(finding);
        }
    }
    json(&why)
}
