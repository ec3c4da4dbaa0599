//! Makes, mends, adopts and removes the children of grids.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_controller::custom::{Checked, Unchecked};
use holdfast_controller::mirror::{Mirror, Objects, Scope, values};
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::Part;
use holdfast_controller::status::{self, Fault};
use holdfast_kube::{
    Api, Error, Object, Patch, controller, is_controlled_by, is_leaving, kind, label, name, namespace, title,
};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;
use tokio::sync::Notify;

use super::crds::{ChildStates, DeploymentGrid, ServiceGrid, StatefulSetGrid};
use super::grid::{self, Child, GRID_NAME, Grid};

/// A child that was refused is offered again after this long, as the cause may lie elsewhere.
const RECONSIDER: Duration = Duration::from_secs(15);

pub struct Grids {
    pub wake: Arc<Notify>,
    nodes: Mirror<Node>,
    pub deployments: Family<DeploymentGrid>,
    pub stateful_sets: Family<StatefulSetGrid>,
    pub services: Family<ServiceGrid>,
}

pub struct Family<G: Grid> {
    pub grids: Mirror<Checked<G>>,
    children: Mirror<Child<G>>,
}

/// The last write of each child. The API server fills in defaults, so a child never looks as it was asked for, and
/// drift is a change from how it looked after a write. A new leader writes each once, which changes nothing.
#[derive(Default)]
pub struct Written {
    earlier: BTreeMap<u64, Write>,
    /// Those that this pass has met. By the digest of what was wanted, which names the child and its grid.
    current: BTreeMap<u64, Write>,
}

struct Write {
    left_as: u64,
    fault: Option<Fault>,
    at: Instant,
}

fn digest(parts: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    hasher.finish()
}

fn look<K>(child: Option<&Unchecked<K>>) -> u64 {
    digest(child.map(|Unchecked { metadata, spec, .. }| {
        (spec, &metadata.uid, &metadata.labels, &metadata.annotations, json!(metadata.owner_references))
    }))
}

fn only_labels(node: Node) -> Node {
    let ObjectMeta { name, resource_version, labels, .. } = node.metadata;
    Node { metadata: ObjectMeta { name, resource_version, labels, ..ObjectMeta::default() }, ..Node::default() }
}

impl Grids {
    pub fn follow(Part { api, .. }: &Part) -> Self {
        let wake = Arc::default();
        Self {
            nodes: Mirror::follow(api, Scope { trim: only_labels, ..Scope::default() }, &wake),
            deployments: Family::follow(api, &wake),
            stateful_sets: Family::follow(api, &wake),
            services: Family::follow(api, &wake),
            wake,
        }
    }

    pub fn ready(&self) -> Result<(), Unready> {
        self.keys()?;
        self.deployments.children.objects()?;
        self.stateful_sets.children.objects()?;
        self.services.children.objects()?;
        self.nodes.objects().map(drop)
    }

    /// Each grid's label.
    pub fn keys(&self) -> Result<Vec<String>, Unready> {
        Ok([self.deployments.keys()?, self.stateful_sets.keys()?, self.services.keys()?].concat())
    }

    /// Returns what it could not do.
    pub async fn pass(&self, api: &Api, written: &mut Written) -> Result<Vec<String>, Unready> {
        let nodes = self.nodes.objects()?;
        let problems = [
            self.deployments.pass(api, &nodes, written).await,
            self.stateful_sets.pass(api, &nodes, written).await,
            self.services.pass(api, &nodes, written).await,
        ];
        written.earlier = std::mem::take(&mut written.current);
        Ok(problems.concat())
    }
}

impl<G: Grid> Family<G> {
    fn follow(api: &Api, wake: &Arc<Notify>) -> Self {
        Self {
            grids: Mirror::follow(api, Scope::default(), wake),
            children: Mirror::follow(api, Scope { labels: GRID_NAME, ..Scope::default() }, wake),
        }
    }

    fn keys(&self) -> Result<Vec<String>, Unready> {
        Ok(values(&self.grids.objects()?).map(|it| grid::key(it).into()).collect())
    }

    async fn pass(&self, api: &Api, nodes: &Objects<Node>, written: &mut Written) -> Vec<String> {
        let mut problems = Vec::new();
        let (Ok(grids), Ok(children)) = (self.grids.objects(), self.children.objects()) else { return problems };
        for grid in values(&grids).filter(|it| !is_leaving(*it)) {
            let error = self.tend(api, grid, nodes, &children, written).await.err().filter(|it| !it.is_race());
            problems.extend(error.map(|it| format!("{} {}: {it}", kind::<G>(), title(grid))));
        }
        problems
    }

    async fn tend(
        &self,
        api: &Api,
        grid: &Checked<G>,
        nodes: &Objects<Node>,
        children: &Objects<Child<G>>,
        written: &mut Written,
    ) -> Result<(), Error> {
        let units = grid::units(grid::key(grid), values(nodes));
        // With no unit yet, a child is rehearsed for an imagined one, so that a bad template is told of at once.
        let is_rehearsal = units.is_empty() && grid::has_workloads(grid);
        let wanted = match grid::children(grid, &if is_rehearsal { ["unit"].into() } else { units }) {
            Ok(wanted) => wanted,
            // What runs stays as it is.
            Err(fault) => return status::show(api, &self.grids, grid, None, Some(&fault)).await,
        };
        if let Some(patch) = grid::pruning(grid) {
            return api.patch(grid, "", Patch::Merge(patch)).await.map(|it| self.grids.note(it));
        }
        let mut states = BTreeMap::new();
        let mut fault = None;
        let mut trouble = Ok(());
        for (unit, child) in &wanted {
            let live = children.get(&title(child)).map(|it| &*it.object).filter(|_| !is_rehearsal);
            states.extend(live.filter(|it| is_controlled_by(*it, grid)).map(|it| (unit.clone(), it.status.clone())));
            let key = digest((json!(child), is_rehearsal));
            let is_current =
                |it: &Write| it.left_as == look(live) && (it.fault.is_none() || it.at.elapsed() < RECONSIDER);
            let write = match written.earlier.remove(&key).filter(is_current) {
                Some(write) => Ok(write),
                None => self.write(api, grid, child, live, is_rehearsal).await,
            };
            match write {
                Ok(write) => {
                    fault = fault.or(write.fault.clone());
                    written.current.insert(key, write);
                }
                Err(error) => trouble = Err(error),
            }
        }
        let kept = Vec::from_iter(wanted.values().map(name).filter(|_| !is_rehearsal));
        for child in values(children).filter(|it| is_controlled_by(*it, grid) || is_orphan(*it, grid)) {
            if !kept.contains(&name(child)) && !is_leaving(child) && still_stands(api, grid).await? {
                api.delete(child).await?;
            }
        }
        trouble?;
        let shown = match grid::has_workloads(grid) {
            true => ChildStates { states: Some(states), load_balancer: None },
            false => ChildStates {
                states: None,
                load_balancer: states.get("").and_then(|it| it.get("loadBalancer")).cloned(),
            },
        };
        status::show(api, &self.grids, grid, Some(shown), fault.as_ref()).await
    }

    async fn write(
        &self,
        api: &Api,
        grid: &Checked<G>,
        wanted: &Child<G>,
        live: Option<&Child<G>>,
        is_rehearsal: bool,
    ) -> Result<Write, Error> {
        let at = Instant::now();
        let untouched = |fault| Write { left_as: look(live), fault, at };
        let about = |why: &str| format!("{} {}: {why}", kind::<G::Made>(), name(wanted));
        // One that has lost its label is not followed.
        let unlabelled = if live.is_none() && !is_rehearsal { api.reread(wanted).await? } else { None };
        let outcome = match live.or(unlabelled.as_ref()) {
            None if is_rehearsal => api.rehearse(wanted).await.map(|()| None),
            None => api.create(wanted).await.map(Some),
            Some(live) if is_leaving(live) => return Err(Error { code: 409, why: about("it is being deleted") }),
            Some(live) if is_controlled_by(live, grid) || is_orphan(live, grid) && still_stands(api, grid).await? => {
                api.replace(&grid::mended(live, wanted)).await.map(Some)
            }
            Some(live) => {
                let why = controller(live)
                    .map_or(format!("it exists, without the label {GRID_NAME}={}", name(grid)), |it| {
                        format!("it belongs to {} {}", it.kind, it.name)
                    });
                return Ok(untouched(Some(Fault::conflict(about(&why)))));
            }
        };
        match outcome {
            Ok(Some(child)) => {
                let left_as = look(Some(&child));
                self.children.note(child);
                Ok(Write { left_as, fault: None, at })
            }
            Ok(None) => Ok(untouched(None)),
            Err(error) if error.is_refusal() => Ok(untouched(Some(Fault::invalid(about(&error.why))))),
            Err(error) => Err(error),
        }
    }
}

/// Word of a child can come before word of its grid's deletion, which may have been meant to orphan it.
async fn still_stands<K: Object>(api: &Api, grid: &K) -> Result<bool, Error> {
    let identity = |it: &K| (it.meta().uid.clone(), it.meta().generation);
    Ok(api.reread(grid).await?.is_some_and(|fresh| !is_leaving(&fresh) && identity(&fresh) == identity(grid)))
}

fn is_orphan(object: &impl Object, grid: &impl Object) -> bool {
    controller(object).is_none() && namespace(object) == namespace(grid) && label(object, GRID_NAME) == Some(name(grid))
}
