//! holdfast's own settings. They have their own file, so the kubelet's still suits the kubelet.

use std::path::PathBuf;
use std::time::Duration;

use holdfast_formats::quantity::Quantity;
use holdfast_formats::{duration, pool};
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::{Error, File};
use crate::host::setup;

/// How the agent takes part in pod networking.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Cni {
    /// Whether holdfast runs the chain. If not, CNI is left to the runtime.
    pub managed: bool,
    /// Where the runtime looks for network configurations.
    pub conf_dir: PathBuf,
    /// Where plugins are looked for, in order.
    pub bin_dirs: Vec<PathBuf>,
    /// Where each sandbox's chain and result are recorded.
    pub state_dir: PathBuf,
    /// The network to use, in place of the one that the runtime would choose.
    pub network: Option<String>,
    /// Whether pods get the built-in network. Unset, they do on a standalone node that has no other.
    pub built_in: Option<bool>,
    /// The time between rounds of CHECK.
    #[serde(deserialize_with = "period")]
    pub check_period: Duration,
}

impl Default for Cni {
    fn default() -> Self {
        Self {
            managed: true,
            conf_dir: "/etc/cni/net.d".into(),
            bin_dirs: vec!["/opt/cni/bin".into()],
            state_dir: "/var/lib/cni/holdfast".into(),
            network: None,
            built_in: None,
            // A round starts each of the chain's programs for each pod.
            check_period: Duration::from_secs(3600),
        }
    }
}

impl Cni {
    /// The time between rounds of STATUS and GC, which cost the same for any number of pods.
    pub fn upkeep_period(&self) -> Duration {
        self.check_period.min(Duration::from_secs(300))
    }
}

/// The whole file, a section to a field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Own {
    #[serde(deserialize_with = "section")]
    pub cni: Cni,
    #[serde(deserialize_with = "section")]
    pub images: Images,
    #[serde(deserialize_with = "section")]
    pub sandbox: Sandbox,
    #[serde(deserialize_with = "section")]
    pub local_api: super::LocalApi,
    #[serde(deserialize_with = "section")]
    pub dns: crate::edge::dns::Dns,
    #[serde(deserialize_with = "section")]
    pub tunnel: super::Tunnel,
    #[serde(deserialize_with = "section")]
    pub peer_health: holdfast_formats::peers::Settings,
    #[serde(deserialize_with = "section")]
    pub sites: Sites,
    #[serde(deserialize_with = "section")]
    pub services: crate::edge::services::settings::Services,
    #[serde(deserialize_with = "section")]
    pub network_policy: crate::edge::network_policy::NetworkPolicy,
    #[serde(deserialize_with = "section")]
    pub storage: Storage,
    #[serde(deserialize_with = "section")]
    pub shim: Shim,
}

impl Own {
    /// The fields above, as the file spells them.
    pub const SECTIONS: [&str; 12] = [
        "cni",
        "images",
        "sandbox",
        "localApi",
        "dns",
        "tunnel",
        "peerHealth",
        "sites",
        "services",
        "networkPolicy",
        "storage",
        "shim",
    ];
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Sandbox {
    /// Whether its own process gets [our profile](crate::pod::seccomp), and not the runtime's default. It is off unless
    /// asked for, as a sandbox image that dies of it takes its pod's containers along.
    pub tight_seccomp: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a map")]
pub struct Shim {
    /// Whether it takes new pods, once `holdfast setup` has installed it.
    pub enabled: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a map")]
pub struct Sites {
    /// Whether the rules, the local API and DNS confine Services by their `topologyKeys`.
    pub enabled: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a map")]
pub struct Images {
    /// Pulled ahead and never collected. Each has a tag or a digest.
    #[serde(deserialize_with = "image_names")]
    pub pinned: Vec<String>,
}

/// The bundled driver, where the agent runs it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Storage {
    pub enabled: bool,
    pub pool: PathBuf,
    pub capacity: Option<Quantity>,
    pub reserve_percent: u8,
}

impl Default for Storage {
    fn default() -> Self {
        Self { enabled: false, pool: pool::USUAL_ROOT.into(), capacity: None, reserve_percent: pool::USUAL_RESERVE }
    }
}

fn image_names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names: Vec<String> = section(deserializer)?;
    names.iter().map(|it| crate::pod::image::with_default_tag(it).map_err(de::Error::custom)).collect()
}

/// A heading with nothing under it is as good as none.
pub(crate) fn section<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let period = duration::parse(&String::deserialize(deserializer)?).map_err(de::Error::custom)?;
    if period.is_zero() { Err(de::Error::custom("must be longer than zero")) } else { Ok(period) }
}

/// The operator's file over the one that `holdfast setup` writes.
pub(super) fn read(own: Option<&File>, of_setup: Option<&File>) -> Result<Own, Error> {
    let document = |file: Option<&File>| Ok(file.map(File::document).transpose()?.flatten().unwrap_or_default());
    let beneath = document(of_setup)?;
    let alone = of_setup.map_or(Ok(Own::default()), |file| judge(file, beneath.clone()))?;
    own.map_or(Ok(alone), |file| judge(file, setup::under(document(own)?, &beneath)))
}

fn judge(file: &File, document: Value) -> Result<Own, Error> {
    let at = |key: &str, cause: &str| Error::new(format!("{}: {key}", file.path.display()), cause);
    if document.is_null() {
        return Ok(Own::default());
    }
    let mut own: Own = serde_path_to_error::deserialize(document)
        .map_err(|error| at(&error.path().to_string(), &error.inner().to_string()))?;
    let cni = &mut own.cni;
    cni.network.take_if(|name| name.is_empty());
    if cni.built_in == Some(true) && (!cni.managed || cni.network.is_some()) {
        return Err(at("cni.builtIn", "cannot be true where cni.managed is false, or cni.network names a network"));
    }
    if cni.bin_dirs.is_empty() {
        return Err(at("cni.binDirs", "must name a folder"));
    }
    // The runtime is handed these paths too, and its working folder is not ours.
    let single =
        [("cni.confDir", &cni.conf_dir), ("cni.stateDir", &cni.state_dir), ("storage.pool", &own.storage.pool)];
    let folders: Vec<_> = single.into_iter().chain(cni.bin_dirs.iter().map(|folder| ("cni.binDirs", folder))).collect();
    if let Some((key, folder)) = folders.iter().find(|(_, folder)| !folder.is_absolute()) {
        return Err(at(key, &format!("{folder:?} is not an absolute path")));
    }
    if own.sites.enabled && !own.local_api.enabled && !own.dns.enabled && !own.services.enabled {
        return Err(at(
            "sites.enabled",
            "has no effect unless services.enabled, localApi.enabled or dns.enabled is true",
        ));
    }
    if !own.services.enabled && own.services.scope != Default::default() {
        return Err(at("services.scope", "has no effect unless services.enabled is true"));
    }
    if own.network_policy.enabled && own.cni.built_in != Some(true) {
        return Err(at(
            "networkPolicy.enabled",
            "is enforced only on the built-in network, so cni.builtIn must be true",
        ));
    }
    if own.storage.reserve_percent >= 100 {
        return Err(at("storage.reservePercent", "must be less than 100"));
    }
    if own.storage.capacity.as_ref().is_some_and(|it| it.value() <= 0) {
        return Err(at("storage.capacity", "must be more than zero"));
    }
    own.tunnel.server_name.take_if(|name| name.is_empty());
    own.tunnel.ca_file.take_if(|path| path.as_os_str().is_empty());
    if let Some(file) = own.tunnel.ca_file.as_ref().filter(|it| !it.is_absolute()) {
        return Err(at("tunnel.caFile", &format!("{file:?} is not an absolute path")));
    }
    Ok(own)
}
