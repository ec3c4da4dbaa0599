//! Nodes that `holdfast setup` has made. Their cluster has the base in `deploy`, which the other suites' must lack, so they are
//! a program of their own.

// A panic is how a test fails.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod host;
mod shim;
mod shop;
mod storage;

use holdfast_tests::{cluster, runner};

fn main() {
    // As `kubeadm init --pod-network-cidr` does.
    let ranges = ["--allocate-node-cidrs", "--cluster-cidr=10.208.0.0/16"];
    cluster::set_flags(Vec::new(), ranges.map(String::from).into());
    runner::main([shop::tests(), storage::tests(), host::tests(), shim::tests()].into_iter().flatten())
}
