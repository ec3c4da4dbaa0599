//! What a container is created with, for the devices that it holds.

use std::collections::BTreeMap;

use holdfast_core::blocker::Blocker;
use holdfast_core::device::Assignment;
use holdfast_proto::cri;
use holdfast_proto::device::ContainerAllocateResponse;
use prost::Message;

use super::Devices;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    pub envs: BTreeMap<String, String>,
    pub mounts: Vec<cri::Mount>,
    pub devices: Vec<cri::Device>,
    pub annotations: BTreeMap<String, String>,
    pub cdi: Vec<String>,
}

impl Devices {
    /// To be called before each creation of a container, after `allocate`. Fails while one of the
    /// container's plugins is away: what the record names may not exist until the plugin has run.
    pub async fn grant(&self, pod_uid: &str, container: &str) -> Result<Grant, Blocker> {
        let is_ours = |one: &Assignment| one.pod == pod_uid && one.container == container;
        self.renew(is_ours).await?;
        let mut held: Vec<_> = self.ledger.state().assignments.iter().filter(|one| is_ours(one)).cloned().collect();
        held.sort_by(|a, b| a.resource.cmp(&b.resource));
        let mut grant = Grant::default();
        for assignment in held {
            let resource = &assignment.resource;
            let plugin = self.ledger.state().plugin(resource)?;
            plugin.pre_start(assignment.ids()).await?;
            let answer = ContainerAllocateResponse::decode(&*assignment.answer).map_err(|error| {
                Blocker::failed(format!("the recorded answer of the device plugin of {resource} is broken: {error}"))
            })?;
            for name in grant.merge(answer) {
                tracing::warn!("pod {pod_uid}: container {container:?}: {name} is set twice; ignoring {resource}'s");
            }
        }
        Ok(grant)
    }
}

impl Grant {
    /// The first answer to set something keeps it. Returns what this one would have set otherwise.
    pub(super) fn merge(&mut self, answer: ContainerAllocateResponse) -> Vec<String> {
        let mut conflicts = Vec::new();
        for (merged, more) in [(&mut self.envs, answer.envs), (&mut self.annotations, answer.annotations)] {
            for (name, value) in more {
                if *merged.entry(name.clone()).or_insert_with(|| value.clone()) != value {
                    conflicts.push(name);
                }
            }
        }
        for mount in answer.mounts {
            let container_path = mount.container_path;
            let host_path = mount.host_path;
            let readonly = mount.read_only;
            let mount = cri::Mount { container_path, host_path, readonly, ..Default::default() };
            conflicts.extend(add(&mut self.mounts, mount, |mount| &mount.container_path));
        }
        for spec in answer.devices {
            let container_path = spec.container_path;
            let host_path = spec.host_path;
            let permissions = spec.permissions;
            let device = cri::Device { container_path, host_path, permissions };
            conflicts.extend(add(&mut self.devices, device, |device| &device.container_path));
        }
        for device in answer.cdi_devices {
            add(&mut self.cdi, device.name, |name| name);
        }
        conflicts
    }
}

/// Adds `item` unless its key is taken. Returns the key if a different item has it.
fn add<T: PartialEq>(items: &mut Vec<T>, item: T, key: impl Fn(&T) -> &String) -> Option<String> {
    if let Some(first) = items.iter().find(|first| key(first) == key(&item)) {
        return (*first != item).then(|| key(first).clone());
    }
    items.push(item);
    None
}
