//! Pods: one worker for each, which observes, plans and acts.

mod account;
mod address;
mod admit;
mod claims;
mod cleanup;
mod config;
pub mod confine;
mod handler;
mod mounts;
mod notes;
mod pause;
mod place;
mod post_start;
mod probes;
mod pulls;
mod report;
mod resize;
mod sentence;
mod setbacks;
mod start;
mod stop;
mod supervisor;
mod supplies;
mod users;
mod worker;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::OnceLock;

use holdfast_core::settings::Settings;

use self::confine::Confinement;
pub use self::supervisor::supervise;
use crate::api::Api;
use crate::api::events::Events;
use crate::cgroup::Cgroups;
use crate::crowd::Crowd;
use crate::device::Devices;
use crate::dra::Claims;
use crate::edge::api::LocalApi;
use crate::faults::Faults;
use crate::image::Images;
use crate::layout::Layout;
use crate::network::Network;
use crate::policy::Policies;
use crate::runtime::Runtime;
use crate::state::node::NodeState;
use crate::state::pods::Board;
use crate::state::worklogs::Diaries;
use crate::store::Store;
use crate::volume::Volumes;

/// What all workers share.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub layout: Layout,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub faults: Arc<Faults>,
    pub crowd: Crowd,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<Board>,
    pub worklogs: Arc<Diaries>,
    pub images: Arc<Images>,
    pub network: Arc<Network>,
    pub volumes: Arc<Volumes>,
    pub devices: Devices,
    pub claims: Arc<Claims>,
    pub policies: Arc<Policies>,
    pub cgroups: Arc<Cgroups>,
    pub local_api: Option<Arc<LocalApi>>,
    /// The address of the node's own DNS server, once that listens.
    pub local_dns: Arc<OnceLock<IpAddr>>,
    pub confinement: Confinement,
}
