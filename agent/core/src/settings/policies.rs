//! The settings of the CPU, memory and topology policies, as far as they can be judged without the machine.

use std::collections::BTreeMap;

use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, invalid};
use serde::Deserialize;

use super::Error;
use super::kind::Kind;
use super::layers::Values;
use crate::model::Amounts;
use crate::pod::huge;
use crate::policy::ids::{self, Ids};

const CPU_OPTIONS: &str = "cpuManagerPolicyOptions";
const TOPOLOGY_OPTIONS: &str = "topologyManagerPolicyOptions";
const DEFAULT_MOST_NODES: usize = 8;

/// `None` is a policy that is off.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policies {
    pub cpu: Option<CpuOptions>,
    pub reserved_cpus: Ids,
    /// The reserved bytes of each NUMA node.
    pub memory: Option<BTreeMap<u32, u64>>,
    pub topology: Option<Topology>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuOptions {
    pub whole_cores: bool,
    pub across_nodes: bool,
    pub strict_reservation: bool,
    pub by_cache: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    pub alignment: Alignment,
    pub pod_scope: bool,
    pub closest: bool,
    pub most_nodes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alignment {
    BestEffort,
    Restricted,
    SingleNumaNode,
}

impl Policies {
    pub fn any(&self) -> bool {
        self.cpu.is_some() || self.memory.is_some() || self.topology.is_some()
    }
}

pub(super) fn read(values: &Values) -> Result<Policies, Error> {
    let at = |key: &'static str| move |cause: Invalid| Error::new(values.place(key), cause.to_string());
    let reserved_cpus = reserved_cpus(values).map_err(at("reservedSystemCPUs"))?;
    let is_static = values.text("cpuManagerPolicy") == "static";
    let reserves = |key| Quantity::deserialize(&values.get(key)["cpu"]).is_ok_and(|it| it > Quantity::default());
    if is_static && reserved_cpus.is_empty() && !reserves("kubeReserved") && !reserves("systemReserved") {
        return Err(at("cpuManagerPolicy")(
            "static needs reservedSystemCPUs, or cpu in kubeReserved or systemReserved".into(),
        ));
    }
    let cpu = cpu_options(values, is_static).map_err(at(CPU_OPTIONS))?;
    let is_pinned = values.text("memoryManagerPolicy") == "Static";
    let memory = reserved_memory(values, is_pinned).map_err(at("reservedMemory"))?;
    if is_pinned && memory.is_empty() {
        return Err(at("memoryManagerPolicy")("Static needs reservedMemory".into()));
    }
    let topology = topology(values).map_err(at(TOPOLOGY_OPTIONS))?;
    Ok(Policies { cpu: is_static.then_some(cpu), reserved_cpus, memory: is_pinned.then_some(memory), topology })
}

fn reserved_cpus(values: &Values) -> Result<Ids, Invalid> {
    let cpus = ids::parse(values.text("reservedSystemCPUs"))?;
    match ["systemReservedCgroup", "kubeReservedCgroup"].into_iter().find(|key| !values.text(key).is_empty()) {
        Some(key) if !cpus.is_empty() => Err(invalid!("cannot be set together with {key}")),
        _ => Ok(cpus),
    }
}

fn options<'a>(values: &'a Values, key: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
    values.get(key).as_object().into_iter().flatten().filter_map(|(name, it)| Some((name.as_str(), it.as_str()?)))
}

fn switch(name: &str, text: &str) -> Result<bool, Invalid> {
    Kind::Bool.read_flags(&[text]).map(|it| it == true).map_err(|cause| invalid!("{name}: {cause}"))
}

fn cpu_options(values: &Values, is_static: bool) -> Result<CpuOptions, Invalid> {
    let mut all = CpuOptions::default();
    for (name, text) in options(values, CPU_OPTIONS) {
        let slot = match name {
            _ if !is_static => return Err("needs cpuManagerPolicy: static".into()),
            "full-pcpus-only" => &mut all.whole_cores,
            "distribute-cpus-across-numa" => &mut all.across_nodes,
            "strict-cpu-reservation" => &mut all.strict_reservation,
            "prefer-align-cpus-by-uncorecache" => &mut all.by_cache,
            "align-by-socket" | "distribute-cpus-across-cores" => {
                return Err(invalid!("{name} is an alpha option, and is not supported"));
            }
            _ => return Err(invalid!("{name:?} is not an option of the static policy")),
        };
        *slot = switch(name, text)?;
    }
    if all.across_nodes && all.by_cache {
        return Err("distribute-cpus-across-numa and prefer-align-cpus-by-uncorecache exclude each other".into());
    }
    Ok(all)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Reservation {
    numa_node: u32,
    limits: Amounts,
}

fn reserved_memory(values: &Values, is_pinned: bool) -> Result<BTreeMap<u32, u64>, Invalid> {
    let rows = Option::<Vec<Reservation>>::deserialize(values.get("reservedMemory")).map_err(Invalid::of)?;
    let mut all = BTreeMap::new();
    for Reservation { numa_node: node, limits } in rows.into_iter().flatten() {
        for (kind, amount) in limits {
            let cause = match kind.as_str() {
                _ if amount <= Quantity::default() => "must be above zero",
                "memory" if all.insert(node, amount.value().unsigned_abs()).is_some() => "is there twice",
                "memory" => continue,
                _ if huge::page_size(&kind).is_none() => "is not memory or huge pages",
                _ if is_pinned => {
                    "must equal what kubeReserved and systemReserved have, and they cannot have huge pages"
                }
                _ => continue,
            };
            return Err(invalid!("{kind:?} of NUMA node {node} {cause}"));
        }
    }
    Ok(all)
}

fn topology(values: &Values) -> Result<Option<Topology>, Invalid> {
    let alignment = match values.text("topologyManagerPolicy") {
        "best-effort" => Alignment::BestEffort,
        "restricted" => Alignment::Restricted,
        "single-numa-node" => Alignment::SingleNumaNode,
        _ => return Ok(None),
    };
    let pod_scope = values.text("topologyManagerScope") == "pod";
    let mut it = Topology { alignment, pod_scope, closest: false, most_nodes: DEFAULT_MOST_NODES };
    for (name, text) in options(values, TOPOLOGY_OPTIONS) {
        match name {
            "prefer-closest-numa-nodes" => it.closest = switch(name, text)?,
            "max-allowable-numa-nodes" => {
                let most = text.parse().ok().filter(|most| *most >= DEFAULT_MOST_NODES);
                it.most_nodes =
                    most.ok_or_else(|| invalid!("{name}: {text:?} is not a number from {DEFAULT_MOST_NODES} up"))?;
            }
            _ => return Err(invalid!("{name:?} is not an option of the topology policies")),
        }
    }
    Ok(Some(it))
}
