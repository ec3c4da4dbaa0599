//! The fields and values in a pod that the model lacks, and how much each matters.

use std::fmt;

use holdfast_formats::Invalid;
use serde_json::Value;

/// Fields that ask nothing of the node: the control plane acts on them, or they are for Windows.
const NOT_FOR_THE_NODE: &[&str] = &[
    "spec.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution",
    "spec.affinity.podAffinity",
    "spec.affinity.podAntiAffinity",
    "spec.automountServiceAccountToken",
    "spec.evictionResponders",
    "spec.preemptionPolicy",
    "spec.schedulerName",
    "spec.schedulingGates",
    "spec.schedulingGroup",
    "spec.securityContext.windowsOptions",
    "spec.serviceAccount",
    "spec.topologySpreadConstraints",
    "spec.workloadRef",
    "container.securityContext.windowsOptions",
];

const NOT_SUPPORTED: &str = "this field is not supported";

/// The model keeps it elsewhere than the API does.
const CLAIMS: &str = "container.resources.claims";

/// Fields for which the kubelet takes the default in place of a value that it does not know. At any other, it fails.
const HAVE_A_FALLBACK: &[&str] = &[
    "spec.dnsPolicy",
    "spec.restartPolicy",
    "spec.volumes.image.pullPolicy",
    "container.imagePullPolicy",
    "container.ports.protocol",
    "container.restartPolicy",
    "container.restartPolicyRules.action",
    "container.restartPolicyRules.exitCodes.operator",
    "container.terminationMessagePolicy",
];

/// The places that hold one of several kinds, each of which is an object.
const CHOICES: &[(&str, &str)] = &[
    ("spec.volumes", "volumes"),
    ("spec.volumes.projected.sources", "projected sources"),
    ("container.env.valueFrom", "variables"),
    ("container.envFrom", "variables"),
    ("container.livenessProbe", "probes"),
    ("container.readinessProbe", "probes"),
    ("container.startupProbe", "probes"),
    ("container.lifecycle.postStart", "hooks"),
    ("container.lifecycle.preStop", "hooks"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weight {
    /// The pod can run without it.
    Light,
    /// To leave it out might give the pod more than it asks for, or something else.
    Grave,
    /// It is the kind of a volume, a probe, a hook or a variable, and nothing could stand in for it.
    Kind,
}

pub struct Unknown {
    pub path: String,
    pub weight: Weight,
    /// The path with a cause.
    pub refusal: String,
}

#[derive(Clone, PartialEq)]
enum Segment {
    Member(String),
    Item(usize),
}

#[derive(Clone, Default, PartialEq)]
pub struct Path(Vec<Segment>);

/// Of the fields that were `dropped` from the pod `root`, those that ask something of the node.
pub fn fields<'a>(dropped: &'a [Path], root: &'a Value) -> impl Iterator<Item = Unknown> + 'a {
    dropped.iter().filter_map(|path| {
        let field = path.field().filter(|it| it != CLAIMS && !NOT_FOR_THE_NODE.contains(&it.as_str()))?;
        let (place, name) = field.rsplit_once('.').unwrap_or(("", &field));
        let choice = CHOICES.iter().find(|it| it.0 == place).filter(|_| path.is_the_only_kind(dropped, root));
        let (weight, cause) = match choice {
            Some((_, things)) => (Weight::Kind, format!("{things} of kind {name} are not supported")),
            None if place.split('.').any(|it| it == "securityContext") => (Weight::Grave, NOT_SUPPORTED.into()),
            None => (Weight::Light, NOT_SUPPORTED.into()),
        };
        Some(Unknown { path: path.to_string(), weight, refusal: format!("{path}: {cause}") })
    })
}

/// For a field whose value could not be read.
pub fn value(path: &Path, why: Invalid) -> Option<Unknown> {
    let weight = match path.field() {
        None if path.names().next() == Some("status") => return None,
        Some(field) if HAVE_A_FALLBACK.contains(&field.as_str()) => Weight::Light,
        _ => Weight::Grave,
    };
    Some(Unknown { path: path.to_string(), weight, refusal: why.to_string() })
}

impl Path {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|it| if let Segment::Member(name) = it { Some(name.as_str()) } else { None })
    }

    /// With no indexes, and one name for all kinds of container. `None` outside the spec.
    fn field(&self) -> Option<String> {
        match &Vec::from_iter(self.names())[..] {
            ["apiVersion" | "kind" | "metadata" | "status", ..] => None,
            ["spec", "containers" | "initContainers" | "ephemeralContainers", rest @ ..] => {
                Some(format!("container.{}", rest.join(".")))
            }
            all => Some(all.join(".")),
        }
    }

    /// Whether it is an object with no other beside it that the model has.
    fn is_the_only_kind(&self, dropped: &[Self], root: &Value) -> bool {
        let Some((Segment::Member(own), above)) = self.0.split_last() else { return false };
        let parent = above.iter().fold(root, |value, segment| match segment {
            Segment::Member(name) => &value[name],
            Segment::Item(index) => &value[index],
        });
        let is_dropped = |name: &String| dropped.contains(&Self([above, &[Segment::Member(name.clone())]].concat()));
        let mut members = parent.as_object().into_iter().flatten();
        parent[own].is_object() && members.all(|(name, it)| !it.is_object() || is_dropped(name))
    }

    /// Takes away the last member on this path. Returns whether there was one.
    pub fn remove_from(&self, root: &mut Value) -> bool {
        let mut segments = self.0.iter().enumerate();
        let Some((last, Segment::Member(name))) = segments.rfind(|it| matches!(it.1, Segment::Member(_))) else {
            return false;
        };
        let parent = self.0[..last].iter().try_fold(root, |value, segment| match segment {
            Segment::Member(name) => value.get_mut(name),
            Segment::Item(index) => value.get_mut(index),
        });
        parent.and_then(Value::as_object_mut).and_then(|it| it.remove(name)).is_some()
    }
}

impl From<&serde_ignored::Path<'_>> for Path {
    fn from(path: &serde_ignored::Path<'_>) -> Self {
        use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some as Present};
        let (parent, last) = match path {
            Root => return Self::default(),
            Seq { parent, index } => (parent, Some(Segment::Item(*index))),
            Map { parent, key } => (parent, Some(Segment::Member(key.clone()))),
            Present { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => (parent, None),
        };
        let mut all = Self::from(*parent);
        all.0.extend(last);
        all
    }
}

impl From<&serde_path_to_error::Path> for Path {
    fn from(path: &serde_path_to_error::Path) -> Self {
        let segment = |it: &serde_path_to_error::Segment| match it {
            serde_path_to_error::Segment::Seq { index } => Some(Segment::Item(*index)),
            serde_path_to_error::Segment::Map { key } => Some(Segment::Member(key.clone())),
            _ => None,
        };
        Self(path.iter().map_while(segment).collect())
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, segment)| match segment {
            Segment::Member(name) => write!(f, "{}{name}", if depth == 0 { "" } else { "." }),
            Segment::Item(index) => write!(f, "[{index}]"),
        })
    }
}
