//! What was asked of which plugins, kept until DEL has undone it.
//!
//! A record is lines of JSON. The first is the intent, synced before any plugin runs. Later lines
//! are appended with no sync, since DEL does without them: a power cut may drop or tear them.

use std::fmt;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use holdfast_sys::file::{At, children, if_present, make_folder, read_bounded, remove_durably};
use serde::{Deserialize, Serialize};

use crate::chain::{Attachment, Chain};
use crate::config::is_identifier;
use crate::error::{BAD_ENVIRONMENT, Error, UNDECODABLE, is_damage};
use crate::machine::{self, Moment};
use crate::result::Attached;

const FORMAT: u32 = 1;
const MAX_BYTES: usize = 16 << 20;
/// What CRI runtimes call a pod's interface.
pub const POD_INTERFACE: &str = "eth0";

/// Names an attachment, in the form that GC takes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub ifname: String,
}

impl Key {
    /// Refuses what the specification does, which makes a key safe as a file's name.
    pub fn new(container_id: &str, ifname: &str) -> Result<Key, Error> {
        if !is_identifier(container_id) {
            return Err(Error::new(BAD_ENVIRONMENT, format!("CNI_CONTAINERID: {container_id:?} is not a valid id")));
        }
        if !is_interface_name(ifname) {
            return Err(Error::new(BAD_ENVIRONMENT, format!("CNI_IFNAME: {ifname:?} is not an interface name")));
        }
        Ok(Key { container_id: container_id.into(), ifname: ifname.into() })
    }
}

pub fn is_interface_name(name: &str) -> bool {
    let forbidden = |c: char| matches!(c, '/' | ':' | '\0') || c.is_whitespace();
    !matches!(name, "" | "." | "..") && name.len() <= 15 && !name.contains(forbidden)
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.container_id, self.ifname)
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Intent {
    format: u32,
    at: Moment,
    chain: Chain,
    attachment: Attachment,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Added {
        at: Moment,
        result: Attached,
    },
    /// ADD failed or DEL was called, so nobody wants the attachment any more.
    Abandoned,
}

#[derive(Debug)]
pub struct Record {
    pub chain: Chain,
    pub attachment: Attachment,
    /// When ADD ended, or else when it began.
    pub at: Moment,
    pub result: Option<Attached>,
    pub abandoned: bool,
}

impl Record {
    /// Whether its sandbox is known to have no use for the network any more.
    pub fn has_ended(&self) -> bool {
        self.abandoned
            || machine::now().is_ok_and(|now| now.boot_id != self.at.boot_id)
            || !machine::is_namespace(&self.attachment.netns)
    }

    /// Whether it is an empty sandbox of this pod. CRI-O, killed while it starts one, forgets it but leaves its namespace.
    pub fn is_left_by(&self, pod: Option<&str>) -> bool {
        pod.is_some() && self.attachment.pod() == pod && !machine::is_inhabited(&self.attachment.netns)
    }
}

pub enum Found {
    Nothing,
    Damaged(Error),
    /// It may well be whole, so nothing may be done in its place.
    Unread(Error),
    Whole(Box<Record>),
}

/// The records under one state folder. Callers hold the attachment's lock to change one.
pub struct Records<'a>(pub &'a Path);

impl Records<'_> {
    pub fn keys(&self) -> Result<Vec<Key>, Error> {
        Ok(keys_in(&self.0.join("records"))?)
    }

    /// Every record that can be read.
    pub fn whole(&self) -> impl Iterator<Item = Box<Record>> {
        let keys = self.keys().unwrap_or_default().into_iter();
        keys.filter_map(|key| match self.read(&key) {
            Found::Whole(record) => Some(record),
            _ => None,
        })
    }

    pub fn begin(&self, chain: &Chain, attachment: &Attachment) -> Result<(), Error> {
        let intent =
            Intent { format: FORMAT, at: machine::now()?, chain: chain.clone(), attachment: attachment.clone() };
        let line = serde_json::to_vec(&intent)?;
        make_folder(&self.0.join("records"), 0o700)?;
        let path = self.path(&attachment.key);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path).at(&path)?;
        // One sync does: ext4, XFS and Btrfs commit a new file's name with it, and no draft is
        // needed, since a torn first line means that no plugin ran.
        let written = file.write_all(&line).and_then(|()| file.sync_all());
        if written.is_err() {
            let _ = fs::remove_file(&path);
        }
        Ok(written.at(&path)?)
    }

    pub fn append(&self, key: &Key, event: &Event) -> Result<(), Error> {
        // The line break comes first, to part this line from a torn one.
        let line = format!("\n{}", serde_json::to_string(event)?);
        let path = self.path(key);
        Ok(OpenOptions::new()
            .append(true)
            .open(&path)
            .and_then(|mut file| file.write_all(line.as_bytes()))
            .at(&path)?)
    }

    pub fn read(&self, key: &Key) -> Found {
        let path = self.path(key);
        match if_present(read_bounded(&path, MAX_BYTES)) {
            Ok(None) => Found::Nothing,
            Ok(Some(bytes)) => match decode(&bytes, key) {
                Ok(record) => Found::Whole(Box::new(record)),
                Err(error) => Found::Damaged(error.within(path.display())),
            },
            Err(error) if is_damage(&error) => Found::Damaged(error.into()),
            Err(error) => Found::Unread(error.into()),
        }
    }

    /// Durable, since a DEL replayed after a power cut would name an address that may be in use again.
    pub fn remove(&self, key: &Key) -> Result<(), Error> {
        Ok(remove_durably(&self.path(key))?)
    }

    /// Keeps the latest damaged record for whoever wants to see why.
    pub fn set_aside(&self, key: &Key) -> Result<(), Error> {
        fs::rename(self.path(key), self.0.join("damaged-record")).or_else(|_| self.remove(key))
    }

    pub fn path(&self, key: &Key) -> PathBuf {
        self.0.join("records").join(key.to_string())
    }
}

/// The attachments after which the files of a folder are named.
pub fn keys_in(folder: &Path) -> io::Result<Vec<Key>> {
    let key = |path: &PathBuf| {
        let (id, ifname) = path.file_name()?.to_str()?.split_once('@')?;
        Key::new(id, ifname).ok()
    };
    Ok(children(folder)?.iter().filter_map(key).collect())
}

fn decode(bytes: &[u8], key: &Key) -> Result<Record, Error> {
    let mut lines = bytes.split(|&byte| byte == b'\n');
    // Only the first value counts: a power cut can leave zeros where the next line was to go.
    let mut first = serde_json::Deserializer::from_slice(lines.next().unwrap_or_default());
    let Intent { format, at, chain, attachment } = Intent::deserialize(&mut first)?;
    if format != FORMAT {
        return Err(Error::new(UNDECODABLE, format!("is in format {format}, and this release reads {FORMAT}")));
    }
    if attachment.key != *key {
        return Err(Error::new(UNDECODABLE, format!("is the record of {}", attachment.key)));
    }
    let mut record = Record { chain, attachment, at, result: None, abandoned: false };
    for event in lines.flat_map(|line| Event::deserialize(&mut serde_json::Deserializer::from_slice(line))) {
        match event {
            Event::Added { at, result } => (record.at, record.result) = (at, Some(result)),
            Event::Abandoned => record.abandoned = true,
        }
    }
    Ok(record)
}
