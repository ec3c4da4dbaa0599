//! Faults of a node's disk.

use super::Node;
use crate::shell::{quote, sh};

/// Where the real files wait while their reads fail.
const STASH: &str = "/var/stash";

/// Dropping it lets writes go on. A machine cannot go off before that.
#[must_use]
pub struct Stalled<'a>(&'a Node);

impl Node {
    /// Fails unless `/var` is the node's own disk, as only that may be frozen or shut down.
    pub(super) fn assert_own_disk(&self) {
        let device = self.sh("findmnt --noheadings --nofsroot --output SOURCE /var | tail -n 1");
        assert_eq!(device, self.loop_device(), "/var is not the node's own disk");
    }

    /// Empty once the disk has been released.
    pub(super) fn loop_device(&self) -> String {
        sh(&format!("losetup --noheadings --output NAME --associated {}", quote(self.folder.join("disk.img"))))
    }

    /// Makes every write to the node's disk hang.
    pub fn stall_disk(&self) -> Stalled<'_> {
        self.assert_own_disk();
        self.sh("fsfreeze --freeze /var");
        Stalled(self)
    }

    /// Makes each read of these files fail with EIO, and each listing of these folders with ELOOP.
    pub fn fail_reads(&self, paths: &[String]) {
        for path in paths.iter().map(quote) {
            self.sh(&format!(
                "target=/proc/self/mem; [ -f {path} ] || target={path}
                 mkdir -p {STASH}; stash=$(mktemp -d -p {STASH}); echo {path} >$stash/name
                 mv {path} $stash/real; ln -s $target {path}"
            ));
        }
    }

    /// Ends that. A file that the running agent has replaced or removed meanwhile stays as it left it.
    pub fn mend_reads(&self) {
        let _frozen = self.with_agent(|agent| agent.freeze());
        self.sh(&format!(
            "for stash in $(ls -d {STASH}/* || :); do path=$(cat $stash/name); [ ! -L $path ] || {{ rm $path; mv $stash/real $path; }}; done
             rm -rf {STASH}; sync -f /var"
        ));
    }
}

impl Drop for Stalled<'_> {
    fn drop(&mut self) {
        self.0.run("fsfreeze --unfreeze /var");
    }
}
