//! Pods: one worker for each, which observes, plans and acts.

mod address;
mod admit;
mod claims;
mod cleanup;
mod config;
mod env_files;
mod goal;
mod handler;
mod mounts;
mod observe;
mod pass;
mod place;
mod post_start;
mod prerequisites;
mod probes;
mod publish;
mod pulls;
mod report;
mod resize;
mod retries;
pub mod sandbox_seccomp;
mod selinux;
mod start;
mod stop;
mod stop_record;
mod supervisor;
mod users;
mod worker;
mod worklog;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::OnceLock;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_apiserver::faults::Faults;
use holdfast_apiserver::start_limiter::StartLimiter;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_device::Devices;
use holdfast_device::dra::Claims;
use holdfast_edge::local_api::LocalApi;
use holdfast_host::layout::Layout;
use holdfast_image::Images;
use holdfast_network::Network;
use holdfast_resources::cgroup::Cgroups;
use holdfast_resources::policy::Policies;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_state::worklogs::Worklogs;
use holdfast_store::Store;
use holdfast_volume::Volumes;

use self::sandbox_seccomp::SandboxSeccomp;
pub use self::supervisor::supervise;

/// What all workers share.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub layout: Layout,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub faults: Arc<Faults>,
    pub start_limiter: StartLimiter,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub worklogs: Arc<Worklogs>,
    pub images: Arc<Images>,
    pub network: Arc<Network>,
    pub volumes: Arc<Volumes>,
    pub devices: Devices,
    pub claims: Arc<Claims>,
    pub policies: Arc<Policies>,
    pub cgroups: Arc<Cgroups>,
    pub local_api: Option<Arc<LocalApi>>,
    pub enforcer: Option<Arc<holdfast_edge::network_policy::Enforcer>>,
    /// The address of the node's own DNS server, once that listens.
    pub local_dns: Arc<OnceLock<IpAddr>>,
    pub sandbox_seccomp: SandboxSeccomp,
}
