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

/// Every place in a value, by its path and its JSON pointer. Maps of the user's own keys are left out.
fn places(value: &Value, path: &str, pointer: &str) -> Vec<(String, String)> {
    const MAPS: [&str; 7] = ["labels", "annotations", "data", "capacity", "requests", "limits", "volumeAttributes"];
    let mut all = vec![(path.to_owned(), pointer.to_owned())];
    for (name, it) in value.as_object().into_iter().flatten().filter(|it| !MAPS.contains(&it.0.as_str())) {
        all.extend(places(it, format!("{path}.{name}").trim_start_matches('.'), &format!("{pointer}/{name}")));
    }
    for (index, it) in value.as_array().into_iter().flatten().enumerate() {
        all.extend(places(it, &format!("{path}[{index}]"), &format!("{pointer}/{index}")));
    }
    all
}

/// Copies of an object as a newer API server might send it, each with the path of one more field.
pub fn novel_fields(object: &Value) -> Vec<(String, Value)> {
    let mut all = Vec::new();
    for (path, pointer) in places(object, "", "").into_iter().filter(|it| object.pointer(&it.1).unwrap().is_object()) {
        for novel in [json!("Default"), json!({"deep": [1]})] {
            let mut copy = object.clone();
            copy.pointer_mut(&pointer).unwrap()["novel"] = novel;
            all.push((format!("{path}.novel").trim_start_matches('.').into(), copy));
        }
    }
    all
}

/// The same, each with a new value in one of its enums. Those are the texts that begin with a capital.
pub fn novel_values(object: &Value) -> Vec<(String, Value)> {
    let is_enum = |it: &Value| it.as_str().is_some_and(|it| it.starts_with(char::is_uppercase));
    let with_novel = |(path, pointer): (String, String)| {
        let mut copy = object.clone();
        *copy.pointer_mut(&pointer).filter(|it| is_enum(it))? = "Novel".into();
        Some((path, copy))
    };
    places(object, "", "").into_iter().filter_map(with_novel).collect()
}
