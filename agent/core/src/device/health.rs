//! The health of a pod's devices, as its status shows it.

use std::collections::BTreeMap;

use super::{Assignment, Inventory};
use crate::dra::{self, Claim, Device};
use crate::model::{ClaimUse, Container, Pod, ResourceHealth, ResourceStatus};

/// The API server refuses a longer message, and the whole status with it.
const LONGEST_MESSAGE: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    /// `None` where its plugin or driver does not say.
    pub is_healthy: Option<bool>,
    pub message: String,
}

impl Health {
    fn shown(&self, id: String) -> ResourceHealth {
        let health = self.is_healthy.map_or("Unknown", |it| if it { "Healthy" } else { "Unhealthy" });
        let message = &self.message[..self.message.floor_char_boundary(LONGEST_MESSAGE)];
        ResourceHealth {
            resource_id: id,
            health: health.into(),
            message: (!message.is_empty()).then(|| message.into()),
        }
    }
}

/// `inventory` is `None` while the plugin is away. A device that it no longer lists is unhealthy.
pub fn of_assignment(assignment: &Assignment, inventory: Option<&Inventory>) -> ResourceStatus {
    let shown = |id: &String| {
        let is_healthy = inventory.map(|all| all.get(id).is_some_and(|it| it.healthy));
        Health { is_healthy, ..Health::default() }.shown(id.clone())
    };
    ResourceStatus { name: assignment.resource.clone(), resources: assignment.devices.keys().map(shown).collect() }
}

/// An entry for each use of a claim that the container's own spec has. `health` is asked with the driver's name.
pub fn of_claims(
    pod: &Pod,
    container: &Container,
    claims: &[Claim],
    health: impl Fn(&str, &Device) -> Health,
) -> Vec<ResourceStatus> {
    let entry = |used: &ClaimUse| {
        let shown = |(driver, it): (&str, &Device)| {
            let cdi = it.cdi.iter().flatten().next().cloned();
            let id = cdi.unwrap_or_else(|| format!("{driver}/{}/{}", it.pool_name, it.device_name));
            (id.clone(), health(driver, it).shown(id))
        };
        let devices = dra::of_uses(pod, std::slice::from_ref(used), claims).into_iter().flat_map(|(_, all)| all);
        let by_id: BTreeMap<_, _> = devices.map(shown).collect();
        let slash = if used.request.is_empty() { "" } else { "/" };
        let name = format!("claim:{}{slash}{}", used.name, used.request);
        (!by_id.is_empty()).then(|| ResourceStatus { name, resources: by_id.into_values().collect() })
    };
    container.claims.iter().filter(|it| it.name != dra::EXTENDED).filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_unknown_without_its_plugin_and_unhealthy_once_unlisted() {
        let devices = ["good", "ill", "lost"].map(|id| (id.to_owned(), Vec::new())).into();
        let assignment = Assignment { devices, ..Assignment::default() };
        let listed = |id: &str, healthy| (id.into(), crate::device::Device { healthy, numa_nodes: Vec::new() });
        let shown =
            |inventory| Vec::from_iter(of_assignment(&assignment, inventory).resources.into_iter().map(|it| it.health));
        let inventory = [listed("good", true), listed("ill", false)].into();
        assert_eq!(shown(Some(&inventory)), ["Healthy", "Unhealthy", "Unhealthy"]);
        assert_eq!(shown(None), ["Unknown"; 3]);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let shown = Health { is_healthy: None, message: "€".repeat(400) }.shown(String::new());
        assert_eq!(shown.message, Some("€".repeat(341)));
    }
}
