//! What a pod as a whole asks for and may use: its own `spec.resources` where that speaks, and else its containers' sum.

use holdfast_formats::quantity::Quantity;

use super::{Container, Pod, Qos};

/// Whether `spec.resources` may name it.
pub fn is_pod_level(resource: &str) -> bool {
    matches!(resource, "cpu" | "memory") || resource.starts_with("hugepages-")
}

impl Pod {
    /// The resources that `spec.resources` names.
    pub fn own_resources(&self) -> impl Iterator<Item = &String> {
        self.spec.resources.iter().flat_map(|it| it.requests.keys().chain(it.limits.keys()))
    }

    pub fn has_own_resources(&self) -> bool {
        self.own_resources().next().is_some()
    }

    fn lasting_and_init(&self) -> impl Iterator<Item = &Container> {
        self.spec.init_containers.iter().chain(&self.spec.containers)
    }

    /// The most that the containers which run at one time add up to.
    pub fn total(&self, amount: impl Fn(&Container) -> Quantity) -> Quantity {
        Quantity::from_milli(self.peak(|it| Some(amount(it).milli())).unwrap_or(0))
    }

    pub fn own_limit(&self, resource: &str) -> Option<Quantity> {
        self.spec.resources.as_ref().map(|it| it.limit(resource)).filter(|it| *it > Quantity::default())
    }

    /// With the API server's defaults, which a static pod has not met: where the pod has any limit, a missing request
    /// is what the containers ask for, or else the limit.
    pub fn own_request(&self, resource: &str) -> Option<Quantity> {
        let own = self.spec.resources.as_ref()?;
        let names =
            |it: &Container| it.resources.requests.contains_key(resource) || it.resources.limits.contains_key(resource);
        let summed =
            !own.limits.is_empty() && matches!(resource, "cpu" | "memory") && self.lasting_and_init().any(names);
        (own.requests.get(resource).copied())
            .or_else(|| summed.then(|| self.total(|it| it.resources.request(resource))))
            .or_else(|| self.own_limit(resource))
    }

    /// Without the overhead.
    pub fn request(&self, resource: &str) -> Quantity {
        self.own_request(resource).unwrap_or_else(|| self.total(|it| it.resources.request(resource)))
    }

    /// Without the overhead. `None` where neither the pod nor every container has a limit.
    pub fn limit(&self, resource: &str) -> Option<Quantity> {
        let each = self.lasting_and_init().all(|it| it.resources.limit(resource) > Quantity::default());
        self.own_limit(resource).or_else(|| each.then(|| self.total(|it| it.resources.limit(resource))))
    }

    /// The container's own limit, or else the pod's. Zero where there is none.
    pub fn limit_of(&self, container: &Container, resource: &str) -> Quantity {
        let own = Some(container.resources.limit(resource)).filter(|it| *it > Quantity::default());
        own.or(self.own_limit(resource)).unwrap_or_default()
    }

    /// Where there is a `spec.resources`, even an empty one, it alone decides, as it does for the API server.
    pub fn qos(&self) -> Qos {
        let pairs = |resource: &str| match &self.spec.resources {
            Some(own) => vec![(self.own_request(resource).unwrap_or_default(), own.limit(resource))],
            None => self
                .lasting_and_init()
                .map(|it| (it.resources.request(resource), it.resources.limit(resource)))
                .collect(),
        };
        let all = ["cpu", "memory"].map(pairs).concat();
        let zero = Quantity::default();
        if all.iter().all(|(request, limit)| *request <= zero && *limit <= zero) {
            Qos::BestEffort
        } else if all.iter().all(|(request, limit)| *limit > zero && request == limit) {
            Qos::Guaranteed
        } else {
            Qos::Burstable
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cgroup::Bounds;
    use crate::housekeeping::pressure::Signal;
    use crate::housekeeping::ranking::victim;
    use crate::pod::cgroup::{Limits, oom_score_adj};
    use crate::pod::fixture::pod;
    use crate::pod::{admission, huge};
    use crate::settings::Settings;

    const MI: i64 = 1 << 20;

    /// The container `a` has these resources, and `b` has none.
    fn pair(own: Value, a: Value) -> Pod {
        let containers = json!([{"name": "a", "image": "i", "resources": a}, {"name": "b", "image": "i"}]);
        pod(json!({"resources": own, "containers": containers}))
    }

    #[test]
    fn the_pods_own_resources_decide_its_class() {
        let full = json!({"limits": {"cpu": 1, "memory": "1Gi"}});
        for (own, a, expected) in [
            (full.clone(), json!({}), Qos::Guaranteed),
            (full.clone(), json!({"requests": {"cpu": "500m"}}), Qos::Burstable),
            (json!({"limits": {"cpu": 1}}), json!({}), Qos::Burstable),
            (json!({"requests": {"memory": 1}}), json!({}), Qos::Burstable),
            (json!({}), full.clone(), Qos::BestEffort),
            (Value::Null, full, Qos::Burstable),
        ] {
            assert_eq!(pair(own.clone(), a).qos(), expected, "{own}");
        }
    }

    #[test]
    fn they_size_the_pod_and_limit_the_containers_that_have_no_limit() {
        let own = json!({"requests": {"cpu": 1, "memory": "400Mi"}, "limits": {"cpu": 2, "memory": "1Gi", "hugepages-2Mi": "4Mi"}});
        let pod = pair(own, json!({"limits": {"cpu": "500m", "memory": "200Mi"}}));
        let settings = Settings::default();
        let [a, b] = [0, 1].map(|index| &pod.spec.containers[index]);
        assert_eq!(pod.refusals, [""; 0]);
        let asked = [("cpu", 1000), ("hugepages-2Mi", 4 * MI), ("memory", 400 * MI), ("pods", 1)];
        assert_eq!(admission::requests(&pod), asked.into());
        let bounds = Bounds::of_pod(&pod, &settings, &[2 * MI], false);
        assert_eq!(
            (bounds.cpu_shares, bounds.cpu_quota, bounds.memory),
            (Some(1024), Some((200_000, 100_000)), Some(1024 * MI))
        );
        assert_eq!((bounds.huge_pages[&(2 * MI)], huge::volume_page_size(&pod, None)), (4 * MI, Ok(2 * MI)));
        let limits =
            [a, b].map(|it| Limits::of(&pod, it, &settings)).map(|it| (it.cpu_shares, it.cpu_quota, it.memory));
        assert_eq!(limits, [(512, 50_000, 200 * MI), (2048, 200_000, 1024 * MI)]);
        // The 200Mi that no container asks for count half for each.
        assert_eq!([a, b].map(|it| oom_score_adj(&pod, it, 1000 * MI)), [700, 900]);
    }

    #[test]
    fn a_pod_within_its_own_request_is_evicted_after_one_that_exceeds_its_containers() {
        let within = pair(json!({"requests": {"memory": 900}}), json!({}));
        let over = pair(Value::Null, json!({}));
        assert_eq!(victim(Signal::Memory, [(&within, Some(800)), (&over, Some(1))].into_iter()).unwrap().0, &over);
    }

    #[test]
    fn resources_that_contradict_the_containers_are_refused() {
        for (own, a, expected) in [
            (json!({"limits": {"ephemeral-storage": 1}}), json!({}), "limits.ephemeral-storage: a pod can have only"),
            (json!({"requests": {"cpu": 2}, "limits": {"cpu": 1}}), json!({}), "limits.cpu: is below the request"),
            (
                json!({"requests": {"cpu": 1}}),
                json!({"requests": {"cpu": 2}}),
                "requests.cpu: is below what the containers",
            ),
            (
                json!({"limits": {"cpu": 1}}),
                json!({"requests": {"cpu": 1}, "limits": {"cpu": 2}}),
                "limits.cpu: is below a container's",
            ),
            (json!({"claims": [{"name": "a"}]}), json!({}), "claims: this field is not supported"),
        ] {
            let refusals = pair(own, a).refusals;
            assert!(
                refusals.len() == 1 && refusals[0].starts_with(&format!("spec.resources.{expected}")),
                "{refusals:?}"
            );
        }
    }
}
