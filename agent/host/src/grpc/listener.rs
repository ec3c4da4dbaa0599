//! A listening socket for tonic's `serve_with_incoming`.

use std::io;
use std::path::Path;
use std::time::Duration;

use futures_util::{FutureExt, Stream};
use holdfast_grpc::{Connection, connections};
use holdfast_sys::file::{At, if_present, make_folder};
use tokio::net::UnixListener;

use crate::task::{Complaint, Retry};

/// Listens at `socket`, in place of whatever an earlier run left there. Clients may send any
/// `:authority`. The stream never ends, and on a full or read-only disk it begins once that is mended.
pub fn listen(socket: &Path) -> impl Stream<Item = io::Result<Connection>> + Send + use<> {
    let socket = socket.to_owned();
    let mut complaint = Complaint::default();
    let mut bind = move || {
        let bound = make_folder(socket.parent().unwrap_or(&socket), 0o750).and_then(|()| {
            if_present(std::fs::remove_file(&socket)).and_then(|_| UnixListener::bind(&socket)).at(&socket)
        });
        bound.inspect_err(|error| complaint.raise(format!("cannot listen yet: {error}"))).ok()
    };
    let mut bound = bind();
    let listener = async move {
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(30));
        loop {
            if let Some(listener) = bound.take() {
                return connections(listener);
            }
            retry.pause().await;
            bound = bind();
        }
    };
    listener.flatten_stream()
}
