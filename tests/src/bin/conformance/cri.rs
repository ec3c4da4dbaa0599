//! One run of critest, on a node with no agent.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::world;

use crate::results::{self, Results};
use crate::{images, suite};

pub const PEER: &str = "stock";

pub fn run(side: &str, focus: &str) -> Results {
    let shim = if side == PEER { Shim::Stock } else { Shim::chosen().unwrap_or(Shim::Runc) };
    let node = Node::prepare(NodeSpec { shim, ..NodeSpec::default() }, None);
    images::redirect(&node);
    eprintln!("== testing {side}; the output is in {}", node.log_path("suite").display());
    let [ginkgo, critest] = ["ginkgo", "critest.test"].map(|it| tool("conformance/bin").join(it).display().to_string());
    let endpoint = format!("--runtime-endpoint=unix://{}", Runtime::chosen().socket());
    let flags = suite::ginkgo_flags(side, focus, "benchmark", "4");
    let line = Vec::from_iter([ginkgo].into_iter().chain(flags).chain([critest, "--".into(), endpoint]));
    let mut ginkgo = node.spawn("suite", &Vec::from_iter(line.iter().map(String::as_str)));
    while ginkgo.is_running() {
        sleep(Duration::from_millis(100));
    }
    for name in ["suite", "containerd"] {
        fs::copy(node.log_path(name), crate::kept(&format!("cri/{side}.{name}.log"))).unwrap();
    }
    results::read(&world::folder().join(format!("{side}.json")))
}
