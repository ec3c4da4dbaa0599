//! Faults of the node that an operator must mend. Each shows in the log, an event, `holdfast status` and a metric.

use std::collections::BTreeMap;
use std::sync::Mutex;

use holdfast_core::report::status::Problem;
use holdfast_formats::exposition::Page;
use holdfast_host::task::lock;

use crate::events::{Events, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The files on the disk are not the ones that a start would use.
    Settings,
    /// Records cannot be read or opened.
    Store,
    /// A cluster's pods are here, and the agent has no kubeconfig.
    Kubeconfig,
}

impl Fault {
    const ALL: [Self; 3] = [Self::Settings, Self::Store, Self::Kubeconfig];

    /// Its line in `status` and its label in the metric, and its event's reason.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Settings => ("settings", "InvalidSettings"),
            Self::Store => ("store", "StoreUnreadable"),
            Self::Kubeconfig => ("kubeconfig", "KubeconfigMissing"),
        }
    }
}

pub struct Faults {
    standing: Mutex<BTreeMap<Fault, String>>,
    events: Events,
    node: Subject,
}

impl Faults {
    pub fn new(events: Events, node: &str) -> Self {
        Self { standing: Mutex::default(), events, node: Subject::node(node) }
    }

    /// `None` clears it.
    pub fn set(&self, fault: Fault, problem: Option<String>) {
        let mut standing = lock(&self.standing);
        match problem {
            Some(problem) if standing.get(&fault) != Some(&problem) => {
                self.events.warning(self.node.clone(), fault.names().1, problem.clone());
                standing.insert(fault, problem);
            }
            None if standing.remove(&fault).is_some() => tracing::info!("{}: the fault has passed", fault.names().0),
            _ => {}
        }
    }

    pub fn report(&self) -> Vec<Problem> {
        let problem =
            |(fault, text): (&Fault, &String)| Problem { name: fault.names().0.into(), problem: text.clone() };
        lock(&self.standing).iter().map(problem).collect()
    }

    pub fn add_to(&self, page: &mut Page) {
        page.family("holdfast_node_fault", "gauge", "1 while the node has this fault. `holdfast status` describes it.");
        for fault in Fault::ALL {
            page.sample(&[("fault", fault.names().0)], Some(u8::from(lock(&self.standing).contains_key(&fault))));
        }
    }
}
