//! Lays the status that the node observes over a cached pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use self::Shape::{Amounts, Message, Scalar, Time};
use super::encoding::Encoding;
use super::proto;
use crate::model::{PodStatus, PodUid};
use crate::pod::status;

/// This node's pods, by `NAMESPACE/NAME`.
pub type Sightings = BTreeMap<String, Sighting>;

#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    /// `None` for a static pod, whose mirror has a UID of its own.
    pub uid: Option<PodUid>,
    pub status: Arc<PodStatus>,
    /// Goes up with each change of the status.
    pub revision: u8,
}

enum Shape {
    Scalar,
    Time,
    Amounts,
    Message(Fields),
}

/// A field's name in JSON, and its number and shape in protobuf.
type Fields = &'static [(&'static str, u64, Shape)];

const CONDITIONS: u64 = 2;
const STATUS: Fields = &[
    ("phase", 1, Scalar),
    ("conditions", CONDITIONS, Message(CONDITION)),
    ("message", 3, Scalar),
    ("reason", 4, Scalar),
    ("hostIP", 5, Scalar),
    ("podIP", 6, Scalar),
    ("startTime", 7, Time),
    ("containerStatuses", 8, Message(CONTAINER)),
    ("qosClass", 9, Scalar),
    ("initContainerStatuses", 10, Message(CONTAINER)),
    ("podIPs", 12, Message(&[("ip", 1, Scalar)])),
    ("ephemeralContainerStatuses", 13, Message(CONTAINER)),
    ("hostIPs", 16, Message(&[("ip", 1, Scalar)])),
    ("observedGeneration", 17, Scalar),
];
const CONDITION: Fields = &[
    ("type", 1, Scalar),
    ("status", 2, Scalar),
    ("lastTransitionTime", 4, Time),
    ("reason", 5, Scalar),
    ("message", 6, Scalar),
    ("observedGeneration", 7, Scalar),
];
const CONTAINER: Fields = &[
    ("name", 1, Scalar),
    ("state", 2, Message(STATE)),
    ("lastState", 3, Message(STATE)),
    ("ready", 4, Scalar),
    ("restartCount", 5, Scalar),
    ("image", 6, Scalar),
    ("imageID", 7, Scalar),
    ("containerID", 8, Scalar),
    ("started", 9, Scalar),
    ("allocatedResources", 10, Amounts),
    ("resources", 11, Message(&[("limits", 1, Amounts), ("requests", 2, Amounts)])),
    ("volumeMounts", 12, Message(MOUNT)),
    ("user", 13, Message(&[("linux", 1, Message(USER))])),
];
const STATE: Fields = &[
    ("waiting", 1, Message(&[("reason", 1, Scalar), ("message", 2, Scalar)])),
    ("running", 2, Message(&[("startedAt", 1, Time)])),
    ("terminated", 3, Message(TERMINATED)),
];
const TERMINATED: Fields = &[
    ("exitCode", 1, Scalar),
    ("reason", 3, Scalar),
    ("message", 4, Scalar),
    ("startedAt", 5, Time),
    ("finishedAt", 6, Time),
    ("containerID", 7, Scalar),
];
const MOUNT: Fields =
    &[("name", 1, Scalar), ("mountPath", 2, Scalar), ("readOnly", 3, Scalar), ("recursiveReadOnly", 4, Scalar)];
const USER: Fields = &[("uid", 1, Scalar), ("gid", 2, Scalar), ("supplementalGroups", 3, Scalar)];

fn message(fields: Fields, value: &Value) -> Vec<u8> {
    fields.iter().flat_map(|(name, number, shape)| field(*number, shape, &value[name])).collect()
}

fn field(number: u64, shape: &Shape, value: &Value) -> Vec<u8> {
    match (shape, value) {
        (_, Value::Array(all)) => all.iter().flat_map(|one| field(number, shape, one)).collect(),
        (Scalar, Value::String(text)) => proto::nested(number, text),
        (Scalar, Value::Bool(flag)) => proto::number(number, i64::from(*flag)),
        (Scalar, Value::Number(value)) => proto::number(number, value.as_i64().unwrap_or_default()),
        (Time, Value::String(text)) => {
            proto::nested(number, proto::number(1, text.parse::<Timestamp>().unwrap_or_default().as_second()))
        }
        (Amounts, Value::Object(all)) => {
            let pair = |(name, amount)| [proto::nested(1, name), proto::nested(2, field(1, &Scalar, amount))].concat();
            all.iter().flat_map(|it| proto::nested(number, pair(it))).collect()
        }
        (Message(fields), Value::Object(_)) => proto::nested(number, message(fields, value)),
        _ => Vec::new(),
    }
}

/// Drops what only a patch may hold: nulls and directives.
fn tidy(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, it| !it.is_null());
            fields.values_mut().for_each(tidy);
        }
        Value::Array(all) => {
            all.retain(|it| it.get("$patch").is_none());
            all.iter_mut().for_each(tidy);
        }
        _ => {}
    }
}

impl Sighting {
    /// The pod with this status, and with `version` if one is given. `None` where it is another pod of that name.
    /// Fields and conditions that others own stay as they were.
    pub fn lay_over(&self, encoding: Encoding, pod: &[u8], version: Option<&str>) -> Option<Vec<u8>> {
        let mut own = status::patch("", &self.status)["status"].take();
        let kinds: Vec<Value> = own["conditions"].as_array()?.iter().map(|it| it["type"].clone()).collect();
        tidy(&mut own);
        let is_same = |uid: &str| self.uid.as_ref().is_none_or(|own| own.as_str() == uid).then_some(());
        if encoding == Encoding::Protobuf {
            let metadata = proto::bytes(pod, 1)?;
            is_same(&proto::text(metadata, 5)?)?;
            let mut status = message(STATUS, &own);
            for old in proto::fields(proto::bytes(pod, 3)?)? {
                let is_foreign = match old.number {
                    CONDITIONS => !kinds.contains(&proto::text(old.content, 1)?.into()),
                    number => STATUS.iter().all(|it| it.1 != number),
                };
                status.extend(old.whole.iter().filter(|_| is_foreign));
            }
            let metadata = version.map_or(Some(metadata.to_vec()), |it| proto::with(metadata, 6, it))?;
            return proto::with(&proto::with(pod, 1, metadata)?, 3, status);
        }
        let mut pod: Value = serde_json::from_slice(pod).ok()?;
        is_same(pod["metadata"]["uid"].as_str()?)?;
        let foreign = pod["status"]["conditions"].as_array().into_iter().flatten();
        own["conditions"].as_array_mut()?.extend(foreign.filter(|it| !kinds.contains(&it["type"])).cloned());
        for (name, old) in pod["status"].as_object().into_iter().flatten() {
            if STATUS.iter().all(|it| it.0 != name) {
                own[name] = old.clone();
            }
        }
        pod["status"] = own;
        if let Some(version) = version {
            pod["metadata"]["resourceVersion"] = version.into();
        }
        serde_json::to_vec(&pod).ok()
    }

    /// Whether a field selector's term holds. One that is not about the status does, since the pod was listed.
    pub(super) fn fits(&self, term: &str) -> bool {
        let Some((name, wanted)) = term.split_once('=') else { return true };
        let actual = match name.trim_end_matches('!') {
            "status.phase" => format!("{:?}", self.status.phase),
            "status.podIP" => self.status.pod_ips.first().map(|it| it.ip.clone()).unwrap_or_default(),
            _ => return true,
        };
        (actual == wanted.trim_start_matches('=')) != name.ends_with('!')
    }
}
