//! Calico, kube-proxy and others carry both kinds of iptables, and use the one in which the kubelet has made this empty chain.
//! With none they guess, and rules of the wrong kind are never seen by the rest of the host.

use std::time::Duration;

use holdfast_host::program::{self, Command};

const CHAIN: &str = "KUBE-IPTABLES-HINT";
const LIMIT: Duration = Duration::from_secs(20);
/// A firewall's reload may remove it, and it is read only when such a program starts.
const PERIOD: Duration = Duration::from_secs(600);

pub async fn ensure() {
    loop {
        for program in ["iptables", "ip6tables"] {
            // It fails where the chain exists, or the host has no iptables to give a hint of.
            let _ = program::run(Command::new(program).args(["--wait", "-t", "mangle", "-N", CHAIN]), b"", LIMIT).await;
        }
        tokio::time::sleep(PERIOD).await;
    }
}
