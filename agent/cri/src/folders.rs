//! Where the runtime keeps its files.

use std::path::PathBuf;
use std::time::Duration;

use holdfast_host::grpc::ask;
use holdfast_proto::cri;

use super::Runtime;

const PATIENCE: Duration = Duration::from_secs(4);

impl Runtime {
    /// Where the runtime keeps images, and where writable layers, with what it says that they use.
    pub async fn folders(&self) -> Option<[(PathBuf, cri::FilesystemUsage); 2]> {
        let mut client = self.image_client();
        let info = ask("ImageFsInfo", PATIENCE, client.image_fs_info(cri::ImageFsInfoRequest {})).await.ok()?;
        let first = |all: Vec<cri::FilesystemUsage>| {
            let usage = all.into_iter().next()?;
            Some((PathBuf::from(&usage.fs_id.as_ref()?.mountpoint), usage))
        };
        let images = first(info.image_filesystems)?;
        Some([images.clone(), first(info.container_filesystems).unwrap_or(images)])
    }
}
