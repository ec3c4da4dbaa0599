//! The shim's own life: one thread, which serves containerd until its last pod has gone.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use containerd_shim_protos::shim_async::create_task;
use containerd_shim_protos::ttrpc::asynchronous::Server;
use containerd_shim_protos::ttrpc::asynchronous::transport::Listener;
use holdfast_sys::child::OpenFiles;
use tokio::signal::unix::{SignalKind, signal};

use crate::error::Result;
use crate::events::Events;
use crate::flags::Flags;
use crate::group::Group;
use crate::reaper::Reaper;
use crate::service::{Service, Shim};

/// The messages are those of version 3. Only under this name does containerd 1 call, and does a later one clean up after
/// each container of a shim that has died.
const SERVICE: &str = "containerd.task.v2.Task";
/// For the last answers and events to be sent.
const FAREWELL: Duration = Duration::from_secs(5);

pub fn run(flags: &Flags) -> Result<()> {
    holdfast_sys::memory::use_one_heap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(flags));
    runtime.shutdown_background();
    outcome
}

async fn serve(flags: &Flags) -> Result<()> {
    // As with the stock shim, only a kill ends it before its pods.
    let _heard = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let reaper = Reaper::start(OpenFiles::raise()?)?;
    let events =
        Events::start(std::env::var("TTRPC_ADDRESS").unwrap_or(format!("{}.ttrpc", flags.address)), &flags.namespace);
    let shim = Arc::new(Shim::new(Group(std::env::current_dir()?), flags.namespace.clone(), reaper, events));
    let services = create_task(Arc::new(Service(shim.clone()))).into_values().map(|it| (SERVICE.to_owned(), it));
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut server =
        Server::new().add_listener(Listener::try_from(listener)?).register_service(HashMap::from_iter(services));
    server.start().await?;
    shim.ended.notified().await;
    let _ = tokio::time::timeout(FAREWELL, async { (shim.events.flush().await, server.shutdown().await) }).await;
    Ok(())
}
