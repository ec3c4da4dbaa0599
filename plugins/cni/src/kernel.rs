//! The kernel's network objects, reached through netlink and `/proc/sys`.

pub mod conntrack;
pub mod link;
pub mod namespace;
pub mod netlink;
pub mod news;
pub mod nftables;
pub mod route;
pub mod rule;
pub mod set;
pub mod traffic;
pub mod vlan;
