//! The cgroups above containers, on v1 and v2 and under either driver. Each call brings a cgroup to
//! what is asked, whatever it finds.

mod node;
mod pod;
pub mod resources;
pub mod systemd;
pub mod tree;

use std::sync::Arc;

use holdfast_apiserver::events::Events;
use holdfast_core::cgroup::{Bounds, Name};
use holdfast_core::model::{Pod, PodUid, Qos};
use holdfast_core::settings::CgroupDriver;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_host::task::blocking;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;

pub use self::node::reconcile;
pub use self::pod::PodCgroup;
use crate::Error;
use crate::policy::Policies;

const CLASSES: [Qos; 3] = [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort];

/// What the limits of the cgroups follow from.
pub struct Cgroups {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub events: Events,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub policies: Arc<Policies>,
}

fn driver(cgroups: &Cgroups) -> CgroupDriver {
    cgroups.runtime.state.borrow().cgroup_driver
}

fn name_of(cgroups: &Cgroups, pod: &Pod) -> Name {
    Name::of_pod(&cgroups.settings.cgroup_root, pod.uid(), pod.qos())
}

fn from_systemd(name: &Name) -> impl Fn(holdfast_host::dbus::Error) -> Error {
    move |error| Error::Systemd(name.unit(), error)
}

/// The files are written under systemd too: it rounds CPU quotas, and leaves some controllers alone.
async fn make(driver: CgroupDriver, name: &Name, bounds: &Bounds) -> Result<(), Error> {
    if driver == CgroupDriver::Systemd {
        systemd::start(&name.unit(), bounds, tree::version()).await.map_err(from_systemd(name))?;
    }
    let path = name.path(driver);
    let bounds = bounds.clone();
    Ok(blocking(move || tree::make(&path).and_then(|()| tree::set(&path, &bounds))).await?)
}

/// For a cgroup that must exist already.
async fn update(driver: CgroupDriver, name: &Name, bounds: &Bounds) -> Result<(), Error> {
    if !exists(name.path(driver)).await? {
        return Err(Error::NoCgroup(name.path(driver)));
    }
    if driver == CgroupDriver::Systemd {
        systemd::set(&name.unit(), bounds, tree::version()).await.map_err(from_systemd(name))?;
    }
    let path = name.path(driver);
    let bounds = bounds.clone();
    Ok(blocking(move || tree::set(&path, &bounds)).await?)
}

async fn exists(path: String) -> Result<bool, Error> {
    Ok(blocking(move || tree::exists(&path)).await?)
}

/// Removes a pod's cgroup, and kills whatever its containers have left there.
pub async fn remove_pod(cgroups: &Cgroups, uid: &PodUid) -> Result<(), Error> {
    let driver = driver(cgroups);
    for name in CLASSES.map(|qos| Name::of_pod(&cgroups.settings.cgroup_root, uid, qos)) {
        let path = name.path(driver);
        let again = name.path(driver);
        if !exists(path.clone()).await? {
            continue;
        }
        blocking(move || tree::empty(&path)).await?;
        if driver == CgroupDriver::Systemd {
            systemd::stop(&name.unit()).await.map_err(from_systemd(&name))?;
        }
        blocking(move || tree::remove(&again)).await?;
    }
    Ok(())
}

/// Every pod that has a cgroup. With no hierarchy to read there are none, and making one says why.
pub async fn holders(cgroups: &Cgroups) -> Vec<PodUid> {
    let driver = driver(cgroups);
    let classes = CLASSES.map(|qos| Name::of_class(&cgroups.settings.cgroup_root, qos));
    let search = move || {
        let mut found = Vec::new();
        for class in classes {
            found.extend(tree::below(&class.path(driver))?.iter().filter_map(|it| class.pod_of(driver, it)));
        }
        Ok::<_, std::io::Error>(found)
    };
    blocking(search).await.unwrap_or_default()
}
