//! Makes, mends, adopts and removes the children of grids.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_controller::api::{Api, Error, NODE, is_leaving, name, namespace, text, title};
use holdfast_controller::mirror::{EVERYTHING, Mirror, Objects, Scope, values};
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::Part;
use holdfast_controller::status::{self, Fault};
use serde_json::{Map, Value, json};
use tokio::sync::Notify;

use super::crds::SERVICE_GRID;
use super::grid::{self, GRID_NAME, GridKind, KINDS, controller};

/// A child that was refused is offered again after this long, as the cause may lie elsewhere.
const RECONSIDER: Duration = Duration::from_secs(15);

pub struct Grids {
    pub wake: Arc<Notify>,
    pub nodes: Mirror,
    pub families: [Family; 3],
}

pub struct Family {
    pub kind: GridKind,
    pub grids: Mirror,
    pub children: Mirror,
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

fn look(child: Option<&Value>) -> u64 {
    digest(
        child.map(|it| {
            (&it["spec"], ["uid", "labels", "annotations", "ownerReferences"].map(|key| &it["metadata"][key]))
        }),
    )
}

fn only_labels(node: Value) -> Value {
    let metadata = &node["metadata"];
    json!({"metadata": {"name": name(&node), "resourceVersion": metadata["resourceVersion"], "labels": metadata["labels"]}})
}

impl Grids {
    pub fn follow(part: &Part) -> Self {
        let wake = Arc::default();
        let follow = |kind, scope| Mirror::follow(&part.api, kind, &scope, &wake);
        let family = |kind: GridKind| Family {
            kind,
            grids: follow(kind.grid, EVERYTHING),
            children: follow(kind.child, Scope { labels: GRID_NAME, ..EVERYTHING }),
        };
        Self { nodes: follow(NODE, Scope { trim: only_labels, ..EVERYTHING }), families: KINDS.map(family), wake }
    }

    /// Returns what it could not do.
    pub async fn pass(&self, api: &Api, written: &mut Written) -> Result<Vec<String>, Unready> {
        let nodes = self.nodes.objects()?;
        let mut problems = Vec::new();
        for family in &self.families {
            let (Ok(grids), Ok(children)) = (family.grids.objects(), family.children.objects()) else { continue };
            for grid in values(&grids).filter(|it| !is_leaving(it)) {
                let error = family.tend(api, grid, &nodes, &children, written).await.err().filter(|it| !it.is_race());
                problems.extend(error.map(|it| format!("{} {}: {it}", family.kind.grid.name, title(grid))));
            }
        }
        written.earlier = std::mem::take(&mut written.current);
        Ok(problems)
    }
}

impl Family {
    async fn tend(
        &self,
        api: &Api,
        grid: &Value,
        nodes: &Objects,
        children: &Objects,
        written: &mut Written,
    ) -> Result<(), Error> {
        let kind = self.kind.grid;
        let own = (self.kind.grid, &self.grids);
        let units = grid::units(grid, values(nodes));
        // With no unit yet, a child is rehearsed for an imagined one, so that a bad template is told of at once.
        let is_rehearsal = units.is_empty() && kind != SERVICE_GRID;
        let wanted = match grid::children(kind, grid, &if is_rehearsal { ["unit"].into() } else { units }) {
            Ok(wanted) => wanted,
            // What runs stays as it is.
            Err(fault) => return status::show(api, own, grid, grid["status"].clone(), Some(&fault)).await,
        };
        if let Some(patch) = grid::pruning(grid) {
            return api.patch(kind, grid, "", patch).await.map(|it| self.grids.note(it));
        }
        let mut states = Map::new();
        let mut fault = None;
        let mut trouble = Ok(());
        for (unit, child) in &wanted {
            let live = children.get(&title(child)).map(|it| &*it.object).filter(|_| !is_rehearsal);
            states.extend(live.filter(|it| is_child(it, grid)).map(|it| (unit.clone(), it["status"].clone())));
            let key = digest((child, is_rehearsal));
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
        for child in values(children).filter(|it| is_child(it, grid) || is_orphan(it, grid)) {
            if !kept.contains(&name(child)) && !is_leaving(child) && self.still_stands(api, grid).await? {
                api.delete(self.kind.child, child).await?;
            }
        }
        trouble?;
        let status =
            if kind == SERVICE_GRID { states.remove("").unwrap_or_default() } else { json!({"states": states}) };
        status::show(api, own, grid, status, fault.as_ref()).await
    }

    /// Word of a child can come before word of its grid's deletion, which may have been meant to orphan it.
    async fn still_stands(&self, api: &Api, grid: &Value) -> Result<bool, Error> {
        let fresh = api.get(&self.kind.grid.path_of(grid)).await?.unwrap_or_default();
        Ok(!is_leaving(&fresh) && ["uid", "generation"].iter().all(|it| fresh["metadata"][it] == grid["metadata"][it]))
    }

    async fn write(
        &self,
        api: &Api,
        grid: &Value,
        wanted: &Value,
        live: Option<&Value>,
        is_rehearsal: bool,
    ) -> Result<Write, Error> {
        let kind = self.kind.child;
        let at = Instant::now();
        let untouched = |fault| Write { left_as: look(live), fault, at };
        let about = |why: &str| format!("{} {}: {why}", kind.name, name(wanted));
        // One that has lost its label is not followed.
        let unlabelled = if live.is_none() && !is_rehearsal { api.get(&kind.path_of(wanted)).await? } else { None };
        let outcome = match live.or(unlabelled.as_ref()) {
            None if is_rehearsal => api.rehearse(kind, wanted.clone()).await.map(|()| None),
            None => api.create(kind, wanted.clone()).await.map(Some),
            Some(live) if is_leaving(live) => return Err(Error { code: 409, why: about("it is being deleted") }),
            Some(live) if is_child(live, grid) || is_orphan(live, grid) && self.still_stands(api, grid).await? => {
                api.replace(kind, grid::mended(live, wanted)).await.map(Some)
            }
            Some(live) => {
                let why = controller(live)
                    .map_or(format!("it exists, without the label {GRID_NAME}={}", name(grid)), |it| {
                        format!("it belongs to {} {}", text(&it["kind"]), text(&it["name"]))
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

fn is_child(object: &Value, grid: &Value) -> bool {
    controller(object).is_some_and(|it| it["uid"] == grid["metadata"]["uid"])
}

fn is_orphan(object: &Value, grid: &Value) -> bool {
    controller(object).is_none()
        && namespace(object) == namespace(grid)
        && object["metadata"]["labels"][GRID_NAME] == name(grid)
}
