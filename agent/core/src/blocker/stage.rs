//! The step of a pod's life that is held up, which gives the reason of its event and of its containers' states.

use std::borrow::Cow;

use super::{Blocker, Ground};
use crate::model::Waiting;

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    /// The node cannot honour the spec.
    Refusal,
    Admission,
    Pause(Ground),
    Volumes,
    Claims,
    Network,
    Allocation,
    Sandbox,
    ImageName,
    ImageLookup,
    /// The image is absent, and may not be pulled.
    ImageAbsent,
    Pull,
    /// The pause after a pull of this image has failed.
    PullBackOff(String),
    Config,
    Creation,
    Start,
    Unmount,
    Unprepare,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HoldUp {
    pub stage: Stage,
    pub blocker: Blocker,
}

impl Stage {
    pub fn held_by(self, blocker: impl Into<Blocker>) -> Box<HoldUp> {
        Box::new(HoldUp { stage: self, blocker: blocker.into() })
    }

    /// The message of the pod's event. Tools match on how the kubelet begins that of a volume.
    pub fn event(&self, blocker: &Blocker) -> String {
        match (self, blocker) {
            (Self::Volumes, Blocker::Within(..)) => format!("MountVolume.SetUp failed for {blocker}"),
            _ => blocker.to_string(),
        }
    }

    /// The kubelet's word, where it has one.
    pub fn reason(&self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Refusal => "Unsupported",
            Self::Admission => "AwaitingAdmission",
            Self::Pause(ground) => return ground.reason(),
            Self::Volumes => "FailedMount",
            Self::Claims => "FailedPrepareDynamicResources",
            Self::Network => "NetworkNotReady",
            Self::Allocation => "FailedAllocation",
            Self::Sandbox => "FailedCreatePodSandBox",
            Self::ImageName => "InvalidImageName",
            Self::ImageLookup => "ImageInspectError",
            Self::ImageAbsent => "ErrImageNeverPull",
            Self::Pull => "ErrImagePull",
            Self::PullBackOff(_) => "ImagePullBackOff",
            Self::Config => "CreateContainerConfigError",
            Self::Creation => "CreateContainerError",
            Self::Start => "RunContainerError",
            Self::Unmount => "FailedUnmount",
            Self::Unprepare => "FailedUnprepareDynamicResources",
        })
    }
}

impl HoldUp {
    /// The state of a container that is held up so.
    pub fn waiting(&self) -> Waiting {
        let message = match &self.stage {
            Stage::PullBackOff(image) => format!("Back-off pulling image {image:?}: {}", self.blocker),
            _ => self.blocker.to_string(),
        };
        Waiting::new(&self.stage.reason(), message)
    }

    /// The reason of the event about that container.
    pub fn container_event(&self) -> &'static str {
        if matches!(self.stage, Stage::PullBackOff(_)) { "BackOff" } else { "Failed" }
    }
}
