//! The files that say with whose credentials each image was pulled. They are where the kubelet keeps them.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use holdfast_core::pod::entitlement::{self, Exempt, Record, Source};
use holdfast_cri::Runtime;
use holdfast_host::task::{blocking, lock};
use holdfast_proto::cri;
use holdfast_sys::file::{children, if_present, make_folder_durably, read_bounded, remove_durably, write_durably};
use serde_json::Value;

use crate::Error;

const MAX_BYTES: usize = 1 << 20;

pub struct Records {
    exempt: Exempt,
    pulled: PathBuf,
    /// A note of each private pull that was not seen to end. What such a pull left must not pass for preloaded.
    pulling: PathBuf,
    /// How many private pulls of each name are under way.
    under_way: Mutex<BTreeMap<String, usize>>,
    writing: tokio::sync::Mutex<()>,
}

/// A private pull. Its note stays if it is dropped, since the runtime may have finished all the same.
pub struct Pull<'a> {
    records: &'a Records,
    name: &'a str,
}

fn read(path: &Path) -> io::Result<Option<Value>> {
    Ok(if_present(read_bounded(path, MAX_BYTES))?.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_default()))
}

async fn write(path: PathBuf, content: Value) -> Result<(), Error> {
    let write = move || {
        make_folder_durably(path.parent().unwrap_or(&path), 0o700)?;
        write_durably(&path, content.to_string().as_bytes(), 0o600)
    };
    blocking(write).await.map_err(Error::Record)
}

impl Records {
    pub fn new(root: &Path, exempt: Exempt) -> Self {
        let folder = root.join("image_manager");
        // Tools look for it, as the kubelet makes it at its start. Each write tries again.
        let _ = make_folder_durably(&folder, 0o700);
        Self {
            exempt,
            pulled: folder.join("pulled"),
            pulling: folder.join("pulling"),
            under_way: Mutex::default(),
            writing: Default::default(),
        }
    }

    /// `None` for a preloaded image. A record that is damaged gives nobody a right.
    pub(super) async fn find(&self, runtime: &Runtime, id: &str) -> Result<Option<Record>, Error> {
        let path = self.pulled.join(entitlement::file_name(id));
        let pulling = self.pulling.clone();
        // A pull writes its record before it takes its note away, so the notes are read first.
        let look = move || {
            let notes = children(&pulling)?.iter().map(|it| read(it)).collect::<io::Result<Vec<_>>>()?;
            Ok((notes, read(&path)?))
        };
        let (notes, record) = blocking(look).await.map_err(Error::Record)?;
        if let Some(record) = record {
            return Ok(Some(serde_json::from_value(record).unwrap_or_default()));
        }
        for image in notes.iter().flatten().filter_map(|it| it["image"].as_str()) {
            let spec = cri::ImageSpec { image: image.into(), ..Default::default() };
            if runtime.image(&spec).await?.is_some_and(|it| it.id == id) {
                return Ok(Some(Record::default()));
            }
        }
        Ok(None)
    }

    /// Whether a pod with these credentials may run this image without asking its registry.
    pub async fn allow(&self, runtime: &Runtime, name: &str, id: &str, sources: &[&Source]) -> Result<bool, Error> {
        Ok(self.exempt == Exempt::All || self.exempt.allows(name, self.find(runtime, id).await?.as_ref(), sources))
    }

    /// Whether an image that was preloaded is for every pod, and so stays without a record when one pulls it too.
    pub(super) fn exempts_preloaded(&self) -> bool {
        self.exempt == Exempt::Preloaded
    }

    pub(super) async fn begin<'a>(&'a self, name: &'a str) -> Result<Pull<'a>, Error> {
        let _writing = self.writing.lock().await;
        *lock(&self.under_way).entry(name.into()).or_default() += 1;
        let pull = Pull { records: self, name };
        write(self.pulling.join(entitlement::file_name(name)), entitlement::intent(name)).await?;
        Ok(pull)
    }

    /// With no `source`, the image only stops passing for preloaded.
    pub(super) async fn add(&self, name: &str, id: &str, source: Option<&Source>) -> Result<(), Error> {
        let _writing = self.writing.lock().await;
        let path = self.pulled.join(entitlement::file_name(id));
        let copy = path.clone();
        let earlier = blocking(move || read(&copy)).await.map_err(Error::Record)?;
        let earlier: Option<Record> = earlier.and_then(|it| serde_json::from_value(it).ok());
        let mut record = earlier.clone().unwrap_or_default();
        source.inspect(|it| record.add(name, it));
        if Some(&record) == earlier.as_ref() {
            Ok(())
        } else {
            write(path, record.to_file(id, holdfast_store::clock::now())).await
        }
    }

    /// For an image that has been removed.
    pub async fn forget(&self, id: &str) {
        let path = self.pulled.join(entitlement::file_name(id));
        // One that stays only keeps a later copy as private as this one was.
        let _ = blocking(move || std::fs::remove_file(path)).await;
    }
}

impl Pull<'_> {
    /// Comes once what the pull has left has its record.
    pub(super) async fn end(self) -> Result<(), Error> {
        let _writing = self.records.writing.lock().await;
        if lock(&self.records.under_way).get(self.name) > Some(&1) {
            return Ok(());
        }
        let path = self.records.pulling.join(entitlement::file_name(self.name));
        blocking(move || remove_durably(&path)).await.map_err(Error::Record)
    }
}

impl Drop for Pull<'_> {
    fn drop(&mut self) {
        let mut under_way = lock(&self.records.under_way);
        under_way.entry(self.name.into()).and_modify(|count| *count -= 1);
        under_way.retain(|_, count| *count > 0);
    }
}
