//! One container's life, and that of its execs. Nothing here waits for another container.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use containerd_shim_protos::api::{CreateTaskRequest, ExecProcessRequest, Status};
use containerd_shim_protos::events::task as event;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::shim::oci::Options;
use containerd_shim_protos::topics;
use holdfast_sys::sync::lock;
use nix::libc::SIGKILL;
use tokio::sync::oneshot;

use crate::aside::aside;
use crate::bundle::{Bundle, Spec, read_pid};
use crate::cgroup::Cgroup;
use crate::error::{Error, Result};
use crate::holder::{Holder, Plan};
use crate::process::Process;
use crate::reaper::Exit;
use crate::runtime::{self, Call, Runtime};
use crate::service::Shim;
use crate::streams::{Names, Streams};
use crate::{oom, rootfs};

/// So that one pod cannot take all of the shim's descriptors.
const MAX_EXECS: usize = 256;

pub struct Container {
    pub bundle: Bundle,
    pub init: Arc<Process>,
    pub cgroup: OnceLock<Cgroup>,
    shim: Arc<Shim>,
    runtime: Runtime,
    execs: Mutex<BTreeMap<String, Arc<Process>>>,
    /// For a sandbox of which the runtime knows nothing.
    holder: OnceLock<Holder>,
    /// If not, the kernel does not end its other processes with the first.
    has_own_processes: bool,
    is_paused: AtomicBool,
}

impl Container {
    pub fn new(shim: &Arc<Shim>, request: &CreateTaskRequest, spec: &Spec) -> Result<Arc<Self>> {
        if !request.checkpoint.is_empty() {
            return Err(Error::Untimely("this shim restores no checkpoint"));
        }
        let bundle = Bundle(request.bundle.clone().into());
        let is_ours = request.options.type_url.ends_with("containerd.runc.v1.Options");
        let mut options = if is_ours { Options::parse_from_bytes(&request.options.value)? } else { Options::new() };
        if options.binary_name.is_empty() && !spec.has_recursive_read_only_mount() {
            options.binary_name = runtime::crun().unwrap_or_default();
        }
        let CreateTaskRequest { id, stdin, stdout, stderr, terminal, .. } = request.clone();
        Ok(Arc::new(Self {
            init: Process::new(id, Names { stdin, stdout, stderr, is_terminal: terminal }, Vec::new()).into(),
            cgroup: OnceLock::new(),
            shim: shim.clone(),
            runtime: Runtime::new(options, &bundle, &shim.namespace),
            execs: Mutex::default(),
            holder: OnceLock::new(),
            has_own_processes: spec.namespace("pid") == Some(""),
            is_paused: false.into(),
            bundle,
        }))
    }

    fn id(&self) -> &str {
        &self.init.id
    }

    /// With no id, the first.
    pub fn process(&self, exec: &str) -> Result<Arc<Process>> {
        let found = if exec.is_empty() { Some(self.init.clone()) } else { lock(&self.execs).get(exec).cloned() };
        found.ok_or_else(|| Error::Unknown(format!("process {exec}")))
    }

    pub fn status_of(&self, process: &Process) -> Status {
        Some(process.status())
            .filter(|it| *it != Status::RUNNING || !self.is_paused.load(Relaxed))
            .unwrap_or(Status::PAUSED)
    }

    async fn ask(&self, name: &'static str, arguments: &[&str]) -> Result<()> {
        match self.holder.get() {
            Some(_) => Ok(()),
            None => self.runtime.call(name).with(arguments).run(&self.shim.reaper).await,
        }
    }

    /// For a sandbox. The agent never asks for what this refuses, but under a kubelet a pod writes its own annotations.
    pub fn admit(&self, container: &Spec) -> Result<()> {
        match self.holder.get().filter(|it| self.has_own_processes && it.is_asked_for_processes(container)) {
            Some(holder) => (holder.end(SIGKILL.unsigned_abs()), Err(Error::NoProcesses)).1,
            None => Ok(()),
        }
    }

    /// Has the runtime make a process, which becomes our child. Returns what tells of its end.
    async fn launch(&self, process: &Process, mut call: Call, pid_file: &Path) -> Result<oneshot::Receiver<Exit>> {
        let mut streams = Streams::open(&process.names, &mut call.command, &self.shim.group.0).await?;
        call.command.arg("--pid-file").arg(pid_file).arg(self.id());
        let launch = self.shim.reaper.launch();
        call.run(&self.shim.reaper).await?;
        let pid = read_pid(pid_file)?;
        let ended = launch.adopt(pid);
        streams.take_terminal().inspect_err(|_| _ = self.shim.reaper.signal(pid, SIGKILL.unsigned_abs()))?;
        process.set_pid(pid);
        *lock(&process.streams) = streams;
        Ok(ended)
    }

    async fn hold(&self, plan: Plan) -> Result<oneshot::Receiver<Exit>> {
        let (holder, ended) = Holder::start(plan).await?;
        self.init.set_pid(self.holder.get_or_init(|| holder).thread);
        Ok(ended)
    }

    /// It leaves nothing behind if it fails.
    async fn make(&self, request: &CreateTaskRequest) -> Result<oneshot::Receiver<Exit>> {
        let make = async {
            let (mounts, target) = (request.rootfs.clone(), self.bundle.rootfs());
            aside(move || rootfs::mount_all(&mounts, &target)).await?;
            self.runtime.record()?;
            let Options { no_pivot_root, no_new_keyring, .. } = self.runtime.options;
            let switches = [no_pivot_root.then_some("--no-pivot"), no_new_keyring.then_some("--no-new-keyring")];
            let call =
                self.runtime.call("create").with(["--bundle", &request.bundle]).with(switches.into_iter().flatten());
            self.launch(&self.init, call, &self.bundle.pid_file()).await
        };
        match make.await {
            Err(why) => (self.remove().await, Err(why)).1,
            ended => ended,
        }
    }

    pub async fn create(self: &Arc<Self>, request: CreateTaskRequest, spec: Spec) -> Result<()> {
        let _turn = self.init.turn.lock().await;
        let may_be_held = spec.sandbox() == Some(self.id()) && self.runtime.is_plain();
        let (ended, cgroup) = match Plan::of(&spec).filter(|_| may_be_held) {
            Some(plan) => (self.hold(plan).await?, None),
            None => (self.make(&request).await?, Cgroup::of(self.init.pid()).ok()),
        };
        let memory = cgroup.as_ref().and_then(|it| oom::Watch::start(it).ok());
        cgroup.map(|it| self.cgroup.set(it));
        let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, terminal, .. } = request;
        let io = Some(event::TaskIO { stdin, stdout, stderr, terminal, ..Default::default() }).into();
        let created =
            event::TaskCreate { container_id: id, bundle, rootfs, io, pid: self.init.pid(), ..Default::default() };
        self.shim.events.publish(topics::TASK_CREATE_EVENT_TOPIC, &created);
        tokio::spawn(self.clone().attend(ended, memory));
        Ok(())
    }

    /// A kill for lack of memory is told before the exit, whose reason it becomes.
    async fn attend(self: Arc<Self>, mut ended: oneshot::Receiver<Exit>, mut memory: Option<oom::Watch>) {
        let tell = || {
            let killed = event::TaskOOM { container_id: self.id().into(), ..Default::default() };
            self.shim.events.publish(topics::TASK_OOM_EVENT_TOPIC, &killed);
        };
        let exit = loop {
            tokio::select! {
                exit = &mut ended => break exit,
                Some(()) = async { memory.as_mut()?.next_kill().await } => tell(),
            }
        };
        if memory.is_some_and(|mut it| it.has_new_kill()) {
            tell();
            self.shim.events.flush().await;
        }
        if !self.has_own_processes {
            let _ = self.ask("kill", &["--all", self.id(), "KILL"]).await;
        }
        self.conclude(&self.init, exit.ok()).await;
    }

    async fn conclude(&self, process: &Process, exit: Option<Exit>) {
        let _turn = process.turn.lock().await;
        let exit = exit.unwrap_or_else(Exit::killed);
        process.exit.send_replace(Some(exit));
        lock(&process.streams).note_exit();
        let ended = event::TaskExit {
            container_id: self.id().into(),
            id: process.id.clone(),
            pid: process.pid(),
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        };
        self.shim.events.publish(topics::TASK_EXIT_EVENT_TOPIC, &ended);
    }

    pub async fn start(self: &Arc<Self>, exec: &str) -> Result<u32> {
        let process = self.process(exec)?;
        let _turn = process.turn.lock().await;
        if process.status() != Status::CREATED {
            return Err(Error::Untimely("the process has been started already"));
        }
        let container_id = self.id().to_owned();
        if exec.is_empty() {
            self.ask("start", &[self.id()]).await?;
            let started = event::TaskStart { container_id, pid: process.pid(), ..Default::default() };
            self.shim.events.publish(topics::TASK_START_EVENT_TOPIC, &started);
        } else {
            let [spec, pid_file] = ["json", "pid"].map(|it| self.runtime.scratch(it));
            fs::write(&spec.0, std::mem::take(&mut *lock(&process.spec)))?;
            let call = self.runtime.call("exec").with(["--detach", "--process"]).with([&spec.0]);
            let ended = self.launch(&process, call, &pid_file.0).await?;
            let started =
                event::TaskExecStarted { container_id, exec_id: exec.into(), pid: process.pid(), ..Default::default() };
            self.shim.events.publish(topics::TASK_EXEC_STARTED_EVENT_TOPIC, &started);
            let (own, process) = (self.clone(), process.clone());
            tokio::spawn(async move { own.conclude(&process, ended.await.ok()).await });
        }
        process.is_started.store(true, Relaxed);
        Ok(process.pid())
    }

    pub fn add_exec(&self, request: ExecProcessRequest) -> Result<()> {
        let ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } = request;
        let mut execs = lock(&self.execs);
        match () {
            () if self.init.ended().is_some() => return Err(Error::Untimely("cannot exec in a stopped container")),
            () if exec_id.is_empty() || execs.contains_key(&exec_id) => {
                return Err(Error::Taken(format!("process {exec_id}")));
            }
            () if execs.len() >= MAX_EXECS => return Err(Error::TooManyExecs(MAX_EXECS)),
            () => {}
        }
        // The runtime goes by the spec alone.
        let mut spec: serde_json::Map<_, _> = serde_json::from_slice(&spec.value)?;
        spec.insert("terminal".into(), terminal.into());
        let names = Names { stdin, stdout, stderr, is_terminal: terminal };
        execs.insert(exec_id.clone(), Process::new(exec_id.clone(), names, serde_json::to_vec(&spec)?).into());
        let added = event::TaskExecAdded { container_id: id, exec_id, ..Default::default() };
        self.shim.events.publish(topics::TASK_EXEC_ADDED_EVENT_TOPIC, &added);
        Ok(())
    }

    pub async fn kill(&self, exec: &str, signal: u32, is_for_all: bool) -> Result<()> {
        let process = self.process(exec)?;
        match process.pid() {
            0 => Err(Error::Untimely("the process has not been made")),
            _ if process.ended().is_some() => Err(Error::Finished),
            _ if self.holder.get().is_some_and(|it| signal == 0 || it.end(signal)) => Ok(()),
            // The runtime knows its other processes, and how to reach one that is frozen. The first one's end is that of all.
            _ if exec.is_empty()
                && (self.is_paused.load(Relaxed) || (is_for_all && signal != SIGKILL.unsigned_abs())) =>
            {
                let signal = signal.to_string();
                let arguments = [&["--all"][..usize::from(is_for_all)], &[self.id(), &signal]].concat();
                self.ask("kill", &arguments)
                    .await
                    .map_err(|why| if process.ended().is_some() { Error::Finished } else { why })
            }
            pid => self.shim.reaper.signal(pid, signal)?.then_some(()).ok_or(Error::Finished),
        }
    }

    pub async fn set_paused(&self, is_paused: bool) -> Result<()> {
        self.ask(if is_paused { "pause" } else { "resume" }, &[self.id()]).await?;
        self.is_paused.store(is_paused, Relaxed);
        let (events, container_id) = (&self.shim.events, self.id().to_owned());
        match is_paused {
            true => events
                .publish(topics::TASK_PAUSED_EVENT_TOPIC, &event::TaskPaused { container_id, ..Default::default() }),
            false => events
                .publish(topics::TASK_RESUMED_EVENT_TOPIC, &event::TaskResumed { container_id, ..Default::default() }),
        }
        Ok(())
    }

    /// `resources` are JSON.
    pub async fn update(&self, resources: &[u8]) -> Result<()> {
        let file = self.runtime.scratch("json");
        fs::write(&file.0, resources)?;
        self.ask("update", &["--resources", &file.0.to_string_lossy(), self.id()]).await
    }

    /// Each of its processes, with the id of the exec that it is.
    pub async fn processes(&self) -> Result<Vec<(u32, Option<String>)>> {
        // When it starts, containerd deletes a task that lists none, and the exit's status is lost with that.
        if self.init.ended().is_some() || self.holder.get().is_some() {
            return Ok(vec![(self.init.pid(), None)]);
        }
        let list = self.runtime.scratch("json");
        let mut call = self.runtime.call("ps").with(["--format", "json", self.id()]);
        call.command.stdout(File::create(&list.0)?);
        call.run(&self.shim.reaper).await?;
        let pids: Option<Vec<u32>> = serde_json::from_slice(&fs::read(&list.0)?)?;
        let exec_of = |pid| lock(&self.execs).values().find(|it| it.pid() == pid).map(|it| it.id.clone());
        Ok(pids.into_iter().flatten().map(|pid| (pid, exec_of(pid))).collect())
    }

    async fn remove(&self) -> Result<()> {
        if self.holder.get().map(|it| it.end(SIGKILL.unsigned_abs())).is_some() {
            return Ok(());
        }
        let removed = self.runtime.remove(&self.shim.reaper, self.id()).await;
        let target = self.bundle.rootfs();
        removed.and(aside(move || rootfs::unmount(&target)).await.map_err(Error::Io))
    }

    /// For one that containerd has given up while it was being made. Its bundle may have gone.
    pub async fn abandon(&self) -> Result<()> {
        let _turn = self.init.turn.lock().await;
        self.holder.get().map(|it| it.end(SIGKILL.unsigned_abs()));
        let _ = self.shim.reaper.spawn(self.runtime.forced_removal(self.id()))?.await;
        let target = self.bundle.rootfs();
        Ok(aside(move || rootfs::unmount(&target)).await?)
    }

    /// Returns the process's id and its end.
    pub async fn delete(&self, exec: &str) -> Result<(u32, Exit)> {
        let process = self.process(exec)?;
        let turn = process.turn.lock().await;
        if process.status() == Status::RUNNING {
            return Err(Error::Untimely("cannot delete a running process"));
        }
        if !exec.is_empty() {
            // Whoever waits for one that was never started must be let go.
            process.exit.send_modify(|it| _ = it.get_or_insert(Exit { status: 0, at: SystemTime::now() }));
            lock(&self.execs).remove(exec);
        }
        drop(turn);
        if exec.is_empty() {
            self.remove().await?;
        }
        let exit = process.wait().await;
        let streams = std::mem::take(&mut *lock(&process.streams));
        streams.finish().await;
        if exec.is_empty() {
            let deleted = event::TaskDelete {
                container_id: self.id().into(),
                pid: process.pid(),
                exit_status: exit.status,
                exited_at: Some(exit.at.into()).into(),
                ..Default::default()
            };
            self.shim.events.publish(topics::TASK_DELETE_EVENT_TOPIC, &deleted);
        }
        Ok((process.pid(), exit))
    }
}
