//! One pod's images. Pulls run beside the worker, so a slow one holds up neither status nor deletion.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Subject;
use holdfast_core::blocker::{Blocker, HoldUp, Stage, Symptom};
use holdfast_core::model::{Container, Key, Name, Pod, PullPolicy, Volume};
use holdfast_core::pod::image::{self, Login};
use holdfast_core::pod::needs;
use holdfast_core::pod::observed::Run;
use holdfast_formats::invalid;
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
    Failed(Box<HoldUp>, Instant),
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
    phase: Phase,
    retry: Retry,
}

enum Phase {
    Idle,
    UnderWay(oneshot::Receiver<Result<(), Blocker>>, #[expect(dead_code, reason = "dropping it ends the pull")] Task),
    Done,
    Failed { why: Blocker, at: Instant, again: Instant },
}

impl Pulls {
    /// Gives up the pulls of containers that are not about to start.
    pub fn retain(&mut self, containers: &[&str]) {
        self.0.retain(|(name, _), _| containers.contains(&name.as_str()));
    }

    /// The container and the image of each pull that has begun and has not been seen to end.
    pub fn under_way(&self) -> impl Iterator<Item = (&str, &str)> {
        let begun = self.0.iter().filter(|(_, it)| matches!(it.phase, Phase::UnderWay(..)));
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
        let failed = |hold_up, seconds| Progress::Failed(hold_up, Instant::now() + Duration::from_secs(seconds));
        let name = match image::with_default_tag(need.image) {
            Ok(name) => name,
            Err(why) => return failed(Stage::ImageName.held_by(why), 3600),
        };
        let spec = cri::ImageSpec {
            image: name.clone(),
            user_specified_image: need.image.into(),
            runtime_handler: context.handler.into(),
            annotations: pod.metadata.annotations.clone(),
        };
        let fresh = || Pull {
            image: name.clone(),
            phase: Phase::Idle,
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
        if let Phase::UnderWay(outcome, _) = &mut pull.phase {
            pull.phase = match outcome.try_recv() {
                Err(_) => return Progress::UnderWay,
                Ok(Ok(())) => Phase::Done,
                Ok(Err(why)) => {
                    Phase::Failed { why, at: Instant::now(), again: Instant::now() + pull.retry.next_pause() }
                }
            };
        }
        let policy = image::pull_policy(need.image, need.policy);
        let about = Subject::container(pod, &need.container.name);
        let secrets = pod.spec.image_pull_secrets.iter().filter(|it| !it.name.is_empty());
        let mut secrets = secrets.map(|it| Key::Secret(Name::new(&pod.metadata.namespace, &it.name)));
        let logins = handles.store.read(|objects| {
            let awaited = secrets.any(|key| objects.optional(&key).is_err_and(|it| it.is_awaited()));
            (!awaited).then(|| image::logins(pod, &name, objects))
        });
        let is_done = matches!(pull.phase, Phase::Done);
        if policy != PullPolicy::Always || is_done {
            let found = match is_done || pod.is_static() {
                true => handles.images.find(&spec).await,
                false => find_allowed(handles, need, &spec, logins.as_deref().unwrap_or_default()).await,
            };
            match found {
                Err(why) => return failed(Stage::ImageLookup.held_by(why), 2),
                Ok(Some(found)) => {
                    if !matches!(std::mem::replace(&mut pull.phase, Phase::Done), Phase::Done) {
                        handles.events.normal(
                            about,
                            "Pulled",
                            format!("Container image {:?} already present on machine", need.image),
                        );
                    }
                    return Progress::Present(spec, Box::new(found));
                }
                Ok(None) if policy == PullPolicy::Never && logins.is_some() => {
                    return failed(
                        Stage::ImageAbsent.held_by(invalid!(
                            "Container image {:?} is not present with pull policy of Never",
                            need.image
                        )),
                        10,
                    );
                }
                Ok(None) => {}
            }
        }
        let spare = if policy == PullPolicy::Always { last_used(handles, need, &spec).await } else { None };
        if let (Phase::Failed { why, .. }, Some(image)) = (&pull.phase, &spare)
            && why.symptom() != Symptom::RegistryRefusal
        {
            handles.events.warning(
                about,
                "PulledBefore",
                format!("Starting with the image that the pod last ran: {why}"),
            );
            return Progress::Present(spec, Box::new(image.clone()));
        }
        match &pull.phase {
            Phase::Failed { why, at, .. } if at.elapsed() < ERROR_SHOWN => {
                return Progress::Failed(Stage::Pull.held_by(why.clone()), *at + ERROR_SHOWN);
            }
            // An image that is loaded by hand meanwhile is found without waiting the back-off out.
            Phase::Failed { why, again, .. } if *again > Instant::now() => {
                let wait = Stage::PullBackOff(need.image.into()).held_by(why.clone());
                return Progress::Failed(wait, (*again).min(Instant::now() + Duration::from_secs(10)));
            }
            _ => {}
        }
        let Some(logins) = logins else { return Progress::UnderWay };
        let (sender, outcome) = oneshot::channel();
        let wake = wake.clone();
        let always = policy == PullPolicy::Always;
        let pod = (!pod.is_static()).then(|| needs::token_of(pod, "", None));
        let work =
            Fetch { images: handles.images.clone(), about, spec, sandbox: sandbox.clone(), logins, always, pod }.run();
        let uplink = handles.api.as_ref().map(Api::state).filter(|_| spare.is_some());
        let task = Task::spawn(async move {
            let outcome = tokio::select! {
                outcome = work => outcome.map_err(Blocker::from),
                Some(()) = long_offline(uplink) => {
                    Err(Blocker::failed(format!("the uplink is down, and the pull took over {OFFLINE_PULL:?}")))
                }
            };
            let _ = sender.send(outcome);
            wake.notify_one();
        });
        pull.phase = Phase::UnderWay(outcome, task);
        Progress::UnderWay
    }
}

/// The image on the node, if the pod has a right to it. One that has run it keeps that right, whatever becomes of its Secrets,
/// since with no uplink it could not prove it again.
async fn find_allowed(
    handles: &Handles,
    need: Need<'_>,
    spec: &cri::ImageSpec,
    logins: &[Login],
) -> Result<Option<cri::Image>, holdfast_image::Error> {
    let Some(found) = handles.images.find(spec).await? else { return Ok(None) };
    let ran_it =
        |run: &Run| need.volume.is_some() || run.image_ref == found.id || found.repo_digests.contains(&run.image_ref);
    let sources = Vec::from_iter(logins.iter().map(|it| &it.source));
    let is_allowed = need.earlier.is_some_and(ran_it)
        || handles.images.records.allow(&handles.runtime, &spec.image, &found.id, &sources).await?;
    Ok(is_allowed.then_some(found))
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
