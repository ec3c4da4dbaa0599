//! What steering needs of the host: an address, a route of last resort, and rules. This is all that runs `ip` and `nft`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use holdfast_core::edge::local_api::steering::{OWN, Source, Steering, TABLE, can_name, removal};
use holdfast_host::program::{self, Command};

use crate::Error;

const LIMIT: Duration = Duration::from_secs(20);
const CGROUPS: &str = "/sys/fs/cgroup";
/// Our routing table's number, and its rules' priority, which is after the main and default tables'.
const LAST_RESORT: u32 = 32811;

async fn run(line: String, input: String) -> Result<(), Error> {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    let output = program::run(command.args(words), input.as_bytes(), LIMIT).await?;
    let why = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        Ok(())
    } else {
        Err(Error::Command { said: why.lines().next().unwrap_or("failed").into(), line })
    }
}

async fn ip(family: IpAddr, words: String) -> Result<(), Error> {
    run(format!("ip -{} {words}", if family.is_ipv4() { 4 } else { 6 }), String::new()).await
}

/// Puts our address on the loopback device, where no other program will take it for its own.
pub async fn add_address(own: IpAddr) -> Result<(), Error> {
    let unchosen = if own.is_ipv4() { "scope host" } else { "nodad preferred_lft 0" };
    ip(own, format!("address replace {own} dev lo {unchosen}")).await
}

async fn remove_routes() {
    for own in OWN {
        while ip(own, format!("rule delete priority {LAST_RESORT} table {LAST_RESORT}")).await.is_ok() {}
        let _ = ip(own, format!("route flush table {LAST_RESORT}")).await;
    }
}

/// A box that boots with no uplink has no route to the targets, and `connect` fails before any rule is asked.
pub async fn route(targets: &BTreeSet<SocketAddr>) -> Result<(), Error> {
    remove_routes().await;
    for target in targets {
        let (own, address, port) = (OWN[usize::from(target.is_ipv6())], target.ip(), target.port());
        let ours = format!("priority {LAST_RESORT} table {LAST_RESORT}");
        ip(own, format!("route replace local {address} dev lo src {own} table {LAST_RESORT}")).await?;
        ip(own, format!("rule add iif lo to {address} ipproto 6 dport {port} {ours}")).await?;
    }
    Ok(())
}

/// Replaces the rules. `Ok` may hold why pods on the host's network are left out.
pub async fn steer(mut steering: Steering) -> Result<Option<&'static str>, Error> {
    let has_v2 = |below: &&str| Path::new(&format!("{CGROUPS}{below}/cgroup.controllers")).exists();
    let (hierarchy, mut lack) = (["", "/unified"].into_iter().find(has_v2), None);
    steering.sources.retain(|source| {
        let Source::Cgroup { path, .. } = source else { return true };
        match hierarchy {
            // A pod that has just ended may have lost its cgroup.
            Some(below) if can_name(path) => return Path::new(&format!("{CGROUPS}{below}{path}")).exists(),
            Some(_) => lack = Some("cgroupRoot has a letter that nft cannot read"),
            None => lack = Some("no cgroup v2 hierarchy is mounted at /sys/fs/cgroup or /sys/fs/cgroup/unified"),
        }
        false
    });
    run("nft -f -".into(), steering.script(hierarchy.unwrap_or_default())).await.map(|()| lack)
}

/// A firewall's reload may flush every table.
pub async fn has_rules() -> bool {
    run("nft -f -".into(), format!("list chain {TABLE} steer\n")).await.is_ok()
}

pub async fn clear() -> Result<(), Error> {
    let outcome = run("nft -f -".into(), removal()).await;
    remove_routes().await;
    for own in OWN {
        let _ = ip(own, format!("address delete {own}/{} dev lo", if own.is_ipv4() { 32 } else { 128 })).await;
    }
    outcome
}
