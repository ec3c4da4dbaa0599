//! Follows what the node's agent says of endpoints while the uplink is down.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use holdfast_formats::readiness::{FILE, LIFE, Verdicts};
use holdfast_sys::file::read_bounded;

use crate::serve::Proxy;

const PERIOD: Duration = Duration::from_secs(1);
const MAX_BYTES: usize = 16 << 20;

/// The folder is in memory, so this does not block.
fn read(file: &Path) -> Option<Verdicts> {
    let written = file.metadata().ok()?.modified().ok()?;
    // The clock may have been set back.
    (written.elapsed().unwrap_or_else(|ahead| ahead.duration()) < LIFE).then_some(())?;
    serde_json::from_slice(&read_bounded(file, MAX_BYTES).ok()?).ok()
}

pub async fn follow(folder: &Path, proxy: &Proxy) -> Infallible {
    loop {
        proxy.heed(read(&folder.join(FILE)).unwrap_or_default());
        tokio::time::sleep(PERIOD).await;
    }
}
