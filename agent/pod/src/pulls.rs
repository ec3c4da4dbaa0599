//! One pod's images. Pulls run beside the worker, so a slow one holds up neither status nor deletion.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Subject;
use holdfast_core::model::{Container, Key, Lack, Name, Pod, PullPolicy, Volume, Waiting};
use holdfast_core::pod::image;
use holdfast_core::pod::observed::Run;
use holdfast_host::task::{Retry, Task};
use holdfast_image::Fetch;
use holdfast_proto::cri;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use super::Handles;
use super::config::Context;

/// How long a failure shows as itself before it shows as a back-off.
const ERROR_SHOWN: Duration = Duration::from_secs(3);
/// How long a restart waits for its registry while the API server cannot be reached either.
const OFFLINE_PULL: Duration = Duration::from_secs(5);

pub enum Progress {
    Present(cri::ImageSpec, Box<cri::Image>),
    UnderWay,
    /// With the moment to look again.
    Failed(Waiting, Instant),
}

/// An image that one start of a container needs.
#[derive(Clone, Copy)]
pub struct Need<'a> {
    container: &'a Container,
    /// The volume that it is for, where it is not the container's own.
    pub volume: Option<&'a str>,
    image: &'a str,
    policy: Option<PullPolicy>,
    /// The container's last run.
    earlier: Option<&'a Run>,
}

impl<'a> Need<'a> {
    pub fn of(container: &'a Container, earlier: Option<&'a Run>) -> Self {
        Self { container, volume: None, image: &container.image, policy: container.image_pull_policy, earlier }
    }

    pub fn of_volumes(pod: &'a Pod, container: &'a Container, earlier: Option<&'a Run>) -> Vec<Self> {
        let mounted =
            pod.spec.volumes.iter().filter(|volume| container.volume_mounts.iter().any(|it| it.name == volume.name));
        let need = |volume: &'a Volume| {
            let source = volume.image.as_ref()?;
            Some(Self {
                container,
                volume: Some(&volume.name),
                image: &source.reference,
                policy: source.pull_policy,
                earlier,
            })
        };
        mounted.filter_map(need).collect()
    }
}

/// By container and volume.
#[derive(Default)]
pub struct Pulls(BTreeMap<(String, Option<String>), Pull>);

struct Pull {
    image: String,
    stage: Stage,
    retry: Retry,
}

enum Stage {
    Idle,
    UnderWay(oneshot::Receiver<Result<(), String>>, #[expect(dead_code, reason = "dropping it ends the pull")] Task),
    Done,
    Failed { why: String, at: Instant, again: Instant },
}

impl Pulls {
    /// Gives up the pulls of containers that are not about to start.
    pub fn keep_only(&mut self, containers: &[&str]) {
        self.0.retain(|(name, _), _| containers.contains(&name.as_str()));
    }

    /// The container and the image of each pull that has begun and has not been seen to end.
    pub fn under_way(&self) -> impl Iterator<Item = (&str, &str)> {
        let begun = self.0.iter().filter(|(_, it)| matches!(it.stage, Stage::UnderWay(..)));
        begun.map(|((name, _), it)| (name.as_str(), it.image.as_str()))
    }

    /// A pull serves one start.
    pub fn used(&mut self, container: &str) {
        self.0.retain(|(name, _), _| name != container);
    }

    pub async fn ensure(
        &mut self,
        context: &Context<'_>,
        need: Need<'_>,
        sandbox: &cri::PodSandboxConfig,
        wake: &Arc<Notify>,
    ) -> Progress {
        let Context { handles, pod, .. } = *context;
        let failed = |reason, why: String, seconds| {
            Progress::Failed(Waiting::new(reason, why), Instant::now() + Duration::from_secs(seconds))
        };
        let name = match image::with_default_tag(need.image) {
            Ok(name) => name,
            Err(why) => return failed("InvalidImageName", why, 3600),
        };
        let spec = cri::ImageSpec {
            image: name.clone(),
            user_specified_image: need.image.into(),
            runtime_handler: context.handler.into(),
            annotations: pod.metadata.annotations.clone(),
        };
        let fresh = || Pull {
            image: name.clone(),
            stage: Stage::Idle,
            retry: Retry::new(Duration::from_secs(10), Duration::from_secs(300)),
        };
        let pull = self
            .0
            .entry((need.container.name.clone(), need.volume.map(String::from)))
            .and_modify(|it| {
                if it.image != name {
                    *it = fresh()
                }
            })
            .or_insert_with(fresh);
        if let Stage::UnderWay(outcome, _) = &mut pull.stage {
            pull.stage = match outcome.try_recv() {
                Err(_) => return Progress::UnderWay,
                Ok(Ok(())) => Stage::Done,
                Ok(Err(why)) => {
                    Stage::Failed { why, at: Instant::now(), again: Instant::now() + pull.retry.next_pause() }
                }
            };
        }
        let (policy, about) =
            (image::pull_policy(need.image, need.policy), Subject::container(pod, &need.container.name));
        if policy != PullPolicy::Always || matches!(pull.stage, Stage::Done) {
            match handles.images.find(&spec).await {
                Err(why) => return failed("ImageInspectError", why, 2),
                Ok(Some(found)) => {
                    if !matches!(std::mem::replace(&mut pull.stage, Stage::Done), Stage::Done) {
                        handles.events.normal(
                            about,
                            "Pulled",
                            format!("Container image {:?} already present on machine", need.image),
                        );
                    }
                    return Progress::Present(spec, Box::new(found));
                }
                Ok(None) if policy == PullPolicy::Never => {
                    return failed(
                        "ErrImageNeverPull",
                        format!("Container image {:?} is not present with pull policy of Never", need.image),
                        10,
                    );
                }
                Ok(None) => {}
            }
        }
        let spare = if policy == PullPolicy::Always { last_used(handles, need, &spec).await } else { None };
        if let (Stage::Failed { why, .. }, Some(image)) = (&pull.stage, &spare)
            && !image::is_refusal(why)
        {
            handles.events.warning(
                about,
                "PulledBefore",
                format!("Starting with the image that the pod last ran: {why}"),
            );
            return Progress::Present(spec, Box::new(image.clone()));
        }
        match &pull.stage {
            Stage::Failed { why, at, .. } if at.elapsed() < ERROR_SHOWN => {
                return Progress::Failed(Waiting::new("ErrImagePull", why), *at + ERROR_SHOWN);
            }
            // An image that is loaded by hand meanwhile is found without waiting the back-off out.
            Stage::Failed { why, again, .. } if *again > Instant::now() => {
                let wait = Waiting::new("ImagePullBackOff", format!("Back-off pulling image {:?}: {why}", need.image));
                return Progress::Failed(wait, (*again).min(Instant::now() + Duration::from_secs(10)));
            }
            _ => {}
        }
        let secrets = pod.spec.image_pull_secrets.iter().filter(|it| !it.name.is_empty());
        let mut secrets = secrets.map(|it| Key::Secret(Name::new(&pod.metadata.namespace, &it.name)));
        let logins = handles.store.read(|objects| {
            let awaited = secrets.any(|key| matches!(objects.optional(&key), Err(Lack::Awaited(_))));
            (!awaited).then(|| image::logins(pod, &name, objects))
        });
        let Some(logins) = logins else { return Progress::UnderWay };
        let ((sender, outcome), wake) = (oneshot::channel(), wake.clone());
        let always = policy == PullPolicy::Always;
        let work =
            Fetch { images: handles.images.clone(), about, spec, sandbox: sandbox.clone(), logins, always }.run();
        let uplink = handles.api.as_ref().map(Api::state).filter(|_| spare.is_some());
        let task = Task::spawn(async move {
            let outcome = tokio::select! {
                outcome = work => outcome,
                Some(()) = long_offline(uplink) => Err(format!("the uplink is down, and the pull took over {OFFLINE_PULL:?}")),
            };
            let _ = sender.send(outcome);
            wake.notify_one();
        });
        pull.stage = Stage::UnderWay(outcome, task);
        Progress::UnderWay
    }
}

/// On a link that drops in silence, each pull in the queue would wait half a minute for its connection.
async fn long_offline(uplink: Option<watch::Receiver<holdfast_apiserver::State>>) -> Option<()> {
    let mut uplink = uplink?;
    tokio::time::sleep(OFFLINE_PULL).await;
    uplink.wait_for(|it| *it != holdfast_apiserver::State::Up).await.ok().map(drop)
}

/// What this pod's container last ran, for when the registry cannot say what is newest. The pod has shown its right to
/// that image, which another pod's copy would not prove.
async fn last_used(handles: &Handles, need: Need<'_>, spec: &cri::ImageSpec) -> Option<cri::Image> {
    // A volume's reference cannot be edited, so any run has had it.
    if need.volume.is_some() {
        need.earlier?;
        return handles.images.find(spec).await.ok()?;
    }
    let run = need.earlier.filter(|run| !run.is_outdated(need.container) && !run.image_ref.is_empty())?;
    let by_reference = cri::ImageSpec { image: run.image_ref.clone(), ..spec.clone() };
    let used = handles.runtime.image(&by_reference).await.ok()??;
    // A run that only the status remembers may be of an image that the pod has since been edited away from.
    (run.hash.is_some() || handles.runtime.image(spec).await.ok()??.id == used.id).then_some(used)
}
