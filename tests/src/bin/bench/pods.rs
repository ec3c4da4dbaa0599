//! The pods of a run, and the moment at which the API server showed each change of theirs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use holdfast_tests::prelude::*;

/// How many the figures of a working node are for.
pub const PODS: usize = 30;
/// Long enough for a burst of work to end, and for Go to collect after it.
pub const SETTLING: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Ready,
    Unready,
    Gone,
}

type History = BTreeMap<String, Vec<(Instant, State)>>;

pub struct Pods<'a> {
    t: &'a Scope,
    seen: Arc<Mutex<History>>,
}

pub fn script() -> String {
    serving("echo open")
}

/// A pod that serves a page, with this volume if it is not null.
pub fn server(name: &str, volume: Value, main: Value) -> Value {
    match volume {
        Value::Null => pod(name, &script(), main, json!({})),
        volume => {
            let main = merge(main, json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}));
            pod(name, &script(), main, json!({"volumes": [merge(volume, json!({"name": "v"}))]}))
        }
    }
}

impl<'a> Pods<'a> {
    pub fn follow(t: &'a Scope) -> Self {
        let seen = Arc::<Mutex<History>>::default();
        let (api, path) = (t.api(), format!("/api/v1/namespaces/{}/pods", t.namespace()));
        let (mut events, mut version) = (api.watch_from(&path, ""), String::new());
        let shared = seen.clone();
        std::thread::spawn(move || {
            loop {
                // The API server ends a watch that has fallen behind.
                let Some(event) = events.next() else {
                    events = api.watch_from(&path, &version);
                    continue;
                };
                version = text(&event["object"]["metadata"]["resourceVersion"]).into();
                let state = match is_ready(&event["object"]) {
                    _ if event["type"] == "DELETED" => State::Gone,
                    true => State::Ready,
                    false => State::Unready,
                };
                let name = text(&event["object"]["metadata"]["name"]).into();
                shared.lock().unwrap().entry(name).or_default().push((Instant::now(), state));
            }
        });
        Self { t, seen }
    }

    /// Waits until the last of these pods has come to a state, and returns how long that was after `since`.
    pub fn until(&self, pods: &[Value], state: State, since: Instant) -> Duration {
        let first = |pod: &Value| {
            let name = text(&pod["metadata"]["name"]);
            find_within(Duration::from_secs(600), &format!("a change of pod {name}"), || {
                self.seen
                    .lock()
                    .unwrap()
                    .get(name)?
                    .iter()
                    .find(|(at, it)| *at > since && *it == state)
                    .map(|(at, _)| *at)
            })
        };
        pods.iter().map(first).max().unwrap_or(since) - since
    }

    /// Returns the pods, and the time until all were Ready.
    pub fn start(&self, node: &Node, pods: impl IntoIterator<Item = Value>) -> (Vec<Value>, Duration) {
        let began = Instant::now();
        let pods: Vec<Value> = pods.into_iter().map(|pod| self.t.assign(node, pod)).collect();
        let took = self.until(&pods, State::Ready, began);
        (pods, took)
    }

    /// Returns the time until all had gone.
    pub fn delete(&self, pods: &[Value]) -> Duration {
        let began = Instant::now();
        pods.iter().for_each(|pod| self.t.api().delete(&path_of(pod)));
        self.until(pods, State::Gone, began)
    }
}
