//! Starting a sandbox and containers.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use holdfast_apiserver::events::Subject;
use holdfast_core::blocker::{Blocker, HoldUp, Stage};
use holdfast_core::model::{Container, Pod};
use holdfast_core::pod::dns::Resolver;
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::{Observed, Run};
use holdfast_core::pod::plan::{Plan, Step};
use holdfast_core::pod::roster::Order;
use holdfast_core::pod::{env, needs};
use holdfast_host::layout::{CONTAINER_LOGS, Layout};
use holdfast_host::task::blocking;
use holdfast_proto::cri;
use holdfast_sys::file::{At, make_folder, read_bounded};
use tokio::sync::watch;
use tokio::time::Instant;

use super::config::{self, Attempt, Context};
use super::prerequisites::Prerequisites;
use super::pulls::{Need, Progress};
use super::retries::Job;
use super::worker::Worker;
use super::{env_files, mounts};

/// A sandbox that dies at once, as from an image for another processor, is made again no sooner than this.
const LEAST_SANDBOX_LIFE: Duration = Duration::from_secs(5);

type Found = (cri::ImageSpec, Box<cri::Image>);

/// Why a container did not start in this pass.
enum Halt {
    /// It will soon, so the containers after it keep their turn.
    Soon,
    Waits(Box<HoldUp>),
}

/// Where one start stands among the pod's others.
struct Turn<'a> {
    /// A container before it has yet to start.
    queued: bool,
    /// No container of the pod has run.
    is_first: bool,
    /// This container's last run.
    earlier: Option<&'a Run>,
}

/// Ends when the pod is deleted.
pub(super) async fn ending(mut orders: watch::Receiver<Order>) {
    let _ =
        orders.wait_for(|it| !matches!(it, Order::Run { pod, .. } if pod.metadata.deletion_timestamp.is_none())).await;
}

impl Worker {
    /// Carries out the plan's starts, in order. Returns whether the next pass has something new to see.
    pub(super) async fn start_all(
        &mut self,
        pod: &Arc<Pod>,
        plan: &Plan,
        observed: &Observed,
        place: &Place,
        prerequisites: &Prerequisites,
    ) -> bool {
        let handles = self.handles.clone();
        let mut moved = false;
        let mut queued = false;
        for step in &plan.steps {
            if !matches!(step, Step::RunSandbox { .. } | Step::Start { .. }) {
                continue;
            }
            let state = handles.runtime.state.borrow().clone();
            let context = Context {
                handles: &handles,
                runtime: &state,
                pod,
                place,
                handler: &prerequisites.handler,
                users: prerequisites.users,
                spots: &prerequisites.spots,
            };
            match step {
                Step::RunSandbox { attempt } => {
                    if let Some(moment) = self.sandbox.not_before.filter(|it| *it > Instant::now()) {
                        self.retries.ring_at(moment);
                        continue;
                    }
                    let ending = ending(self.orders.clone());
                    let run = Box::pin(self.run_sandbox(&context, *attempt));
                    let outcome = if pod.is_critical() {
                        Some(run.await)
                    } else {
                        handles.start_limiter.in_turn(ending, run).await
                    };
                    let Some(outcome) = outcome else { return true };
                    let outcome = outcome.map_err(|why| why.within("Failed to create pod sandbox"));
                    match self.settle(Job::Sandbox, outcome) {
                        Ok(()) => {
                            self.sandbox.not_before = Some(Instant::now() + LEAST_SANDBOX_LIFE);
                            self.told = None;
                        }
                        Err(why) => drop(self.tell(pod, Stage::Sandbox, why)),
                    }
                    moved = true;
                }
                Step::Start { name, attempt, streak, sandbox } => {
                    let (Some(container), Some(current)) = (pod.container(name), observed.current()) else { continue };
                    let target = observed
                        .latest(&container.target_container_name)
                        .filter(|run| run.is_live())
                        .map(|run| &run.id);
                    let earlier = observed.latest(name);
                    let is_first = observed.runs.is_empty();
                    let attempt = Attempt {
                        number: *attempt,
                        streak: *streak,
                        round: plan.round.number,
                        sandbox,
                        sandbox_attempt: current.attempt,
                        target,
                    };
                    match Box::pin(self.start(&context, container, &attempt, Turn { queued, is_first, earlier })).await
                    {
                        Ok(()) => {
                            self.waits.remove(name);
                            moved = true;
                        }
                        Err(Halt::Soon) => queued = true,
                        Err(Halt::Waits(wait)) if self.waits.get(name) == Some(&wait) => {}
                        Err(Halt::Waits(wait)) => {
                            handles.events.warning(
                                Subject::container(pod, name),
                                wait.container_event(),
                                wait.waiting().message,
                            );
                            self.waits.insert(name.clone(), wait);
                            moved = true;
                        }
                    }
                }
                _ => {}
            }
        }
        moved
    }

    async fn sandbox_config(&self, context: &Context<'_>, attempt: u32) -> Result<cri::PodSandboxConfig, Blocker> {
        let file = self.handles.settings.resolv_conf.clone();
        let read = move || file.map(|path| read_bounded(&path, 1 << 20)).transpose();
        let host = blocking(read).await?.map(|bytes| Resolver::parse(&String::from_utf8_lossy(&bytes)));
        Ok(config::sandbox(context, attempt, host)?)
    }

    async fn run_sandbox(&mut self, context: &Context<'_>, attempt: u32) -> Result<(), Blocker> {
        let mut config = self.sandbox_config(context, attempt).await?;
        // The pod's folder comes first: it is how a pod is found again after a crash, even with no sandbox.
        let own = self.handles.layout.pod(&self.uid);
        let logs = self.handles.layout.pod_logs(&context.pod.metadata);
        blocking(move || make_folder(&own, 0o750).and_then(|()| make_folder(&logs, 0o755))).await?;
        self.resizing.cgroup.make(&self.handles.cgroups, context.pod).await?;
        if let Some(security) = config.linux.as_mut().and_then(|it| it.security_context.as_mut()) {
            security.seccomp = self.sandbox.seccomp.begin(context).await.or(security.seccomp.take());
        }
        self.observer.expect_sandbox();
        // The first container waits for the pod's records, and most can be written meanwhile.
        let flush = self.handles.store.flush_pod(context.pod).then(|_| pending());
        let outcome = tokio::select! {
            biased;
            outcome = self.handles.runtime.run_sandbox(config, context.handler.into()) => outcome.map_err(Blocker::from),
            never = flush => never,
        };
        self.sandbox.seccomp.note(context, &outcome);
        outcome
    }

    async fn image(
        &mut self,
        context: &Context<'_>,
        need: Need<'_>,
        sandbox: &cri::PodSandboxConfig,
    ) -> Result<Found, Halt> {
        match self.pulls.ensure(context, need, sandbox, &self.wake).await {
            Progress::Present(spec, image) => Ok((spec, image)),
            Progress::UnderWay => Err(Halt::Soon),
            Progress::Failed(wait, again) => {
                self.retries.ring_at(again);
                Err(Halt::Waits(wait))
            }
        }
    }

    async fn start(
        &mut self,
        context: &Context<'_>,
        container: &Container,
        attempt: &Attempt<'_>,
        Turn { queued, is_first, earlier }: Turn<'_>,
    ) -> Result<(), Halt> {
        let Context { handles, pod, place, .. } = *context;
        let waits = |stage: Stage| move |why: Blocker| Halt::Waits(stage.held_by(why));
        if let Some(why) = container.refusal.clone() {
            return Err(waits(Stage::Refusal)(Blocker::Spec(why.into())));
        }
        let job = Job::Container(container.name.clone());
        if !self.retries.is_due(&job) {
            return Err(self.waits.get(&container.name).cloned().map_or(Halt::Soon, Halt::Waits));
        }
        let sandbox = self.sandbox_config(context, attempt.sandbox_attempt).await;
        let sandbox = sandbox.or_else(|why| self.settle(job.clone(), Err(why))).map_err(waits(Stage::Config))?;
        let own = self.image(context, Need::of(container, earlier), &sandbox).await;
        let mut of_volumes = Vec::new();
        for need in Need::of_volumes(pod, container, earlier) {
            of_volumes.push((need.volume.unwrap_or_default(), self.image(context, need, &sandbox).await));
        }
        let (spec, image) = own?;
        let of_volumes = of_volumes.into_iter().map(|(name, it)| Ok((name, it?))).collect::<Result<Vec<_>, _>>()?;
        if queued {
            return Err(Halt::Soon);
        }
        let files = env_files::read(context, container).await;
        let files = files.or_else(|why| self.settle(job.clone(), Err(why))).map_err(waits(Stage::Config))?;
        let variables = handles
            .store
            .read(|objects| env::environment(pod, container, place, objects, &files))
            .map_err(|why| if why.is_awaited() { Halt::Soon } else { waits(Stage::Config)(why) })?;
        if is_first
            && !handles.store.read(|objects| needs::keys(pod, objects).iter().all(|key| objects.0.contains_key(key)))
        {
            return Err(Halt::Soon);
        }
        // A pod that starts must be able to come back from a power cut. One that has run is not held up by a full disk.
        let mut synced = handles.images.sync(&spec.image, &image.id).await;
        for (_, (spec, image)) in &of_volumes {
            synced = synced.and(handles.images.sync(&spec.image, &image.id).await);
        }
        let by_id = |(name, (spec, it)): (_, Found)| (name, cri::ImageSpec { image: it.id, ..spec });
        let images = of_volumes.into_iter().map(by_id).collect();
        if let Some(why) = synced
            .map_err(Blocker::from)
            .and(handles.store.flush_pod(pod).await.map_err(Blocker::from))
            .err()
            .filter(|_| is_first)
        {
            return self.settle(job, Err(why)).map_err(waits(Stage::Creation));
        }
        if let Some(enforcer) = &handles.enforcer {
            let admitted = Box::pin(enforcer.admit(pod.uid(), is_first)).await;
            admitted.or_else(|why| self.settle(job.clone(), Err(why))).map_err(waits(Stage::Creation))?;
        }
        let mut stage = Stage::Config;
        let created = async {
            let mut config = config::container(context, container, attempt, (spec, &image), &variables)?;
            config.mounts = mounts::prepare(context, container, attempt.number, &images, &variables).await?;
            (config.devices, config.cdi_devices) =
                (mounts::devices(context, container)?, config::claimed(context, container));
            config::add_devices(&mut config, handles.devices.grant(pod.uid().as_str(), &container.name).await?);
            stage = Stage::Creation;
            let request = cri::CreateContainerRequest {
                pod_sandbox_id: attempt.sandbox.to_string(),
                config: Some(config),
                sandbox_config: Some(sandbox),
            };
            let id = handles.runtime.create_container(request).await?;
            if container.post_start().is_some() {
                self.record_hook(&id, true).await;
            }
            let about = || Subject::container(pod, &container.name);
            handles.events.normal(about(), "Created", format!("Created container: {}", container.name));
            let log = handles.layout.pod_logs(&pod.metadata).join(config::log_path(&container.name, attempt.number));
            let link = Layout::log_link(&pod.metadata, &container.name, &id);
            stage = Stage::Start;
            let linked = blocking(move || {
                make_folder(CONTAINER_LOGS.as_ref(), 0o755)
                    .and_then(|()| std::os::unix::fs::symlink(log, &link).at(&link))
            });
            let (started, linked) = tokio::join!(handles.runtime.start_container(&id), linked);
            linked.unwrap_or_else(|why| tracing::warn!("cannot link a container's log: {why}"));
            started?;
            handles.events.normal(about(), "Started", format!("Started container {}", container.name));
            Ok::<_, Blocker>(id)
        }
        .await;
        self.pulls.used(&container.name);
        handles.policies.recheck();
        let id = self.settle(job, created).map_err(waits(stage))?;
        self.resizing.note_applied(&id, pod, container);
        if Box::pin(self.post_start(pod, container, &id, place)).await { Ok(()) } else { Err(Halt::Soon) }
    }
}
