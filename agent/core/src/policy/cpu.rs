//! The static CPU policy.

use holdfast_formats::{Invalid, invalid};

use super::hint::{self, Hint};
use super::ids::{Ids, spell};
use super::machine::{Machine, Mask};
use super::packing::{self, CORE};
use super::{Holdings, Policy, Refusal, is_eligible, is_transient};
use crate::model::{Container, Pod};
use crate::settings::Settings;

/// The CPUs that are named, or else as many as cover the reservations.
pub(super) fn reserved(settings: &Settings, machine: &Machine) -> Result<Ids, Invalid> {
    let named = &settings.policies.reserved_cpus;
    let online = machine.cpus_where(|_| true);
    if !named.is_subset(&online) {
        return Err(invalid!(
            "reservedSystemCPUs: {} are not all online; the machine has {}",
            spell(named),
            spell(&online)
        ));
    }
    let Some(options) = settings.policies.cpu.filter(|_| named.is_empty()) else { return Ok(named.clone()) };
    let milli = settings.reserved("cpu").milli();
    let count = usize::try_from(milli).unwrap_or(usize::MAX).div_ceil(1000);
    if count > online.len() {
        return Err(invalid!("kubeReserved and systemReserved: {milli}m of CPU is more than the machine has"));
    }
    Ok(packing::take(machine, options, &online, count))
}

impl Policy {
    /// The CPUs that can be given to one container alone.
    pub fn allocatable_cpus(&self) -> Ids {
        self.machine.cpus_where(|it| self.settings.cpu.is_some() && !self.reserved.contains(&it.id))
    }

    fn free_cpus(&self, all: &Holdings) -> Ids {
        let held: Ids = all.values().flat_map(|it| it.cpus.values()).flatten().copied().collect();
        &self.allocatable_cpus() - &held
    }

    /// Where every container runs that has no CPUs of its own.
    pub fn shared_pool(&self, all: &Holdings) -> Ids {
        let lent = self.reserved.iter().filter(|_| self.settings.cpu.is_some_and(|it| !it.strict_reservation));
        self.free_cpus(all).into_iter().chain(lent.copied()).collect()
    }

    /// How many CPUs the container is to have to itself.
    pub(super) fn wanted_cpus(&self, pod: &Pod, container: &Container) -> usize {
        let milli = container.resources.request("cpu").milli();
        let is_exclusive = self.settings.cpu.is_some() && is_eligible(pod) && milli % 1000 == 0;
        if is_exclusive { usize::try_from(milli / 1000).unwrap_or(0) } else { 0 }
    }

    /// What the pod's init containers leave to those after them.
    pub(super) fn reusable_cpus(all: &Holdings, pod: &Pod) -> Ids {
        let held = || all.get(pod.uid().as_str()).into_iter().flat_map(|it| &it.cpus);
        let of = |transient: bool| -> Ids {
            held().filter(|(name, _)| is_transient(pod, name) == transient).flat_map(|(_, it)| it).copied().collect()
        };
        &of(true) - &of(false)
    }

    /// Where `count` CPUs can be had, among them all of `own`.
    pub(super) fn cpu_hints(&self, all: &Holdings, own: &Ids, count: usize) -> Vec<Hint> {
        let machine = &self.machine;
        let by_node = |cpus: &Ids| -> Vec<(Mask, usize)> {
            let on = |node: u32| machine.cpus.iter().filter(|it| it.node == node && cpus.contains(&it.id)).count();
            machine.nodes.iter().map(|it| (machine.mask(|id| id == it.id), on(it.id))).collect()
        };
        let within = |counts: &[(Mask, usize)], mask: Mask| -> usize {
            counts.iter().filter(|(bit, _)| mask & bit != 0).map(|(_, count)| count).sum()
        };
        let online = by_node(&machine.cpus_where(|_| true));
        let free = by_node(&self.free_cpus(all));
        let held = by_node(own);
        let bare: Mask = online.iter().filter(|(_, count)| *count == 0).map(|(bit, _)| bit).sum();
        hint::survey(
            machine,
            |mask| within(&online, mask) >= count,
            |mask| mask & bare == 0 && within(&held, mask) == own.len() && own.len() + within(&free, mask) >= count,
        )
    }

    /// As many as there are on the `near` nodes, and the rest from anywhere.
    pub(super) fn take_cpus(&self, all: &Holdings, pod: &Pod, count: usize, near: &Ids) -> Result<Ids, Refusal> {
        let machine = &self.machine;
        let options = self.settings.cpu.unwrap_or_default();
        let free = self.free_cpus(all);
        if options.whole_cores {
            self.check_whole_cores(&free, count)?;
        }
        let free = &free | &Self::reusable_cpus(all, pod);
        if free.len() < count {
            let figures = format!("requested={count}, available={}", free.len());
            return Err(Refusal::unexpected(&format!("not enough cpus available to satisfy request: {figures}")));
        }
        let aligned = &free & &machine.cpus_where(|it| near.contains(&it.node));
        let first = packing::take(machine, options, &aligned, count.min(aligned.len()));
        Ok(&first | &packing::take(machine, options, &(&free - &first), count - first.len()))
    }

    fn check_whole_cores(&self, free: &Ids, count: usize) -> Result<(), Refusal> {
        let machine = &self.machine;
        let threads = self.machine.cpus_per(CORE);
        let spoilt: Ids = machine.cpus.iter().filter(|it| self.reserved.contains(&it.id)).map(CORE).collect();
        let whole = machine.cpus_where(|it| free.contains(&it.id) && !spoilt.contains(&it.core)).len();
        let why = if !count.is_multiple_of(threads) {
            format!("requested {count} cpus not multiple cpus per core = {threads}")
        } else if count > whole {
            let figures =
                format!("available physical CPUs = {whole}, requested CPUs = {count}, CPUs per core = {threads}");
            format!("not enough free physical CPUs: {figures}")
        } else {
            return Ok(());
        };
        Err(Refusal::reject("SMTAlignmentError", format!("SMT Alignment Error: {why}")))
    }
}
