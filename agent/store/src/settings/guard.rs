//! Judges the settings files at each change, as a fault would else be found only by the next start.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_host::folder_watch::FolderWatch;
use holdfast_host::task::blocking;

use super::{Error, Files, Named};

/// An editor saves in several moves, and between two of them the file may be missing or empty.
const SETTLE: Duration = Duration::from_millis(200);

/// The files that this start found and could not use, with the cause.
#[derive(Clone)]
pub struct Rejected {
    pub files: Result<Files, Error>,
    pub cause: String,
}

/// `report` gets what is wrong with the files.
pub async fn run(named: Arc<Named>, rejected: Option<Rejected>, report: impl Fn(Option<String>)) -> Infallible {
    let mut watch = FolderWatch::new(&named.paths(), true);
    loop {
        let named = named.clone();
        let judge = move || {
            let files = named.read();
            let fault = files.clone().and_then(|it| named.resolve(it)).err();
            (files, fault)
        };
        let (files, fault) = blocking(judge).await;
        report(match (rejected.as_ref().filter(|it| it.files == files), fault) {
            (Some(Rejected { cause, .. }), _) => Some(format!("{cause}; the agent runs on its last good settings")),
            (None, fault) => fault.map(|cause| format!("{cause}; a start would use the last good settings")),
        });
        watch.changed().await;
        tokio::time::sleep(SETTLE).await;
    }
}
