//! Work that may block for as long as a pod likes. Each piece has a thread of its own, so that none waits for another.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::oneshot;

/// For a node that is out of process ids. tokio's own pool would end the shim then.
const PAUSE: Duration = Duration::from_millis(100);

pub async fn aside<T, F>(work: F) -> io::Result<T>
where
    T: Send + 'static,
    F: FnOnce() -> io::Result<T> + Send + 'static,
{
    loop {
        let (give, given) = mpsc::channel::<F>();
        let (tell, outcome) = oneshot::channel();
        if std::thread::Builder::new().spawn(move || _ = given.recv().map(|work| tell.send(work()))).is_ok() {
            let _ = give.send(work);
            return outcome.await.map_err(io::Error::other)?;
        }
        tokio::time::sleep(PAUSE).await;
    }
}
