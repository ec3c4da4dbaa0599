//! What `hack/run` runs: the example pod on a standalone node, with the machine's own containerd.

use std::error::Error;
use std::{env, fs, panic, thread};

use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::tail;
use holdfast_tests::world;

/// The name, image and host port in `deploy/example-pod.yaml`.
const POD: &str = "example";
const IMAGE: &str = "localhost/busybox:1";
const PORT: u16 = 8080;

fn main() -> Result<(), Box<dyn Error>> {
    let once = env::args().any(|argument| argument == "--once");
    world::enter();
    let node = Node::prepare(NodeSpec { runtime: Runtime::System, subcommand: true, ..NodeSpec::default() }, None);
    node.import(&Image::new(IMAGE, json!({})).archive());
    node.write(&format!("{MANIFESTS}/{POD}.yaml"), fs::read(checkout("deploy/example-pod.yaml"))?);
    node.start_agent();

    let url = format!("http://{}:{PORT}/", node.ip);
    let log = node.log_path("agent");
    let fetch = || {
        node.assert_no_crash();
        ureq::get(&url).call().ok()?.body_mut().read_to_string().ok()
    };
    let page = panic::catch_unwind(panic::AssertUnwindSafe(|| find("the example pod to answer", fetch)))
        .inspect_err(|_| eprint!("{}", tail(&log, 20)))
        .map_err(|_| "the example pod did not answer")?;
    println!("The example pod answers at {url} with:\n\n    {}\n", page.trim());
    if once {
        return Ok(());
    }
    println!("That address is in a network of its own, apart from this machine's. To reach it:\n");
    println!("    sudo nsenter --net={} curl --noproxy '*' {url}\n", world::network_namespace());
    println!("The agent's log is {}. Ctrl-C stops and removes everything.", log.display());
    loop {
        thread::park();
    }
}
