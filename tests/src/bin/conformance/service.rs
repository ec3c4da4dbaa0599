//! Stands in for systemd, through which upstream's tests stop and start the agent.

use std::fs;

use holdfast_tests::node::Process;
use holdfast_tests::prelude::*;
use nix::sys::signal::Signal;

/// It leaves each order in a file, and returns once that is gone.
const SUDO: &str = r#"#!/bin/sh
[ "$1" = systemctl ] || exec "$@"
order=${0%/*}/order
case $2 in
list-units) echo kubelet-suite.service ;;
reset-failed) ;;
kill | restart)
    echo "$2" >"$order.new" && mv "$order.new" "$order"
    while [ -e "$order" ]; do sleep 0.1; done
    ;;
*) exit 1 ;;
esac
"#;

pub struct Service<'a> {
    node: &'a Node,
    order: String,
    is_wanted: bool,
    pub crashes: usize,
}

impl<'a> Service<'a> {
    /// For an agent that runs. `folder` must come first on the suite's path.
    pub fn install(node: &'a Node, folder: &str) -> Self {
        node.write(&format!("{folder}/sudo"), SUDO);
        Self { node, order: format!("{folder}/order"), is_wanted: true, crashes: 0 }
    }

    /// Carries out an order, if there is one. An agent that has ended by itself waits for the next.
    pub fn tend(&mut self) {
        if self.is_wanted && !self.node.with_agent(Process::is_running) {
            self.node.note("the agent has ended by itself");
            self.is_wanted = false;
            self.crashes += 1;
        }
        let file = self.node.path(&self.order);
        let Ok(order) = fs::read_to_string(&file) else { return };
        self.node.note(order.trim());
        self.stop();
        if order.trim() == "restart" {
            self.node.start_agent();
            self.is_wanted = true;
        }
        fs::remove_file(file).unwrap();
    }

    pub fn stop(&mut self) {
        if std::mem::take(&mut self.is_wanted) {
            self.node.with_agent(|agent| agent.stop(Signal::SIGTERM));
        }
    }
}
