//! What keeps a pod from going on. Its status, its events and `holdfast why` are all made from these values, and nothing
//! reads the text that they are shown as.

mod ground;
mod stage;
mod symptom;

use std::path::PathBuf;
use std::{fmt, io};

use holdfast_formats::Invalid;

pub use self::ground::{Ground, Resource, Ruling};
pub use self::stage::{HoldUp, Stage};
pub use self::symptom::Symptom;
use crate::model::Key;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Blocker {
    /// Work goes on, and nothing has failed.
    #[error("")]
    UnderWay,
    #[error(fmt = describe_object)]
    Object(Box<Key>, Flaw),
    /// The pod asks for what cannot be done, or its image does.
    #[error(transparent)]
    Spec(#[from] Invalid),
    /// The node's own decision.
    #[error("{}", .0.message)]
    Node(Ruling),
    #[error("waiting for other pods to stop: {0}")]
    OthersLeaving(String),
    #[error("waiting for the hold on running pods to end: {0}")]
    Held(String),
    #[error("{}", crate::volume::custody::RULE)]
    VolumeMayHaveMoved,
    #[error("waiting for the API server to list it in volumesInUse")]
    VolumeNotAnnounced,
    #[error("waiting for it to be unmounted, as it is mounted with a different SELinux label")]
    VolumeHasOtherLabel,
    #[error("it is ReadWriteOncePod, and another pod has it")]
    VolumeInUse,
    #[error("driver {driver} attaches at most {most} volumes to a node")]
    AttachLimit { driver: String, most: i64 },
    #[error("a node may not read its controllerPublishSecretRef, so a controller must attach it")]
    NeedsAttacher,
    #[error("driver {driver} is not registered; no socket for it in {}", folder.display())]
    DriverNotRegistered { driver: String, folder: PathBuf },
    #[error("waiting for the control plane to make resource claim {0:?}")]
    ClaimNotMade(String),
    #[error("waiting for its resource claims to be prepared")]
    ClaimsUnprepared,
    /// With the name of the resource.
    #[error(fmt = describe_device)]
    Device(String, Shortfall),
    /// A call or the disk failed. The part that met the failure has said what it looks like.
    #[error("{1}")]
    Failed(Symptom, String),
    /// With the volume, container or step that is concerned.
    #[error("{0}: {1}")]
    Within(String, Box<Blocker>),
}

/// Why an object that the pod needs cannot be used.
#[derive(Clone, Debug, PartialEq)]
pub enum Flaw {
    /// The first answer is on its way.
    Unheard,
    Unreadable(Box<Blocker>),
    Missing,
    /// The control plane makes it for the pod.
    NotMade,
    /// A volume names a key that it lacks.
    NoKeyForFile(String),
    NoKeyForVariable(String),
    /// With whoever is to attach the volume.
    NotAttached(String),
    AttachFailed(String),
    /// The node has as many volumes as it can, and its driver can tell the scheduler so.
    AttachLimit(String),
    /// With the rest of a sentence that begins with the object.
    Unfit(&'static str),
    Invalid(Invalid),
    WrongNode,
    /// The store holds another kind of object under its key.
    Damaged,
}

/// Why a pod does not get its devices of one resource.
#[derive(Clone, Debug, PartialEq)]
pub enum Shortfall {
    /// Neither a plugin nor the Node has ever told of the resource.
    Unknown,
    PluginAway,
    PluginFailed(String),
    TooFew {
        container: String,
        wanted: usize,
        free: usize,
    },
    Unhealthy {
        container: String,
        device: String,
    },
    CountChanged {
        container: String,
        held: usize,
        wanted: usize,
    },
}

impl Blocker {
    pub fn object(key: &Key, flaw: Flaw) -> Self {
        Self::Object(Box::new(key.clone()), flaw)
    }

    /// A failure that has no remedy of its own.
    pub fn failed(error: impl fmt::Display) -> Self {
        Self::Failed(Symptom::Unknown, error.to_string())
    }

    /// Puts what is concerned in front of the cause.
    pub fn within(self, thing: impl Into<String>) -> Self {
        if self == Self::UnderWay { self } else { Self::Within(thing.into(), Box::new(self)) }
    }

    /// The cause, without what is concerned.
    pub fn root(&self) -> &Self {
        if let Self::Within(_, cause) = self { cause.root() } else { self }
    }

    pub fn symptom(&self) -> Symptom {
        if let Self::Failed(symptom, _) = self.root() { *symptom } else { Symptom::Unknown }
    }

    /// Whether it is a wait that usually ends by itself within moments, and so is no cause for an event.
    pub fn is_awaited(&self) -> bool {
        matches!(
            self.root(),
            Self::UnderWay
                | Self::Object(_, Flaw::Unheard | Flaw::NotMade | Flaw::NotAttached(_))
                | Self::VolumeMayHaveMoved
                | Self::VolumeNotAnnounced
                | Self::ClaimNotMade(_)
                | Self::ClaimsUnprepared
        )
    }
}

impl From<io::Error> for Blocker {
    fn from(error: io::Error) -> Self {
        Self::Failed(Symptom::of_io(&error), error.to_string())
    }
}

/// A report carries it as its message.
impl serde::Serialize for Blocker {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Blocker {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::failed)
    }
}

/// Where the kubelet has a message for the same thing, tools may match on it, so it is kept.
fn describe_object(key: &Key, flaw: &Flaw, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match flaw {
        Flaw::Unheard => write!(f, "waiting for {key}"),
        Flaw::Unreadable(cause) => write!(f, "cannot get {key}: {cause}"),
        Flaw::Missing => write!(f, "{key} not found"),
        Flaw::NotMade => write!(f, "waiting for the control plane to make {key}"),
        Flaw::NoKeyForFile(name) => write!(f, "{key} has no key {name:?}"),
        Flaw::NoKeyForVariable(name) => write!(f, "couldn't find key {name} in {key}"),
        Flaw::NotAttached(attacher) => write!(f, "waiting for {attacher} to attach it ({key})"),
        Flaw::AttachFailed(why) | Flaw::AttachLimit(why) => write!(f, "{key} failed: {why}"),
        Flaw::Unfit(why) => write!(f, "{key} {why}"),
        Flaw::Invalid(why) => write!(f, "{key}: {why}"),
        Flaw::WrongNode => write!(f, "the nodeAffinity of {key} does not match this node"),
        Flaw::Damaged => write!(f, "the stored copy of {key} is damaged"),
    }
}

fn describe_device(resource: &str, shortfall: &Shortfall, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match shortfall {
        Shortfall::Unknown => {
            write!(f, "resource {resource}: no device plugin has registered it, and the Node does not list it")
        }
        Shortfall::PluginAway => {
            write!(f, "waiting for the device plugin of {resource} to register and list its devices")
        }
        Shortfall::PluginFailed(why) => write!(f, "waiting for the device plugin of {resource}: {why}"),
        Shortfall::TooFew { container, wanted, free } => {
            write!(f, "container {container:?} waits for {wanted} of {resource}; healthy and free: {free}")
        }
        Shortfall::Unhealthy { container, device } => {
            write!(f, "container {container:?} waits for its device {device:?} of {resource} to be healthy")
        }
        Shortfall::CountChanged { container, held, wanted } => {
            write!(f, "container {container:?} holds {held} of {resource} and cannot change to {wanted}")
        }
    }
}
