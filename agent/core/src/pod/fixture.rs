//! Pods and observations for tests.

use std::time::Duration;

use serde_json::{Value, json};

use super::decode::decode;
use super::observed::{Exit, Run, RunState, Sandbox};
use crate::model::{Entry, Key, Name, Object, Objects, Origin, Pod};

/// Pod `shop/till`, with one container `main` unless `spec` lists its own.
pub fn pod_json(mut spec: Value) -> Value {
    if spec.get("containers").is_none() {
        spec["containers"] = json!([{"name": "main", "image": "app:1"}]);
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "till", "namespace": "shop", "uid": "u1"}, "spec": spec})
}

pub fn pod(spec: Value) -> Pod {
    decode(&mut pod_json(spec), Origin::Api).unwrap()
}

/// The same pod, with these fields on its container.
pub fn pod_with(fields: Value) -> Pod {
    let mut container = json!({"name": "main", "image": "app:1"});
    container.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    pod(json!({"containers": [container]}))
}

pub fn name(name: &str) -> Name {
    Name::new("shop", name)
}

/// Objects in the API's form; `null` is one that is absent.
pub fn objects<const N: usize>(all: [(Key, Value); N]) -> Objects {
    let entry = |key: &Key, value: Value| match value {
        Value::Null => Entry::Absent,
        value => Entry::Found(Object::decode(key, &value).unwrap()),
    };
    Objects(all.into_iter().map(|(key, value)| (key.clone(), entry(&key, value))).collect())
}

pub fn sandbox(attempt: u32, ready: bool) -> Sandbox {
    let id = format!("s{attempt}").as_str().into();
    Sandbox { id, attempt, ready, released: false, ips: vec!["10.0.0.9".into()] }
}

pub fn exited(code: i32) -> RunState {
    RunState::Exited(Exit { code, ago: Some(Duration::ZERO), ..Exit::default() })
}

/// A run of a container in sandbox `s0`.
pub fn run(pod: &Pod, name: &str, attempt: u32, state: RunState) -> Run {
    Run {
        id: format!("{name}{attempt}").as_str().into(),
        sandbox: Some("s0".into()),
        name: name.into(),
        attempt,
        state,
        round: Some(0),
        hash: pod.container(name).map(|it| it.hash()),
        ..Run::default()
    }
}
