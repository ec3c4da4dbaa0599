//! What feeds systemd's watchdog, and what does not.

use std::os::unix::net::UnixDatagram;

use holdfast_tests::doubles::{CsiDriver, Fault, Staging};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::PATIENCE;

suite!(; holdfast_only:
    the_watchdog_is_fed_with_no_uplink_no_runtime_and_a_volume_that_hangs,
    the_watchdog_starves_while_the_supervisor_is_stuck,
);

struct Systemd(UnixDatagram);

impl Systemd {
    fn spec(t: &Scope) -> NodeSpec {
        t.spec().env("NOTIFY_SOCKET", "/run/notify").env("WATCHDOG_USEC", "400000")
    }

    fn start_agent(node: &Node) -> Self {
        let socket = UnixDatagram::bind(node.path("/run/notify")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        node.start_agent();
        let systemd = Self(socket);
        assert_eq!(systemd.hear().unwrap(), "READY=1");
        systemd
    }

    fn hear(&self) -> Option<String> {
        let mut buffer = [0; 64];
        self.0.recv(&mut buffer).ok().map(|length| String::from_utf8_lossy(&buffer[..length]).into())
    }

    /// Takes what has come so far, and counts it.
    fn drain(&self) -> usize {
        self.0.set_nonblocking(true).unwrap();
        let count = std::iter::from_fn(|| self.hear()).count();
        self.0.set_nonblocking(false).unwrap();
        count
    }

    #[track_caller]
    fn assert_fed(&self) {
        self.drain();
        (0..4).for_each(|_| assert_eq!(self.hear().unwrap(), "WATCHDOG=1"));
    }
}

fn the_watchdog_is_fed_with_no_uplink_no_runtime_and_a_volume_that_hangs(t: &Scope) {
    let node = t.prepare(Systemd::spec(t));
    let systemd = Systemd::start_agent(&node);
    let driver = CsiDriver::start(&node, &format!("{}.example", t.namespace()), Staging::Stages);
    driver.declare(t, json!({"attachRequired": false}));
    driver.script.inject("NodeStageVolume", Fault::Hang);
    let _registrar = driver.register();
    let main = json!({"volumeMounts": [{"name": "disk", "mountPath": "/data"}]});
    t.assign(&node, pod("till", IDLE, main, json!({"volumes": [driver.claim(t, "disk", json!({}))]})));
    driver.script.await_call("NodeStageVolume", 1);
    systemd.assert_fed();
    node.set_uplink(false);
    systemd.assert_fed();
    let frozen = node.freeze_runtime();
    systemd.assert_fed();
    drop(frozen);
    node.kill_runtime();
    systemd.assert_fed();
    assert_eq!(node.logged("is stuck"), [""; 0]);
}

fn the_watchdog_starves_while_the_supervisor_is_stuck(t: &Scope) {
    let node = t.standalone(Systemd::spec(t).config(json!({"runtimeRequestTimeout": "2s"})));
    let systemd = Systemd::start_agent(&node);
    systemd.assert_fed();
    // A filesystem that never answers, where the supervisor looks for pods whenever the runtime comes back.
    let script = "mkdir /var/lib/kubelet/pods/dead; exec 3<>/dev/fuse
                  mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead /var/lib/kubelet/pods/dead
                  exec sleep 1d";
    let dead = node.spawn("fuse", &["sh", "-ec", script]);
    until("the mount", || !node.mounts("pods/dead").is_empty());
    node.kill_runtime();
    node.start_runtime();
    until("the cause to be logged", || {
        systemd.drain();
        !node.logged("the pods' supervisor is stuck").is_empty()
    });
    systemd.drain();
    throughout(2, "the watchdog is not fed", || systemd.drain() == 0);
    drop(dead);
    systemd.assert_fed();
}
