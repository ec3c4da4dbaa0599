//! The last accepted routes and certificates, on disk.
//!
//! The certificates are sealed under a credential, which the node's agent or systemd supplies. With none, they are
//! sealed under a key in a file beside them.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use holdfast_controller::part::{Complaints, Stop};
use holdfast_formats::base64;
use holdfast_seal::{Cipher, random_key};
use holdfast_sys::file::{At, if_present, make_folder_durably, read_bounded, remove_durably, write_durably};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::certificates::Certificates;
use crate::table::Table;

const FILE: &str = "accepted-v2.json";
/// Its keys are in the clear, so it goes as soon as [`FILE`] has what it held.
const FIRST_FORMAT: &str = "accepted-v1.json";
const KEY: &str = "key";
const SEALED_AS: &str = "the ingress's certificates";
const MAX_BYTES: usize = 256 << 20;
/// The least time between two writes.
const REST: Duration = Duration::from_secs(2);
/// An older process that this one replaces may write the first format once more.
const SWEEP: Duration = Duration::from_secs(60);

#[derive(Default, PartialEq, Deserialize)]
pub struct Accepted {
    pub table: Table,
    pub certificates: Certificates,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    table: T,
    /// Sealed, in base64.
    certificates: String,
}

pub struct Loaded {
    pub accepted: Accepted,
    /// Whether it lies there in a weaker form than it would be written in now.
    pub is_outdated: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The cause names the file. It may pass.
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("{} is another user's", .0.display())]
    Foreign(PathBuf),
    /// serde's own message could quote a key.
    #[error("{} is damaged at byte {byte}", path.display())]
    Damaged { path: PathBuf, byte: usize },
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    credential: Option<Vec<u8>>,
}

pub fn default_folder() -> Option<PathBuf> {
    let own = || {
        std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
    };
    Some(if nix::unistd::geteuid().is_root() { "/var/lib".into() } else { own()? }.join("holdfast-ingress"))
}

impl Store {
    pub fn open(folder: &Path, credential: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let folder = std::path::absolute(folder)
            .and_then(|it| make_folder_durably(&it, 0o700).map(|()| it))
            .map_err(|error| anyhow!("--state-dir: {error}"))?;
        // A volume may be another user's, and shared by its mode. The file is private either way.
        if folder.metadata().is_ok_and(|it| it.uid() == nix::unistd::geteuid().as_raw() && it.mode() & 0o1000 == 0) {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
        }
        Ok(Self { folder, credential })
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let path = self.folder.join(name);
        match if_present(path.metadata()).at(&path)?.map(|it| it.uid() == nix::unistd::geteuid().as_raw()) {
            None => Ok(None),
            Some(false) => Err(Error::Foreign(path)),
            Some(true) => Ok(if_present(read_bounded(&path, MAX_BYTES))?),
        }
    }

    fn parse<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let parsed = self.read(name)?.map(|it| serde_json::from_slice(&it)).transpose();
        parsed.map_err(|error| Error::Damaged { path: self.folder.join(name), byte: error.column() })
    }

    /// Blocks. Without their key, the routes are served and the certificates are not.
    pub fn load(&self) -> Result<Option<Loaded>, Error> {
        // It is there only if an older program wrote last.
        if let Some(mut accepted) = self.parse::<Accepted>(FIRST_FORMAT)? {
            let plain = accepted.table.hosts.values_mut().filter(|it| it.tls.is_none());
            plain.flat_map(|it| &mut it.routes).for_each(|it| it.permits_insecure = true);
            return Ok(Some(Loaded { accepted, is_outdated: true }));
        }
        let Some(Stored { table, certificates }) = self.parse(FILE)? else { return Ok(None) };
        let sealed = base64::decode(&certificates).unwrap_or_default();
        let bare = self.read(KEY)?;
        let open =
            |secret: &Vec<u8>| serde_json::from_slice(&Cipher::new(secret).ok()?.unseal(SEALED_AS, &sealed)?).ok();
        let certificates: Option<Certificates> = self.credential.iter().chain(&bare).find_map(open);
        if certificates.is_none() {
            tracing::warn!(
                "the certificates on disk are sealed under a key that is not here, so HTTPS waits for the cluster"
            );
        }
        let is_outdated = certificates.is_some() && self.credential.is_some() && bare.is_some();
        Ok(Some(Loaded { accepted: Accepted { table, certificates: certificates.unwrap_or_default() }, is_outdated }))
    }

    fn bare_key(&self) -> io::Result<Vec<u8>> {
        match self.read(KEY) {
            Ok(Some(key)) if key.len() == 32 => Ok(key),
            Err(Error::Unreadable(error)) => Err(error),
            _ => {
                let key = random_key().map_err(io::Error::other)?;
                write_durably(&self.folder.join(KEY), &key, 0o600).map(|()| key.into())
            }
        }
    }

    fn write(&self, accepted: &Accepted) -> io::Result<()> {
        // The process that this one replaces may be writing too.
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        let secret = self.credential.clone().map_or_else(|| self.bare_key(), Ok)?;
        let cipher = Cipher::new(&secret).map_err(io::Error::other)?;
        let certificates = base64::encode(&cipher.seal(SEALED_AS, &serde_json::to_vec(&accepted.certificates)?));
        write_durably(
            &self.folder.join(FILE),
            &serde_json::to_vec(&Stored { table: &accepted.table, certificates })?,
            0o600,
        )?;
        let outdated = [FIRST_FORMAT].into_iter().chain(self.credential.as_ref().map(|_| KEY));
        outdated.map(|it| self.folder.join(it)).filter(|it| it.exists()).try_for_each(|it| remove_durably(&it))
    }

    /// Writes each change, until the sender has gone and the last is written.
    pub async fn write_changes(self, mut changes: watch::Receiver<Arc<Accepted>>, stop: Stop) {
        let mut complaints = Complaints::default();
        let mut has_failed = false;
        let mut has_written = false;
        loop {
            if !has_failed || stop.is_asked() {
                match tokio::time::timeout(SWEEP, changes.changed()).await {
                    Ok(Ok(())) => {}
                    Ok(Err(_)) => return,
                    Err(_) if has_written && self.folder.join(FIRST_FORMAT).exists() => {}
                    Err(_) => continue,
                }
            }
            let store = self.clone();
            let accepted = changes.borrow_and_update().clone();
            let written = tokio::task::spawn_blocking(move || store.write(&accepted)).await;
            let error = written.unwrap_or_else(|it| Err(it.into())).err();
            (has_failed, has_written) = (error.is_some(), true);
            complaints.set(error.map(|it| format!("cannot keep the routes for an offline start: {it}")));
            let _ = tokio::time::timeout(REST, stop.asked()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const TABLE: &str = r#"{"hosts":{"a.example":{"routes":[{"prefix":"/","fit":"Segments","targets":[{"weight":1,"backend":0}],"permits_insecure":false,"takes_websockets":true,"rewrite":"/v2","timeout":{"secs":15,"nanos":0},"retries":1,"try_timeout":null}],"tls":{"Terminated":{"secret":"a/b","only_newest":true}},"tcp":[]}},"backends":[{"service":"a/web","strategy":"Cookie","link":{"protocol":{"is_tls":true,"is_http2":false},"validation":["PEM","web"],"health":{"path":"/","host":"h","intervalSeconds":1,"timeoutSeconds":2,"unhealthyThresholdCount":3,"healthyThresholdCount":4}},"endpoints":["10.0.0.1:80"]}]}"#;

    /// As a release wrote it, with a second host that has no TLS.
    fn first_format(folder: &Path) -> Value {
        let made = rcgen::generate_simple_self_signed(["a.example".into()]).unwrap();
        let pair = json!({"chain": made.cert.pem(), "key": made.signing_key.serialize_pem()});
        let mut table: Value = serde_json::from_str(TABLE).unwrap();
        table["hosts"]["b.example"] = table["hosts"]["a.example"].clone();
        table["hosts"]["b.example"]["tls"] = Value::Null;
        let written = json!({"table": table, "certificates": {"a/b": pair}});
        fs::write(folder.join(FIRST_FORMAT), written.to_string()).unwrap();
        written
    }

    fn files(folder: &Path) -> Vec<String> {
        let all = holdfast_sys::file::children(folder).unwrap();
        let all =
            all.iter().inspect(|it| assert!(!String::from_utf8_lossy(&fs::read(it).unwrap()).contains("PRIVATE")));
        Vec::from_iter(std::collections::BTreeSet::from_iter(
            all.map(|it| it.file_name().unwrap().to_str().unwrap().into()),
        ))
    }

    #[test]
    fn the_first_format_opens_whole_and_its_keys_leave_the_clear() {
        let folder = tempfile::tempdir().unwrap();
        let mut written = first_format(folder.path());
        let store = Store::open(folder.path(), None).unwrap();
        let first = store.load().unwrap().unwrap();
        assert!(first.is_outdated);
        store.write(&first.accepted).unwrap();
        assert_eq!(files(folder.path()), [FILE, KEY]);

        let Loaded { accepted, is_outdated } = store.load().unwrap().unwrap();
        // A host with no TLS was served in the clear, whatever its routes said.
        written["table"]["hosts"]["b.example"]["routes"][0]["permits_insecure"] = true.into();
        written["table"]["claims"] = json!([]);
        written["table"]["backends"][0]["unready"] = json!([]);
        for host in written["table"]["hosts"].as_object_mut().unwrap().values_mut() {
            (host["default_route"], host["wider"]) = (Value::Null, json!([]));
        }
        assert_eq!(json!({"table": accepted.table, "certificates": accepted.certificates}), written);
        assert!(!is_outdated);
    }

    #[test]
    fn a_credential_takes_over_from_the_bare_key_and_the_disk_alone_then_opens_no_certificate() {
        let folder = tempfile::tempdir().unwrap();
        first_format(folder.path());
        let store = |credential: Option<&str>| Store::open(folder.path(), credential.map(Vec::from)).unwrap();
        store(None).write(&store(None).load().unwrap().unwrap().accepted).unwrap();
        let taken = store(Some("one")).load().unwrap().unwrap();
        assert!(taken.is_outdated);
        store(Some("one")).write(&taken.accepted).unwrap();
        assert_eq!(files(folder.path()), [FILE]);
        for (credential, count) in [(None, 0), (Some("two"), 0), (Some("one"), 1)] {
            let Loaded { accepted, is_outdated } = store(credential).load().unwrap().unwrap();
            assert_eq!((accepted.table.hosts.len(), accepted.certificates.len(), is_outdated), (2, count, false));
        }
    }
}
