//! The reference `dhcp` as the IPAM plugin, with dnsmasq on the neighbour.

use std::path::Path;
use std::process::{Child, Command};

use serde_json::json;

use crate::host::*;
use crate::reference::new;
use crate::site::*;

const SOCKET: &str = "/run/dhcp.sock";

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn a_pod_gets_its_address_through_its_own_interface() {
    for plugin in [json!({"type": "bridge"}), json!({"type": "macvlan", "master": "up0"})] {
        let _site = site();
        if plugin["type"] == "bridge" {
            sh("ip link add cni0 up type bridge; ip address flush up0; ip link set up0 master cni0");
        }
        std::os::unix::fs::symlink(new().join("dhcp"), Path::new(OURS).join("dhcp")).unwrap();
        let server = "netns exec out dnsmasq --no-daemon --conf-file=/dev/null --port=0 --interface=wire --no-ping \
            --dhcp-range=192.0.2.50,192.0.2.50 --dhcp-leasefile=/run/dhcp.leases --quiet-dhcp";
        let _server = Daemon(Command::new("ip").args(server.split_whitespace()).spawn().unwrap());
        let _client = Daemon(Command::new(new().join("dhcp")).args(["daemon", "-socketpath", SOCKET]).spawn().unwrap());
        until("the daemons", || sh("ss -Hlx").contains(SOCKET) && sh("ip netns exec out ss -Hlun").contains(":67"));

        let ours = Runtime::new(OURS, &[merged(plugin, json!({"ipam": {"type": "dhcp", "daemonSocketPath": SOCKET}}))]);
        let result = ours.add("a").unwrap();
        assert_eq!(reach("a", "192.0.2.2:80", "out").unwrap(), "192.0.2.50");
        ours.check("a", &result).and(ours.del("a")).unwrap();
        assert_eq!(sh("ip -n a -o link | wc -l"), "1\n");
    }
}

#[test]
fn an_ipam_plugin_that_fails_leaves_no_interface_and_no_rule() {
    let _site = site();
    std::os::unix::fs::symlink(new().join("dhcp"), Path::new(OURS).join("dhcp")).unwrap();
    for kind in ["bridge", "ptp", "macvlan"] {
        let plugin = json!({"type": kind, "macspoofchk": true, "ipam": {"type": "dhcp", "daemonSocketPath": SOCKET}});
        assert_says(Runtime::new(OURS, &[plugin]).add("a").unwrap_err(), &["IPAM plugin dhcp", SOCKET]);
        assert_eq!((remains(), sh("ip -n a -o link | wc -l")), ("".into(), "1\n".into()), "{kind}");
    }
}
