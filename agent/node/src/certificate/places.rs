//! Where the agent's settings put things. It leaves a note of them, so that `holdfast status` needs no agent.

use std::path::{Path, PathBuf};

use holdfast_core::settings::Settings;
use holdfast_sys::file::{read_bounded, write_durably};
use serde::{Deserialize, Serialize};

use crate::certificate::pair::{Purpose, self_signed_files};

const FILE: &str = "places.json";

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Places {
    pub node: String,
    pub runtime: PathBuf,
    /// `None` when standalone.
    pub kubeconfig: Option<PathBuf>,
    /// Where renewed client certificates go.
    pub renewed_certificate: Option<PathBuf>,
    pub server_certificate: Option<PathBuf>,
}

impl Places {
    pub fn of(settings: &Settings, node: &str) -> Self {
        let certificates = &settings.certificates;
        let folder = &certificates.folder;
        let whole = |path: &PathBuf| std::path::absolute(path).ok();
        let issued = Some(Purpose::Server.current(folder))
            .filter(|_| certificates.request_serving && settings.kubeconfig.is_some());
        let given = settings.server.tls_files.as_ref().map(|(chain, _)| chain.clone());
        let served = issued.or(given).unwrap_or_else(|| self_signed_files(folder).0);
        Self {
            node: node.into(),
            runtime: settings.runtime_endpoint.clone(),
            kubeconfig: settings.kubeconfig.as_ref().and_then(whole),
            renewed_certificate: whole(&Purpose::Client.current(folder)).filter(|_| certificates.rotate_client),
            server_certificate: settings.server.https.and_then(|_| whole(&served)),
        }
    }

    pub fn read(own: &Path) -> Option<Self> {
        serde_json::from_slice(&read_bounded(&own.join(FILE), 1 << 16).ok()?).ok()
    }

    /// Blocks. It is no record of the store, since a disk that cannot take it must hold nothing up.
    pub fn leave(&self, own: &Path) -> std::io::Result<()> {
        if Self::read(own).as_ref() == Some(self) {
            return Ok(());
        }
        write_durably(&own.join(FILE), &serde_json::to_vec(self)?, 0o600)
    }
}
