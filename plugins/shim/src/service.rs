//! containerd's task API.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use containerd_shim_protos::api::*;
use containerd_shim_protos::shim::oci::ProcessDetails;
use containerd_shim_protos::shim_async::Task;
use containerd_shim_protos::ttrpc::Result as Answer;
use containerd_shim_protos::ttrpc::asynchronous::TtrpcContext as Context;
use holdfast_sys::sync::lock;
use tokio::sync::Notify;

use crate::aside::aside;
use crate::bundle::Bundle;
use crate::container::Container;
use crate::error::{Error, Result};
use crate::events::{Events, any};
use crate::group::Group;
use crate::metrics;
use crate::reaper::Reaper;

pub struct Shim {
    pub group: Group,
    pub namespace: String,
    pub reaper: Arc<Reaper>,
    pub events: Events,
    pub ended: Notify,
    containers: Mutex<BTreeMap<String, Arc<Container>>>,
}

pub struct Service(pub Arc<Shim>);

impl Shim {
    pub fn new(group: Group, namespace: String, reaper: Arc<Reaper>, events: Events) -> Self {
        Self { group, namespace, reaper, events, ended: Notify::new(), containers: Mutex::default() }
    }
}

impl Service {
    fn begun(&self, id: &str) -> Option<Arc<Container>> {
        lock(&self.0.containers).get(id).cloned()
    }

    /// One that is still being made does not count. A containerd that has restarted would wait for it, and serve nothing.
    fn container(&self, id: &str) -> Result<Arc<Container>> {
        self.begun(id).filter(|it| it.init.pid() != 0).ok_or_else(|| Error::Unknown(format!("container {id}")))
    }
}

/// A call that runs out of time is dropped where it is, so what must not be left half done is a task of its own.
async fn whole<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(std::io::Error::other)?
}

#[async_trait]
impl Task for Service {
    async fn create(&self, _: &Context, request: CreateTaskRequest) -> Answer<CreateTaskResponse> {
        let (shim, id) = (self.0.clone(), request.id.clone());
        if self.begun(&id).is_some() {
            return Err(Error::Taken(format!("container {id}")).into());
        }
        let spec = Bundle(request.bundle.clone().into()).spec()?;
        spec.sandbox().and_then(|it| self.container(it).ok()).map_or(Ok(()), |it| it.admit(&spec))?;
        let container = Container::new(&shim, &request, &spec)?;
        lock(&shim.containers).insert(id.clone(), container.clone());
        let create = async move {
            container.create(request, spec).await.inspect_err(|_| {
                container.init.exit.send_replace(Some(crate::reaper::Exit::killed()));
                lock(&shim.containers).remove(&id);
            })?;
            Ok(container.init.pid())
        };
        Ok(CreateTaskResponse { pid: whole(create).await?, ..Default::default() })
    }

    async fn start(&self, _: &Context, request: StartRequest) -> Answer<StartResponse> {
        let container = self.container(&request.id)?;
        Ok(StartResponse {
            pid: whole(async move { container.start(&request.exec_id).await }).await?,
            ..Default::default()
        })
    }

    async fn state(&self, _: &Context, request: StateRequest) -> Answer<StateResponse> {
        let container = self.container(&request.id)?;
        let process = container.process(&request.exec_id)?;
        let (names, exit) = (process.names.clone(), process.ended());
        Ok(StateResponse {
            id: process.id.clone(),
            exec_id: request.exec_id,
            bundle: container.bundle.0.display().to_string(),
            pid: process.pid(),
            status: container.status_of(&process).into(),
            stdin: names.stdin,
            stdout: names.stdout,
            stderr: names.stderr,
            terminal: names.is_terminal,
            exit_status: exit.map_or(0, |it| it.status),
            exited_at: exit.map(|it| it.at.into()).into(),
            ..Default::default()
        })
    }

    async fn wait(&self, _: &Context, request: WaitRequest) -> Answer<WaitResponse> {
        let process = self.container(&request.id)?.process(&request.exec_id)?;
        let exit = process.wait().await;
        Ok(WaitResponse { exit_status: exit.status, exited_at: Some(exit.at.into()).into(), ..Default::default() })
    }

    async fn delete(&self, _: &Context, request: DeleteRequest) -> Answer<DeleteResponse> {
        let (shim, container) = (self.0.clone(), self.container(&request.id)?);
        let delete = async move {
            let outcome = container.delete(&request.exec_id).await?;
            request.exec_id.is_empty().then(|| lock(&shim.containers).remove(&request.id));
            Ok(outcome)
        };
        let (pid, exit) = whole(delete).await?;
        Ok(DeleteResponse {
            pid,
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        })
    }

    async fn kill(&self, _: &Context, request: KillRequest) -> Answer<Empty> {
        self.container(&request.id)?.kill(&request.exec_id, request.signal, request.all).await?;
        Ok(Empty::new())
    }

    async fn exec(&self, _: &Context, request: ExecProcessRequest) -> Answer<Empty> {
        self.container(&request.id)?.add_exec(request)?;
        Ok(Empty::new())
    }

    async fn resize_pty(&self, _: &Context, request: ResizePtyRequest) -> Answer<Empty> {
        let process = self.container(&request.id)?.process(&request.exec_id)?;
        lock(&process.streams).resize(request.width, request.height).map_err(Error::Io)?;
        Ok(Empty::new())
    }

    async fn close_io(&self, _: &Context, request: CloseIORequest) -> Answer<Empty> {
        let process = self.container(&request.id)?.process(&request.exec_id)?;
        // It may come while the process is being started.
        let _turn = process.turn.lock().await;
        request.stdin.then(|| lock(&process.streams).close_input());
        Ok(Empty::new())
    }

    async fn pause(&self, _: &Context, request: PauseRequest) -> Answer<Empty> {
        let container = self.container(&request.id)?;
        whole(async move { container.set_paused(true).await }).await?;
        Ok(Empty::new())
    }

    async fn resume(&self, _: &Context, request: ResumeRequest) -> Answer<Empty> {
        let container = self.container(&request.id)?;
        whole(async move { container.set_paused(false).await }).await?;
        Ok(Empty::new())
    }

    async fn update(&self, _: &Context, request: UpdateTaskRequest) -> Answer<Empty> {
        self.container(&request.id)?.update(&request.resources.value).await?;
        Ok(Empty::new())
    }

    async fn pids(&self, _: &Context, request: PidsRequest) -> Answer<PidsResponse> {
        let describe = |(pid, exec): (u32, Option<String>)| {
            let info = exec.map(|exec_id| any(&ProcessDetails { exec_id, ..Default::default() })).into();
            ProcessInfo { pid, info, ..Default::default() }
        };
        let processes = self.container(&request.id)?.processes().await?.into_iter().map(describe).collect();
        Ok(PidsResponse { processes, ..Default::default() })
    }

    async fn stats(&self, _: &Context, request: StatsRequest) -> Answer<StatsResponse> {
        let container = self.container(&request.id)?;
        let cgroup = container.cgroup.get().ok_or_else(|| Error::Unknown("its cgroup".into()))?;
        Ok(StatsResponse { stats: Some(metrics::of(cgroup)).into(), ..Default::default() })
    }

    async fn connect(&self, _: &Context, request: ConnectRequest) -> Answer<ConnectResponse> {
        let task_pid = self.container(&request.id).map_or(0, |it| it.init.pid());
        Ok(ConnectResponse { shim_pid: std::process::id(), task_pid, ..Default::default() })
    }

    /// containerd asks after each task that it has deleted, or has failed to make.
    async fn shutdown(&self, _: &Context, request: ShutdownRequest) -> Answer<Empty> {
        let (shim, left) = (self.0.clone(), self.begun(&request.id));
        let release = async move {
            if let Some(container) = left {
                let _ = container.abandon().await;
                lock(&shim.containers).remove(&request.id);
            }
            let is_idle = lock(&shim.containers).is_empty();
            Ok(aside(move || shim.group.release(&request.id, is_idle).map(|it| it.then(|| shim.ended.notify_one())))
                .await?)
        };
        whole(release).await?;
        Ok(Empty::new())
    }
}
