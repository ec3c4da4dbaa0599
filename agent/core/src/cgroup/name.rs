//! The kubelet's names for cgroups, under either driver.

use holdfast_formats::names::is_uid;

use crate::model::{PodUid, Qos};
use crate::settings::CgroupDriver;

/// A cgroup as its ancestors' names and its own, before a driver spells it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(Vec<String>);

impl Name {
    fn of_path(path: &str) -> Self {
        Self(path.split('/').filter(|part| !part.is_empty()).map(String::from).collect())
    }

    fn child(mut self, name: &str) -> Self {
        self.0.push(name.into());
        self
    }

    /// The parent of a class's pods. That of Guaranteed pods holds the other two as well.
    pub fn of_class(root: &str, qos: Qos) -> Self {
        let pods = Self::of_path(root).child("kubepods");
        match qos {
            Qos::Guaranteed => pods,
            Qos::Burstable => pods.child("burstable"),
            Qos::BestEffort => pods.child("besteffort"),
        }
    }

    pub fn of_pod(root: &str, uid: &PodUid, qos: Qos) -> Self {
        Self::of_class(root, qos).child(&format!("pod{uid}"))
    }

    /// A cgroup that a setting names. Under systemd its last part says it all, with or without `.slice`.
    pub fn of_setting(driver: CgroupDriver, text: &str) -> Self {
        let path = Self::of_path(text);
        match (driver, path.0.last()) {
            (CgroupDriver::Systemd, Some(last)) => {
                Self(last.strip_suffix(".slice").unwrap_or(last).split('-').map(String::from).collect())
            }
            _ => path,
        }
    }

    /// The slice, whose name spells out its ancestors with '-' between them.
    pub fn unit(&self) -> String {
        slice(&self.0)
    }

    /// From the root of each hierarchy, with a leading '/'.
    pub fn path(&self, driver: CgroupDriver) -> String {
        match driver {
            CgroupDriver::Cgroupfs => self.0.iter().map(|name| format!("/{name}")).collect(),
            CgroupDriver::Systemd => (1..=self.0.len()).map(|depth| format!("/{}", slice(&self.0[..depth]))).collect(),
        }
    }

    /// The pod that a folder directly below this cgroup stands for, if any.
    pub fn pod_of(&self, driver: CgroupDriver, folder: &str) -> Option<PodUid> {
        let uid = match driver {
            CgroupDriver::Cgroupfs => folder.strip_prefix("pod")?.to_owned(),
            CgroupDriver::Systemd => {
                let own = folder.strip_prefix(self.unit().strip_suffix(".slice")?)?;
                own.strip_prefix("-pod")?.strip_suffix(".slice")?.replace('_', "-")
            }
        };
        is_uid(&uid).then(|| uid.as_str().into())
    }
}

fn slice(names: &[String]) -> String {
    let names: Vec<String> = names.iter().map(|name| name.replace('-', "_")).collect();
    format!("{}.slice", names.join("-"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::CgroupDriver::{Cgroupfs, Systemd};

    #[test]
    fn a_pods_folder_leads_back_to_the_pod_and_no_other_folder_does() {
        for (driver, qos) in [(Cgroupfs, Qos::Guaranteed), (Systemd, Qos::Guaranteed), (Systemd, Qos::Burstable)] {
            let class = Name::of_class("/a-b", qos);
            let path = Name::of_pod("/a-b", &"1-f".into(), qos).path(driver);
            assert_eq!(class.pod_of(driver, path.rsplit('/').next().unwrap()), Some("1-f".into()));
            for other in ["burstable", "a_b-kubepods-burstable.slice", "pod", "pod.x", "other-pod1.slice"] {
                assert_eq!(class.pod_of(driver, other), None, "{other}");
            }
        }
    }

    #[test]
    fn a_reserved_cgroup_is_read_as_the_kubelet_reads_it() {
        for (driver, text, path) in [
            (Cgroupfs, "/system.slice/", "/system.slice"),
            (Systemd, "/system.slice", "/system.slice"),
            (Systemd, "/system", "/system.slice"),
            (Systemd, "/edge-kube_own.slice", "/edge.slice/edge-kube_own.slice"),
        ] {
            assert_eq!(Name::of_setting(driver, text).path(driver), path);
        }
    }
}
