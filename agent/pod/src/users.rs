//! Gives a pod its block of host ids. The record is in the pod's folder, and goes with it.

use std::io;
use std::path::Path;
use std::sync::Mutex;

use holdfast_core::model::PodUid;
use holdfast_core::pod::users::{self, Block};
use holdfast_host::layout::Layout;
use holdfast_host::task::lock;
use holdfast_sys::file::{children, if_present, make_folder, read_bounded, write_durably};

const RECORD: &str = "userns";

pub fn block(layout: &Layout, uid: &PodUid) -> io::Result<Block> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    let recorded = |pod: &Path| users::read_record(&read_bounded(&pod.join(RECORD), 1 << 16).ok()?);
    let own = layout.pod(uid);
    if let Some(block) = recorded(&own) {
        return Ok(block);
    }
    let taken: Vec<Block> = children(&layout.pods())?.iter().filter_map(|pod| recorded(pod)).collect();
    let subuid = if_present(std::fs::read_to_string("/etc/subuid"))?.unwrap_or_default();
    let block = users::free_block(&subuid, &taken).map_err(io::Error::other)?;
    make_folder(&own, 0o750)?;
    write_durably(&own.join(RECORD), users::record(block).to_string().as_bytes(), 0o600)?;
    Ok(block)
}
