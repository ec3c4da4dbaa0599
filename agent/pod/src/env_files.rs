//! The variables that a container takes from files in its pod's `emptyDir`s.

use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Container, FileKeyRef};
use holdfast_core::pod::env::FromFiles;
use holdfast_core::pod::env_file;
use holdfast_core::volume::want::Spot;
use holdfast_formats::invalid;
use holdfast_host::task::blocking;
use holdfast_sys::beneath;
use holdfast_sys::file::if_present;

use super::config::Context;

pub async fn read<'a>(context: &Context<'_>, container: &'a Container) -> Result<FromFiles<'a>, Blocker> {
    let mut all = FromFiles::new();
    for it in container.file_keys() {
        let found = value(context, it).await;
        let found = found.map_err(|why| why.within(format!("file {:?} of volume {:?}", it.path, it.volume_name)))?;
        all.extend(found.map(|value| (it, value)));
    }
    Ok(all)
}

async fn value(context: &Context<'_>, it: &FileKeyRef) -> Result<Option<String>, Blocker> {
    // A volume that no container mounts is not made.
    let slot = context.spots.by_name.get(&it.volume_name).and_then(Spot::slot);
    let folder = slot.map(|slot| context.handles.layout.content(slot));
    let path = it.path.clone();
    let read = move || folder.map(|it| if_present(beneath::read(&it, path.as_ref(), env_file::MAX_BYTES))).transpose();
    let bytes = blocking(read).await?.flatten();
    match bytes.as_ref().map(|bytes| env_file::value(bytes, &it.key)).transpose()? {
        None if !it.optional => Err(invalid!("there is no such file").into()),
        Some(None) if !it.optional => Err(invalid!("it has no value for {}", it.key).into()),
        found => Ok(found.flatten()),
    }
}
