//! Multus takes the first list in the folder for the cluster's network, and its daemon refers to that list by its path. The
//! daemon removes its own list at each exit, ours then comes back, and the next daemon refers to ours, which must go again.

use std::path::Path;

use holdfast_sys::file::{read_bounded, write_durably};
use serde_json::Value;

use crate::error::Error;
use crate::front;
use crate::select::{Folder, is_multus};

/// Has Multus refer to the list that it would have found without ours.
pub fn redirect(folder: &Folder) -> Result<(), Error> {
    let Some(real) = folder.usable().find(|(_, it)| !is_multus(it)).and_then(|(file, _)| file.file_name()) else {
        return Ok(());
    };
    for (file, _) in folder.usable().filter(|(_, it)| is_multus(it)) {
        let Ok(mut list) = serde_json::from_slice::<Value>(&read_bounded(file, front::MAX_BYTES)?) else { continue };
        // The path is as the daemon's container has it.
        let path = Path::new(list["clusterNetwork"].as_str().unwrap_or_default());
        if front::FILES.iter().any(|name| path.ends_with(name)) {
            list["clusterNetwork"] = path.with_file_name(real).to_string_lossy().into();
            write_durably(file, list.to_string().as_bytes(), 0o600)?;
        }
    }
    Ok(())
}
