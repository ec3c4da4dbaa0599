//! `apply` and `delete`. Nothing changes unless the whole request passes.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::blocker::Ruling;
use holdfast_core::local::check::{self, Ground};
use holdfast_core::local::item::{Content, Id, Item, Kind};
use holdfast_core::model::{Pod, PodUid};
use holdfast_core::pod::admission::{self, Decision, Room, Tenant};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::{image, support};
use holdfast_core::volume::declared::{Declaration, Declared};
use holdfast_formats::invalid;
use holdfast_host::task::{changed, lock};
use holdfast_proto::cri;
use holdfast_server::reply::{Refusal, Reply};
use holdfast_store::local::{self, Record};
use http::Request;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Handles;

/// The agent keeps them all in memory.
const MAX_OBJECTS: usize = 1000;
/// A runtime that hangs costs only the warnings about images.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Order {
    /// Each with where it was read.
    pub manifests: Vec<(String, Value)>,
    /// For a deletion: objects as a person typed them.
    pub named: Vec<(Kind, String)>,
    pub namespace: Option<String>,
    pub dry_run: bool,
    pub ignore_not_found: bool,
    /// Whether a deletion is answered only once its pods have left the node.
    pub wait: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Receipt {
    pub objects: Vec<Line>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Line {
    #[serde(flatten)]
    pub id: Id,
    /// kubectl's word for what became of it.
    pub result: String,
}

impl Receipt {
    fn note(&mut self, id: &Id, result: &str) {
        self.objects.push(Line { id: id.clone(), result: result.into() });
    }
}

pub async fn list(handles: &Handles) -> Result<Reply, Refusal> {
    let mut all: Vec<Id> = handles.applied.0.lock().await.iter().map(|it| it.id.clone()).collect();
    all.sort();
    super::json(&all)
}

pub async fn apply(handles: Arc<Handles>, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let order = super::body(request).await?;
    super::json(&super::to_the_end(async move { put(&handles, order).await }).await?)
}

pub async fn delete(handles: Arc<Handles>, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let order: Order = super::body(request).await?;
    let own = handles.clone();
    let waits = order.wait && !order.dry_run;
    let mut activity = handles.pods.activity.subscribe();
    let (receipt, pods) = super::to_the_end(async move { remove(&own, order).await }).await?;
    while waits && handles.pods.all().iter().any(|it| pods.contains(it.pod.uid())) {
        changed(&mut activity).await;
    }
    super::json(&receipt)
}

fn refuse_if(mut faults: Vec<String>) -> Result<(), Refusal> {
    if faults.is_empty() {
        return Ok(());
    }
    faults.push("nothing was changed".into());
    Err(Refusal::bad(faults.join("\n")))
}

async fn put(handles: &Handles, order: Order) -> Result<Receipt, Refusal> {
    let mut items = handles.applied.0.lock().await;
    let mut after = items.clone();
    let mut changes = Vec::new();
    let mut receipt = Receipt::default();
    let mut faults = Vec::new();
    for (place, manifest) in order.manifests {
        let take = || {
            let id = Id::of(&manifest, order.namespace.as_deref())?;
            if receipt.objects.iter().any(|it| it.id == id) {
                return Err(invalid!("{id}: is given twice"));
            }
            let at = after.iter().position(|it| it.id == id);
            if at.is_none() && after.len() >= MAX_OBJECTS {
                return Err(invalid!("a node keeps at most {MAX_OBJECTS} local objects"));
            }
            let seniority = at.map_or(after.last().map_or(0, |it| it.seniority + 1), |at| after[at].seniority);
            let record = Record::new(&handles.store, id.clone(), id.tidy(manifest), seniority);
            let read = record.and_then(|record| Ok((record.read(&handles.store, &handles.node.name)?, record)));
            let (item, record) = read.map_err(|why| format!("{id}: {why}"))?;
            if let Some(pod) = item.pod().filter(|it| !it.refusals.is_empty()) {
                return Err(invalid!("{id}: {}", pod.refusals.join("; ")));
            }
            match at {
                Some(at) if after[at].hash == item.hash => {
                    receipt.note(&id, "unchanged");
                    return Ok(());
                }
                Some(at) => {
                    if terms(&after[at]) != terms(&item) {
                        receipt.warnings.push(format!("{id}: a volume that it already has keeps its size and class"));
                    }
                    receipt.note(&id, if id.kind == Kind::Pod { "replaced" } else { "configured" });
                    after[at] = item;
                }
                None => {
                    receipt.note(&id, "created");
                    after.push(item);
                }
            }
            changes.push((id, Some(record)));
            Ok(())
        };
        faults.extend({ take }().err().map(|why| format!("{place}: {why}")));
        if faults.len() >= 20 {
            break;
        }
    }
    refuse_if(faults)?;
    let is_new = |it: &&Item| changes.iter().any(|(id, _)| *id == it.id);
    let new: Vec<&Arc<Pod>> = after.iter().filter(is_new).filter_map(Item::pod).collect();
    for pod in &new {
        let Ok(warnings) = tokio::time::timeout(RUNTIME_PATIENCE, absent_images(handles, pod)).await else { break };
        receipt.warnings.extend(warnings);
    }
    refuse_if(broken(handles, &items, &after))?;
    let misfit = |pod: &&Arc<Pod>| Some(format!("pod {}: {}", pod.title(), misfit(handles, pod, &after)?));
    refuse_if(new.iter().filter_map(misfit).collect())?;
    if !order.dry_run && !changes.is_empty() {
        commit(handles, &changes, &after, &receipt).await?;
        *items = after;
    }
    Ok(receipt)
}

fn terms(item: &Item) -> Option<&holdfast_core::volume::declared::Terms> {
    if let Content::Declared(Declaration::Claim(_, terms)) = &item.content { Some(terms) } else { None }
}

/// Also returns the pods that are to go.
async fn remove(handles: &Handles, order: Order) -> Result<(Receipt, Vec<PodUid>), Refusal> {
    let mut items = handles.applied.0.lock().await;
    let namespace = order.namespace.as_deref();
    let mut named = order.named;
    for (place, manifest) in &order.manifests {
        let id = Id::of(manifest, namespace).map_err(|why| Refusal::bad(format!("{place}: {why}")))?;
        named.push((id.kind, format!("{}/{}", id.namespace, id.name).trim_start_matches('/').into()));
    }
    let known = Vec::from_iter(items.iter().map(|it| &it.id));
    let mut receipt = Receipt::default();
    let mut changes = Vec::<(Id, _)>::new();
    for (kind, typed) in named {
        let id = match check::find(&known, kind, &typed, namespace) {
            Ok(id) => id.clone(),
            Err(why) => match Id::typed(kind, &typed, namespace).filter(|id| local::is_damaged(&handles.store, id)) {
                Some(id) => id,
                None if order.ignore_not_found && matches!(why, check::Miss::NotFound { .. }) => continue,
                None => return Err(Refusal::not_found(why)),
            },
        };
        if changes.iter().all(|(other, _)| *other != id) {
            receipt.note(&id, "deleted");
            changes.push((id, None));
        }
    }
    let (gone, after): (Vec<_>, Vec<_>) =
        items.iter().cloned().partition(|it| changes.iter().any(|(id, _)| *id == it.id));
    refuse_if(broken(handles, &items, &after))?;
    if !order.dry_run {
        commit(handles, &changes, &after, &receipt).await?;
        *items = after;
    }
    Ok((receipt, gone.iter().filter_map(Item::pod).map(|it| it.uid().clone()).collect()))
}

async fn commit(
    handles: &Handles,
    changes: &[(Id, Option<Record>)],
    after: &[Item],
    done: &Receipt,
) -> Result<(), Refusal> {
    let outcome = local::commit(&handles.store, changes, after).await;
    outcome.map_err(|why| Refusal::internal(format!("{why}\nnothing was changed")))?;
    for Line { id, result } in done.objects.iter().filter(|it| it.result != "unchanged") {
        tracing::info!("local {id}: {result}");
    }
    handles.node.outdated.notify_one();
    Ok(())
}

fn broken(handles: &Handles, before: &[Item], after: &[Item]) -> Vec<String> {
    let place = Place { allocatable: handles.node.facts.borrow().allocatable.clone(), ..Place::default() };
    check::faults(
        before,
        after,
        &Ground { history: &lock(&handles.store.history), labels: &handles.node.labels(), place: &place },
    )
}

/// Why this node would not start the pod, or only at another's cost.
fn misfit(handles: &Handles, pod: &Pod, after: &[Item]) -> Option<String> {
    let runtime = handles.runtime.state.borrow().clone();
    let sysctls = &handles.settings.allowed_unsafe_sysctls;
    // A runtime that was never heard seems to offer nothing.
    if runtime.connection > 0 {
        let objects = check::objects(pod, &Declared(&check::declarations(after), &lock(&handles.store.history)));
        let mut all =
            support::refusals(pod, &support::handler(pod, &objects).unwrap_or_default(), &runtime.offer, sysctls);
        all.extend(support::rejections(pod, &runtime.offer, sysctls).into_iter().map(|it| it.message));
        if !all.is_empty() {
            return Some(all.join("; "));
        }
    }
    let views = handles.pods.all();
    let has_ended = |pod: &Pod| views.iter().any(|it| it.pod.uid() == pod.uid() && it.status.phase.is_terminal());
    let local = after.iter().filter_map(Item::pod).filter(|it| it.uid() != pod.uid() && !has_ended(it));
    let others = views.iter().filter(|it| it.active && !it.leaving && !it.pod.is_local()).map(|it| &it.pod);
    // Just after a start, or while the runtime is down, pods are known only by their status.
    let facts = handles.node.facts.borrow().clone();
    let roster = handles.store.roster.borrow().clone();
    let is_unposted = |pod: &Pod| views.iter().all(|it| it.pod.uid() != pod.uid()) && pod.mirror_of().is_none();
    let others = others.chain(roster.api.values().filter(|it| is_unposted(it) && !it.status.phase.is_terminal()));
    let room = Room {
        name: &handles.node.name,
        labels: &handles.node.labels(),
        taints: &[],
        allocatable: &facts.allocatable,
        pressure: facts.pressure,
        tenants: &local.chain(others).map(|pod| Tenant { pod, leaving: false }).collect::<Vec<_>>(),
    };
    match admission::decide(pod, &room) {
        Decision::Admit => None,
        Decision::Await { why, .. } | Decision::Reject(Ruling { message: why, .. }) => Some(why),
    }
}

/// Warnings about what the pod cannot have without a registry.
async fn absent_images(handles: &Handles, pod: &Pod) -> Vec<String> {
    let mut warnings = Vec::new();
    for it in pod.all_containers().filter(|_| handles.runtime.state.borrow().health.is_ok()) {
        let spec =
            cri::ImageSpec { image: image::with_default_tag(&it.image).unwrap_or_default(), ..Default::default() };
        let is_always = image::pull_policy(&it.image, it.image_pull_policy) == holdfast_core::model::PullPolicy::Always;
        let trouble = match handles.images.find(&spec).await {
            Ok(None) => "is not on this node; with no uplink, load it with `holdfast images import`",
            _ if is_always => "has the imagePullPolicy Always, so its first start needs the registry",
            _ => continue,
        };
        warnings.push(format!("pod {}: the image {:?} {trouble}", pod.title(), it.image));
    }
    warnings.dedup();
    warnings
}
