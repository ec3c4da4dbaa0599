//! What one seed does: the same rounds on every run, though the moments that they hit differ.

use std::time::Duration;

use fastrand::Rng;

use super::shop::Role;
use crate::parts::{Runtime, Shim};

/// What a seed of `hack/chaos` has.
pub const FULL: Size = Size { cuts: 5, kills: 25, disk_faults: 4 };

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub cuts: usize,
    pub kills: usize,
    /// Stalls and read errors.
    pub disk_faults: usize,
}

impl Size {
    pub fn count(&mut self, fault: Fault) {
        *match fault {
            Fault::PowerCut => &mut self.cuts,
            Fault::Kill(_) | Fault::KillCniPlugin | Fault::KillShim => &mut self.kills,
            Fault::StalledDisk | Fault::ReadErrors { .. } => &mut self.disk_faults,
        } += 1;
    }
}

/// Whose network and storage a node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kit {
    /// The reference plugins, the tests' CSI driver and upstream's registrar.
    Foreign,
    /// The built-in network, and `holdfast-csi` as driver and registrar.
    Bundled,
}

impl Kit {
    pub fn bridge(self) -> &'static str {
        if self == Self::Bundled { "holdfast0" } else { "pods0" }
    }

    /// The folder of the network's leases.
    pub fn leases(self) -> &'static str {
        if self == Self::Bundled { "/var/lib/cni/networks/holdfast-built-in" } else { "/var/lib/cni/networks/pods" }
    }
}

/// A program that a node needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Agent,
    Runtime,
    /// With its registrar.
    CsiDriver,
    DevicePlugin,
}

pub const PARTS: [Part; 4] = [Part::Agent, Part::Runtime, Part::CsiDriver, Part::DevicePlugin];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    PowerCut,
    Kill(Part),
    /// Whichever CNI plugin is at work.
    KillCniPlugin,
    /// One of holdfast's, with its pods. On a node that has none, the runtime.
    KillShim,
    /// No write returns, while pods change and the uplink's connection drops.
    StalledDisk,
    /// The agent starts while a part of the store, which `choice` picks, cannot be read.
    ReadErrors {
        choice: u64,
        after_power_cut: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Deletes the pod of this role, if there is one, and makes another at once.
    Replace(Role),
    Delete(Role),
    /// The pod writes a line and syncs it.
    Write(Role),
    /// The pod's container is killed.
    Crash(Role),
    EditConfigMap,
    Uplink(bool),
}

/// Each step comes after its pause.
#[derive(Clone, Debug)]
pub struct Round {
    pub changes: Vec<(Duration, Change)>,
    pub fault: (Duration, Fault),
    /// The order in which the parts that are down come back.
    pub comeback: Vec<(Duration, Part)>,
}

pub fn runtime(seed: u64) -> Runtime {
    let in_turn = [Runtime::System, Runtime::V1_7, Runtime::V2][(seed % 3) as usize];
    if Runtime::chosen() == Runtime::CriO { Runtime::CriO } else { in_turn }
}

/// Any six seeds in a row have each kit on each runtime.
pub fn kit(seed: u64) -> Kit {
    if seed.is_multiple_of(2) { Kit::Bundled } else { Kit::Foreign }
}

/// Any twelve seeds in a row have each kit with runc and with crun, on each runtime that can have holdfast's.
pub fn shim(seed: u64) -> Shim {
    match runtime(seed) {
        Runtime::System | Runtime::CriO => Shim::Stock,
        _ => Shim::chosen().unwrap_or(if seed % 4 < 2 { Shim::Crun } else { Shim::Runc }),
    }
}

pub fn rounds(seed: u64, size: Size) -> Vec<Round> {
    let mut dice = Rng::with_seed(seed);
    let mut faults = vec![Fault::PowerCut; size.cuts];
    faults.extend((0..size.kills).map(|_| match dice.u8(..20) {
        0..7 => Fault::Kill(Part::Agent),
        7..11 => Fault::Kill(Part::Runtime),
        11..15 => Fault::KillShim,
        15..17 => Fault::Kill(Part::CsiDriver),
        17 => Fault::Kill(Part::DevicePlugin),
        _ => Fault::KillCniPlugin,
    }));
    faults.extend((0..size.disk_faults).map(|number| match number % 2 {
        0 => Fault::ReadErrors { choice: dice.u64(..), after_power_cut: dice.bool() },
        _ => Fault::StalledDisk,
    }));
    dice.shuffle(&mut faults);
    faults.into_iter().map(|fault| round(&mut dice, fault)).collect()
}

fn round(dice: &mut Rng, fault: Fault) -> Round {
    let mut changes: Vec<_> = (0..dice.usize(1..=3)).map(|_| change(dice)).collect();
    if dice.u8(..10) < if matches!(fault, Fault::PowerCut | Fault::ReadErrors { .. }) { 7 } else { 2 } {
        let lost = dice.usize(..=changes.len());
        changes.insert(lost, Change::Uplink(false));
        if dice.u8(..4) == 0 {
            changes.insert(dice.usize(lost + 1..=changes.len()), Change::Uplink(true));
        }
    }
    let mut parts = PARTS;
    dice.shuffle(&mut parts);
    Round {
        changes: changes.into_iter().map(|it| (pause(dice, 400), it)).collect(),
        fault: (pause(dice, 1500), fault),
        comeback: parts.into_iter().map(|it| (pause(dice, 500), it)).collect(),
    }
}

fn change(dice: &mut Rng) -> Change {
    let role = Role::ALL[dice.usize(..Role::ALL.len())];
    match dice.u8(..10) {
        0..5 => Change::Replace(role),
        5 => Change::Delete(role),
        6..8 => Change::Write(role),
        8 => Change::Crash(role),
        _ => Change::EditConfigMap,
    }
}

/// Short ones are likelier, since most of what a change sets off happens at once.
fn pause(dice: &mut Rng, most_milliseconds: u64) -> Duration {
    Duration::from_millis(most_milliseconds).mul_f64(dice.f64().powi(2))
}
