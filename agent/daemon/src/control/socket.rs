//! Where the control socket is, and who may use it.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_host::task::{Complaint, Retry};
use holdfast_server::reply::Refusal;
use holdfast_sys::file::{At, if_present, make_folder};
use http::StatusCode;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};

use super::Handles;

/// Its name in the agent's own folder.
pub const NAME: &str = "control.sock";

/// A socket's address holds 107 bytes, which a deep root folder would exceed. This one is valid while the file is held.
fn address(folder: &Path) -> io::Result<(File, PathBuf)> {
    let held = File::open(folder)?;
    let path = format!("/proc/self/fd/{}/{NAME}", held.as_raw_fd());
    Ok((held, path.into()))
}

pub async fn connect(folder: &Path) -> io::Result<UnixStream> {
    let (_held, address) = address(folder)?;
    UnixStream::connect(address).await
}

fn bind(folder: &Path) -> io::Result<UnixListener> {
    make_folder(folder, 0o700)?;
    let (_held, address) = address(folder)?;
    if_present(fs::remove_file(&address))?;
    let listener = UnixListener::bind(&address)?;
    fs::set_permissions(&address, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Serves for ever. On a full or read-only disk it begins once that is mended.
pub(super) async fn serve(handles: Arc<Handles>) {
    let folder = handles.layout.own();
    let mut complaint = Complaint::default();
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(30));
    let listener = loop {
        match bind(&folder).at(&folder.join(NAME)) {
            Ok(listener) => break listener,
            Err(error) => complaint.raise(format!("the holdfast command cannot reach the agent yet: {error}")),
        }
        retry.pause().await;
    };
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(talk(handles.clone(), stream))),
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn talk(handles: Arc<Handles>, stream: UnixStream) {
    // The file's mode can be changed, and was wider for a moment.
    let is_root = stream.peer_cred().is_ok_and(|it| it.uid() == 0);
    let service = hyper::service::service_fn(move |request| {
        let handles = handles.clone();
        async move {
            let outcome = match is_root {
                true => Box::pin(super::answer(handles, request)).await,
                false => Err(Refusal(StatusCode::FORBIDDEN, "only root may talk to the agent; use sudo".into())),
            };
            Ok::<_, Infallible>(outcome.unwrap_or_else(Refusal::into_reply))
        }
    });
    // Boxed as the other servers' connections are, so that they share their code.
    let io: holdfast_host::http_client::dial::Io = Box::new(stream);
    let mut http = hyper::server::conn::http1::Builder::new();
    let _ = http.keep_alive(is_root).serve_connection(TokioIo::new(io), service).with_upgrades().await;
}
