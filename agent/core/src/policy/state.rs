//! Holdings in the kubelet's own two files, so that either agent can take over from the other.

use std::collections::BTreeMap;

use holdfast_formats::{Invalid, invalid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ids::{self, Ids};
use super::memory::{Bank, Banks, Table};
use super::{Block, Holding, Holdings, Policy};
use crate::spew;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum File {
    Cpu,
    Memory,
}

/// By pod and container.
type Entries<T> = BTreeMap<String, BTreeMap<String, T>>;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct CpuState {
    policy_name: String,
    default_cpu_set: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: Entries<String>,
    checksum: u64,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct MemoryState {
    policy_name: String,
    machine_state: Banks,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: Entries<Vec<Block>>,
    checksum: u64,
}

impl CpuState {
    fn sum(&self) -> u64 {
        spew::checksum(&format!(
            "(*state.CPUManagerCheckpoint){{PolicyName:(string){} DefaultCPUSet:(string){} \
             Entries:(map[string]map[string]string){} Checksum:(checksum.Checksum)0}}",
            self.policy_name,
            self.default_cpu_set,
            spew::map(&self.entries, |it| spew::map(it, String::clone)),
        ))
    }
}

impl MemoryState {
    fn sum(&self) -> u64 {
        let table = |Table { total, system_reserved, allocatable, reserved, free }: &Table| {
            format!(
                "<*>{{TotalMemSize:(uint64){total} SystemReserved:(uint64){system_reserved} \
                 Allocatable:(uint64){allocatable} Reserved:(uint64){reserved} Free:(uint64){free}}}"
            )
        };
        let bank = |it: &Bank| {
            format!(
                "<*>{{NumberOfAssignments:(int){} MemoryMap:(map[v1.ResourceName]*state.MemoryTable){} Cells:([]int){}}}",
                it.number_of_assignments,
                spew::map(&it.memory_map, table),
                spew::list(&it.cells),
            )
        };
        let block = |Block { nodes, kind, size }: &Block| {
            format!("{{NUMAAffinity:([]int){} Type:(v1.ResourceName){kind} Size:(uint64){size}}}", spew::list(nodes))
        };
        spew::checksum(&format!(
            "(*state.MemoryManagerCheckpoint){{PolicyName:(string){} MachineState:(state.NUMANodeMap){} \
             Entries:(state.ContainerMemoryAssignments){} Checksum:(checksum.Checksum)0}}",
            self.policy_name,
            spew::map(&self.machine_state, bank),
            spew::map(&self.entries, |it| spew::map(it, |blocks| spew::list(blocks.iter().map(block)))),
        ))
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Invalid> {
    if bytes.is_empty() { Err("it is empty".into()) } else { serde_json::from_slice(bytes).map_err(Invalid::of) }
}

impl File {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Memory];

    /// In the root folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu_manager_state",
            Self::Memory => "memory_manager_state",
        }
    }

    /// Whether the file's policy is in force, so that there is something to record.
    pub fn is_kept(self, policy: Option<&Policy>) -> bool {
        policy
            .is_some_and(|it| if self == Self::Cpu { it.settings.cpu.is_some() } else { it.settings.memory.is_some() })
    }

    fn policy_name(self, policy: Option<&Policy>) -> &'static str {
        match (self, self.is_kept(policy)) {
            (Self::Cpu, true) => "static",
            (Self::Cpu, false) => "none",
            (Self::Memory, true) => "Static",
            (Self::Memory, false) => "None",
        }
    }

    fn check(self, policy: Option<&Policy>, name: &str, is_whole: bool) -> Result<(), Invalid> {
        match self.policy_name(policy) {
            _ if !is_whole => Err("its checksum does not match its content".into()),
            own if own != name => Err(invalid!("it is of the policy {name:?}, and {own:?} is in force")),
            _ => Ok(()),
        }
    }

    /// Adds the file's entries to `all`, or says why the file cannot be used and adds nothing.
    pub fn decode(self, policy: Option<&Policy>, bytes: &[u8], all: &mut Holdings) -> Result<(), Invalid> {
        let mut next = all.clone();
        if self == Self::Cpu {
            let state: CpuState = parse(bytes)?;
            // The kubelet takes zero for a file that has no checksum.
            self.check(policy, &state.policy_name, [0, state.sum()].contains(&state.checksum))?;
            let mut free = policy.map(Policy::allocatable_cpus).unwrap_or_default();
            for (pod, containers) in state.entries {
                let cpus = containers.into_iter().map(|(name, text)| Ok((name, ids::parse(&text)?)));
                let cpus = cpus.collect::<Result<BTreeMap<_, _>, Invalid>>()?;
                let held: Ids = cpus.values().flatten().copied().collect();
                if !held.is_subset(&free) || cpus.values().any(Ids::is_empty) {
                    return Err(invalid!("it gives pod {pod:?} CPUs that are offline, reserved or another pod's"));
                }
                free = &free - &held;
                next.entry(pod).or_default().cpus = cpus;
            }
        } else {
            let state: MemoryState = parse(bytes)?;
            self.check(policy, &state.policy_name, state.sum() == state.checksum)?;
            let has = |node: &u32, kind| policy.and_then(|it| it.banks.get(node)?.memory_map.get(kind)).is_some();
            for (pod, containers) in &state.entries {
                if !containers.values().flatten().all(|it| it.nodes.iter().all(|node| has(node, &it.kind))) {
                    return Err(invalid!("it gives pod {pod:?} memory that the machine does not have"));
                }
                next.entry(pod.clone()).or_default().memory = containers.clone();
            }
        }
        *all = next;
        Ok(())
    }

    pub fn encode(self, policy: &Policy, all: &Holdings) -> Result<Vec<u8>, Invalid> {
        fn entries<T>(all: &Holdings, part: impl Fn(&Holding) -> BTreeMap<String, T>) -> Entries<T> {
            all.iter().map(|(pod, it)| (pod.clone(), part(it))).filter(|(_, it)| !it.is_empty()).collect()
        }
        let policy_name = self.policy_name(Some(policy)).to_owned();
        let bytes = if self == Self::Cpu {
            let entries = entries(all, |it| it.cpus.iter().map(|(name, it)| (name.clone(), ids::spell(it))).collect());
            let state =
                CpuState { policy_name, default_cpu_set: ids::spell(&policy.shared_pool(all)), entries, checksum: 0 };
            serde_json::to_vec(&CpuState { checksum: state.sum(), ..state })
        } else {
            let entries = entries(all, |it| it.memory.clone());
            let state = MemoryState { policy_name, machine_state: policy.banks_with(all), entries, checksum: 0 };
            serde_json::to_vec(&MemoryState { checksum: state.sum(), ..state })
        };
        bytes.map_err(Invalid::of)
    }
}
