//! A gRPC server that can be ended as a process is: with every connection cut.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::stream;
use tokio::net::{TcpListener, UnixListener};
use tokio::runtime::{Builder, Runtime};
use tonic::service::Routes;

use super::authority;

/// The runtime is the server's own, since nothing else ends the tasks that tonic starts for connections.
pub(super) struct Server {
    runtime: Option<Runtime>,
    socket: Option<PathBuf>,
}

impl Server {
    /// Serves on a new socket at this path, and removes it when dropped.
    pub fn unix(socket: PathBuf, routes: Routes) -> Self {
        fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&socket);
        let runtime = runtime();
        let listener = runtime.block_on(async { UnixListener::bind(&socket) }).unwrap();
        let incoming = stream::unfold(listener, async |listener| {
            Some((listener.accept().await.map(|(connection, _)| authority::tolerate(connection)), listener))
        });
        runtime.spawn(tonic::transport::Server::builder().add_routes(routes).serve_with_incoming(incoming));
        Self { runtime: Some(runtime), socket: Some(socket) }
    }

    /// Serves on a listener that is already bound.
    pub fn tcp(listener: std::net::TcpListener, routes: Routes) -> Self {
        listener.set_nonblocking(true).unwrap();
        let runtime = runtime();
        let listener = runtime.block_on(async { TcpListener::from_std(listener) }).unwrap();
        let incoming = tonic::transport::server::TcpIncoming::from(listener);
        runtime.spawn(tonic::transport::Server::builder().add_routes(routes).serve_with_incoming(incoming));
        Self { runtime: Some(runtime), socket: None }
    }
}

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).thread_name(super::THREAD).enable_all().build().unwrap()
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            let _ = fs::remove_file(socket);
        }
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_timeout(Duration::from_secs(10));
        }
    }
}
