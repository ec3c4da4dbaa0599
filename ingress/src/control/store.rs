//! The last accepted routes and certificates, on disk.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_controller::part::{Complaints, Stop};
use holdfast_sys::file::{if_present, make_folder_durably, read_bounded, write_durably};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::certificates::Certificates;
use crate::table::Table;

/// A later format takes another name, so that this one is still there after a roll-back.
const FILE: &str = "accepted-v1.json";
const MAX_BYTES: usize = 256 << 20;
/// The least time between two writes.
const REST: Duration = Duration::from_secs(2);

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    pub table: Table,
    pub certificates: Certificates,
}

#[derive(Clone)]
pub struct Store(PathBuf);

pub fn default_folder() -> Option<PathBuf> {
    let own = || {
        std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
    };
    Some(if nix::unistd::geteuid().is_root() { "/var/lib".into() } else { own()? }.join("holdfast-ingress"))
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self, String> {
        let folder = std::path::absolute(folder)
            .and_then(|it| make_folder_durably(&it, 0o700).map(|()| it))
            .map_err(|error| format!("--state-dir: {error}"))?;
        // A volume may be another user's, and shared by its mode. The file is private either way.
        if folder.metadata().is_ok_and(|it| it.uid() == nix::unistd::geteuid().as_raw() && it.mode() & 0o1000 == 0) {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
        }
        Ok(Self(folder.join(FILE)))
    }

    pub fn load(&self) -> Result<Option<Accepted>, String> {
        let owner = if_present(File::open(&self.0).and_then(|it| it.metadata()))
            .map_err(|error| format!("{}: {error}", self.0.display()))?;
        match owner.map(|it| it.uid() == nix::unistd::geteuid().as_raw()) {
            None => Ok(None),
            Some(false) => Err(format!("{} is another user's", self.0.display())),
            // serde's own message could quote a key.
            Some(true) => serde_json::from_slice(&read_bounded(&self.0, MAX_BYTES).map_err(|error| error.to_string())?)
                .map_err(|error| format!("{} is damaged at byte {}", self.0.display(), error.column())),
        }
    }

    /// Writes each change, until the sender has gone and the last is written.
    pub async fn keep(self, mut changes: watch::Receiver<Arc<Accepted>>, stop: Stop) {
        let (mut complaints, mut has_failed) = (Complaints::default(), false);
        while has_failed && !stop.is_asked() || changes.changed().await.is_ok() {
            let (path, accepted) = (self.0.clone(), changes.borrow_and_update().clone());
            let write = move || {
                // The process that this one replaces may be writing too.
                let folder = File::open(path.with_file_name("."))?;
                folder.lock()?;
                write_durably(&path, &serde_json::to_vec(&*accepted)?, 0o600)
            };
            let error = tokio::task::spawn_blocking(write).await.unwrap_or_else(|it| Err(it.into())).err();
            has_failed = error.is_some();
            complaints.set(error.map(|it| format!("cannot keep the routes for an offline start: {it}")));
            let _ = tokio::time::timeout(REST, stop.asked()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a release wrote must open in every later one.
    #[test]
    fn the_first_format_opens() {
        let written = r#"{"table":{"hosts":{"a.example":{"routes":[{"prefix":"/","fit":"Segments","targets":[{"weight":1,"backend":0}],"permits_insecure":false,"takes_websockets":true,"rewrite":"/v2","timeout":{"secs":15,"nanos":0},"retries":1,"try_timeout":null}],"tls":{"Terminated":{"secret":"a/b","only_newest":true}},"tcp":[]}},"backends":[{"service":"a/web","strategy":"Cookie","link":{"protocol":{"is_tls":true,"is_http2":false},"validation":["PEM","web"],"health":{"path":"/","host":"h","intervalSeconds":1,"timeoutSeconds":2,"unhealthyThresholdCount":3,"healthyThresholdCount":4}},"endpoints":["10.0.0.1:80"]}]},"certificates":{"a/b":{"chain":CHAIN,"key":KEY}}}"#;
        let made = rcgen::generate_simple_self_signed(["a.example".into()]).unwrap();
        let [chain, key] =
            [made.cert.pem(), made.signing_key.serialize_pem()].map(|it| serde_json::json!(it).to_string());
        let written = written.replace(":KEY", &format!(":{key}")).replace(":CHAIN", &format!(":{chain}"));
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Accepted>(&written).unwrap()).unwrap(), written);
    }
}
