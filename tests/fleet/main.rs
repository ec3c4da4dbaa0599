//! The programs around the node. The tunnel needs an API server with other flags, so they are a program of their own.

// A panic is how a test fails.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod gateway;
mod grids;
mod ingress;
mod peers;
mod rig;
mod sites;
mod stream;
mod tunnel;
mod units;

fn main() {
    let suites = [
        peers::tests(),
        sites::tests(),
        ingress::tests(),
        gateway::tests(),
        tunnel::tests(),
        grids::tests(),
        units::tests(),
    ];
    holdfast_tests::runner::main(suites.into_iter().flatten())
}
