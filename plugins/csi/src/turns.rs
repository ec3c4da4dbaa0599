//! One operation at a time on each volume and snapshot.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use tonic::Code;

use crate::error::{Result, fail};

/// Long enough for a mount. A caller that waits on a copy is told to come again, and so holds no thread.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Turns {
    busy: Mutex<BTreeSet<PathBuf>>,
    freed: Condvar,
}

#[must_use]
pub struct Turn<'a>(&'a Turns, PathBuf);

impl Turns {
    pub fn take(&self, folder: PathBuf) -> Result<Turn<'_>> {
        let busy = self.busy.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.freed.wait_timeout_while(busy, PATIENCE, |busy| busy.contains(&folder));
        if !waited.unwrap_or_else(PoisonError::into_inner).0.insert(folder.clone()) {
            return fail(Code::Aborted, format!("another operation on {} is under way", folder.display()));
        }
        Ok(Turn(self, folder))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.busy.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.1);
        self.0.freed.notify_all();
    }
}
