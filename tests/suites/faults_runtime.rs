//! A runtime that answers every call but one. See `docs/internals/faults.md`.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use holdfast_tests::prelude::*;

suite!(; holdfast_only:
    a_status_call_that_hangs_holds_up_only_its_own_pod,
    a_task_that_containerd_has_lost_track_of_keeps_no_pod,
);

const SOCKET: &str = "/run/relay.sock";
/// HTTP/2's opening words, and its type of frame for a body.
const PREFACE_BYTES: usize = 24;
const DATA: u8 = 0;
/// gRPC's prefix, and the tag and length of a message's first field.
const BEFORE_ID: usize = 7;

/// Stands between the agent and the runtime. It keeps back the body of each request that is just one container's id,
/// so that call is never answered, and all others on the same connection are.
#[derive(Default)]
struct Relay {
    container: OnceLock<String>,
    has_held: AtomicBool,
}

impl Relay {
    /// It listens for as long as the test or a connection holds it.
    fn start(node: &Node, runtime: &str) -> Arc<Self> {
        let listener = UnixListener::bind(node.path(SOCKET)).unwrap();
        let runtime = node.path(runtime);
        listener.set_nonblocking(true).unwrap();
        let relay = Arc::new(Self::default());
        let weak = Arc::downgrade(&relay);
        thread::spawn(move || {
            while let Some(relay) = weak.upgrade() {
                let Ok((agent, _)) = listener.accept() else {
                    thread::sleep(Duration::from_millis(20));
                    continue;
                };
                let runtime = runtime.clone();
                thread::spawn(move || relay.serve(&agent, &runtime));
            }
        });
        relay
    }

    fn serve(&self, agent: &UnixStream, runtime: &Path) {
        let Ok(runtime) = UnixStream::connect(runtime) else { return };
        thread::scope(|threads| {
            threads.spawn(|| {
                let mut from = &runtime;
                let mut to = agent;
                let _ = io::copy(&mut from, &mut to);
                let _ = agent.shutdown(Shutdown::Both);
            });
            let _ = self.pass_requests(agent, &runtime);
            let _ = runtime.shutdown(Shutdown::Both);
        });
    }

    fn pass_requests(&self, mut agent: &UnixStream, mut runtime: &UnixStream) -> io::Result<()> {
        let mut preface = [0_u8; PREFACE_BYTES];
        agent.read_exact(&mut preface)?;
        runtime.write_all(&preface)?;
        let mut held = BTreeSet::new();
        loop {
            let mut head = [0_u8; 9];
            agent.read_exact(&mut head)?;
            let [high, middle, low, kind, _flags, stream @ ..] = head;
            let mut body = vec![0_u8; u32::from_be_bytes([0, high, middle, low]) as usize];
            agent.read_exact(&mut body)?;
            if kind == DATA && self.container.get().is_some_and(|id| body.get(BEFORE_ID..) == Some(id.as_bytes())) {
                held.insert(stream);
                self.has_held.store(true, SeqCst);
            }
            if kind != DATA || !held.contains(&stream) {
                runtime.write_all(&head)?;
                runtime.write_all(&body)?;
            }
        }
    }
}

fn a_status_call_that_hangs_holds_up_only_its_own_pod(t: &Scope) {
    let settings = json!({"containerRuntimeEndpoint": format!("unix://{SOCKET}"), "runtimeRequestTimeout": "1h"});
    let node = t.prepare(t.spec().config(settings));
    let relay = Relay::start(&node, t.spec().runtime.socket());
    node.start_agent();
    let [stuck, sound] = ["stuck", "sound"].map(|name| t.start(&node, idle_pod(name)));
    let container = node.await_running(&stuck);

    // A new agent asks for the status of every container.
    node.kill_agent();
    relay.container.set(container.clone()).unwrap();
    node.start_agent();
    until("the call to hang", || relay.has_held.load(SeqCst));
    node.kill(&node.await_running(&sound));
    t.await_restart(&sound);
    t.delete(&t.start(&node, idle_pod("late")));
    t.await_node(&node, "Ready", is_ready);
    assert!(is_ready(&t.current(&stuck)));
    assert_eq!(node.running(&stuck), Some(container));
}

fn a_task_that_containerd_has_lost_track_of_keeps_no_pod(t: &Scope) {
    let node = t.boot(t.spec());
    let once = container("once", &format!("[ -e /again ] || exec touch /again; {IDLE}"), json!({}));
    let pod = t.start(&node, pod("till", IDLE, json!({}), json!({"initContainers": [once]})));
    let ended = text(&pod["status"]["initContainerStatuses"][0]["containerID"]).trim_start_matches("containerd://");
    node.sh(&format!("ctr -n k8s.io tasks start --detach --null-io {ended}"));
    assert_eq!(node.sh(&format!("ctr -n k8s.io tasks list | grep -c '^{ended} .*RUNNING'")), "1");
    t.delete(&pod);
    node.await_no_remains(&pod);
    assert_eq!(node.sh("ctr -n k8s.io tasks list --quiet"), "");
}
