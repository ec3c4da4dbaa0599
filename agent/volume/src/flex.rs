//! FlexVolume drivers: programs in a folder, called once for each step.

use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_core::model::{DEVICE_PATH, Entry, Key};
use holdfast_core::volume::driven::{Attach, Driven};
use holdfast_core::volume::flex::{self, Flex};
use holdfast_core::volume::id::VolumeId;
use holdfast_formats::invalid;
use holdfast_host::confirmed;
use holdfast_host::folder_watch::FolderWatch;
use holdfast_host::layout::{Layout, file_name};
use holdfast_host::program::{self, Command};
use holdfast_host::task::{Retry, blocking};
use holdfast_store::Store;
use holdfast_sys::file::{children, make_folder_durably, read_bounded, remove_durably, write_durably};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::timeout;

use super::{disk, points};
use crate::Error;

/// As long as the kubelet waits for a device to appear.
const TIMEOUT: Duration = Duration::from_secs(600);

pub struct Driver<'a> {
    pub name: &'a str,
    /// The folder of all drivers.
    pub folder: &'a Path,
    pub layout: &'a Layout,
    pub node: &'a str,
}

/// Written before a volume is attached or its device mounted.
#[derive(Serialize, Deserialize)]
struct Record {
    /// A hash. A volume is known by its name alone, and two pods may mean different ones by it.
    options: String,
    by_node: bool,
}

fn program_of(folder: &Path, driver: &str) -> PathBuf {
    folder.join(driver.replace('/', "~")).join(driver.rsplit('/').next().unwrap_or(driver))
}

/// `None` where the driver does not have this call.
async fn call(program: &Path, words: &[&str]) -> Result<Option<Value>, Error> {
    let done = program::run(Command::new(program).args(words), b"", TIMEOUT).await?;
    let verb = words.first().unwrap_or(&"");
    flex::answer(done.status.success(), &done.stdout, &done.stderr)
        .map_err(|why| why.at(format!("{verb} failed")).into())
}

/// Keeps in the store what a driver says of itself, as it comes, changes and goes.
pub async fn follow(folder: &Path, name: &str, store: &Store) {
    let program = program_of(folder, name);
    let key = Key::FlexDriver(name.into());
    let mut watch = FolderWatch::new(&[program.parent().unwrap_or(folder).to_owned()], false);
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
    loop {
        let answer = match program.exists() {
            true => {
                call(&program, &["init"]).await.and_then(|it| Ok(it.ok_or_else(|| invalid!("it does not have init"))?))
            }
            false => Err(invalid!("there is no {}", program.display()).into()),
        };
        let entry = answer.map_or_else(|why| Entry::Unknown(why.into()), |it| Entry::decode(&key, &it));
        let pause = if matches!(entry, Entry::Found(_)) { Duration::MAX } else { retry.next_pause() };
        store.put(&key, entry);
        // A driver that writes beside itself must not keep this busy.
        let before = stamp(&program);
        let _ = timeout(pause, watch.changed()).await;
        while pause == Duration::MAX && stamp(&program) == before {
            watch.changed().await;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn stamp(program: &Path) -> Option<(u64, i64, i64)> {
    use std::os::unix::fs::MetadataExt;
    program.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()))
}

fn records(layout: &Layout) -> PathBuf {
    layout.own().join("flex")
}

/// Blocks.
pub fn staged(layout: &Layout) -> impl Iterator<Item = VolumeId> {
    children(&records(layout)).into_iter().flatten().flat_map(|folder| {
        let driver = file_name(&folder).replace('~', "/");
        let files = children(&folder).into_iter().flatten().filter(|it| !file_name(it).starts_with('.'));
        files.map(move |it| VolumeId::Flex { driver: driver.clone(), name: file_name(&it).into() })
    })
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap_or_default()
}

impl Driver<'_> {
    async fn call(&self, words: &[&str]) -> Result<Option<Value>, Error> {
        call(&program_of(self.folder, self.name), words).await
    }

    fn stage_of(&self, volume: &str) -> PathBuf {
        self.layout.plugin("flexvolume").join(self.name).join("mounts").join(volume)
    }

    fn record_of(&self, volume: &str) -> PathBuf {
        records(self.layout).join(self.name.replace('/', "~")).join(volume)
    }

    async fn record(&self, volume: &str) -> Option<Record> {
        let file = self.record_of(volume);
        serde_json::from_slice(&blocking(move || read_bounded(&file, 1 << 16)).await.ok()?).ok()
    }

    async fn stage(&self, name: &str, volume: &Driven, detail: &Flex, is_shared: bool) -> Result<(), Error> {
        let stage = self.stage_of(name);
        let options = detail.options.as_str();
        let record = Record { options: detail.identity.clone(), by_node: volume.attach == Attach::ByNode };
        match self.record(name).await {
            Some(old) if old.options == record.options && confirmed::is_set(&stage) => return Ok(()),
            Some(old) if old.options == record.options => {}
            Some(_) if is_shared => {
                return Err(invalid!("another pod has a volume of this name and driver, with other options").into());
            }
            Some(_) => self.unstage(name, false).await?,
            None => {}
        }
        let file = self.record_of(name);
        let bytes = serde_json::to_vec(&record).unwrap_or_default();
        blocking(move || {
            make_folder_durably(file.parent().unwrap_or(&file), 0o700).and(write_durably(&file, &bytes, 0o600))
        })
        .await?;
        let named = |answer: Value| answer["device"].as_str().unwrap_or_default().to_owned();
        let device = match record.by_node {
            true => self.call(&["attach", options, self.node]).await?.map(named),
            false => volume.attached().remove(DEVICE_PATH),
        };
        let device = device.unwrap_or_default();
        let device = self.call(&["waitforattach", &device, options]).await?.map_or(device, named);
        if points::make(&stage).await? && self.call(&["mountdevice", text(&stage), &device, options]).await?.is_none() {
            match device.starts_with('/') {
                true => disk::mount(device.as_ref(), &stage, volume).await?,
                false if device.is_empty() => {}
                false => {
                    return Err(invalid!("the driver named the device {device:?}, which is no absolute path").into());
                }
            }
        }
        confirmed::set(&stage);
        Ok(())
    }

    /// `is_shared` says whether another pod has a volume of this name.
    pub async fn publish(&self, point: &Path, volume: &Driven, detail: &Flex, is_shared: bool) -> Result<(), Error> {
        let name = file_name(point);
        let stage = self.stage_of(file_name(point));
        if volume.attach != Attach::Never {
            self.stage(name, volume, detail, is_shared).await?;
        }
        if !points::make(point).await?
            || self.call(&["mount", text(point), detail.mount_options.text().unwrap_or_default()]).await?.is_some()
        {
            return Ok(());
        }
        match points::is_mounted(&stage).await? {
            true => points::bind(&stage, point, &[], volume.read_only).await,
            false => Err(invalid!("the driver has no mount call, and has mounted no device").into()),
        }
    }

    pub async fn unpublish(&self, point: &Path) -> Result<(), Error> {
        // A driver that is no longer there is needed only for what is still mounted.
        let is_needed =
            points::is_mounted(point).await? || (point.exists() && program_of(self.folder, self.name).exists());
        if is_needed && self.call(&["unmount", text(point)]).await?.is_none() {
            return points::clear(point).await;
        }
        let point = point.to_owned();
        Ok(blocking(move || points::remove(&point)).await?)
    }

    /// `attaches` says who did so for a volume that the kubelet left, which has no record.
    pub async fn unstage(&self, name: &str, attaches: bool) -> Result<(), Error> {
        let stage = self.stage_of(name);
        let file = self.record_of(name);
        confirmed::unset(&stage)?;
        if points::is_mounted(&stage).await? && self.call(&["unmountdevice", text(&stage)]).await?.is_none() {
            disk::unmount(&stage).await?;
        }
        if points::is_mounted(&stage).await? {
            return Err(invalid!("the driver left {} mounted", stage.display()).into());
        }
        if self.record(name).await.map_or(attaches && stage.exists(), |it| it.by_node) {
            self.call(&["detach", name, self.node]).await?;
        }
        Ok(blocking(move || points::remove(&stage).and_then(|()| remove_durably(&file))).await?)
    }
}
