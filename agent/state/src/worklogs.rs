//! Each worker's worklog, where it can be read while the worker waits for a call.

use std::collections::BTreeMap;
use std::sync::Mutex;

use holdfast_core::model::PodUid;
use holdfast_core::report::worklog::Worklog;
use holdfast_host::task::lock;

#[derive(Default)]
pub struct Worklogs(Mutex<BTreeMap<PodUid, Box<Worklog>>>);

impl Worklogs {
    pub fn read(&self, uid: &PodUid) -> Option<Box<Worklog>> {
        lock(&self.0).get(uid).cloned()
    }

    pub fn open(&self, uid: &PodUid) {
        lock(&self.0).insert(uid.clone(), Box::new(Worklog::open(holdfast_store::clock::now())));
    }

    pub fn write(&self, uid: &PodUid, entry: &mut dyn FnMut(&mut Worklog)) {
        if let Some(worklog) = lock(&self.0).get_mut(uid) {
            entry(worklog);
        }
    }

    pub fn close(&self, uid: &PodUid) {
        lock(&self.0).remove(uid);
    }
}
