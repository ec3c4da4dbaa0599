//! Each worker's diary, where it can be read while the worker waits for a call.

use std::collections::BTreeMap;
use std::sync::Mutex;

use holdfast_core::model::PodUid;
use holdfast_core::report::diary::Diary;

use crate::task::lock;

#[derive(Default)]
pub struct Diaries(Mutex<BTreeMap<PodUid, Box<Diary>>>);

impl Diaries {
    pub fn read(&self, uid: &PodUid) -> Option<Box<Diary>> {
        lock(&self.0).get(uid).cloned()
    }

    pub fn open(&self, uid: &PodUid) {
        lock(&self.0).insert(uid.clone(), Box::new(Diary::open(crate::clock::now())));
    }

    pub fn write(&self, uid: &PodUid, entry: &mut dyn FnMut(&mut Diary)) {
        if let Some(diary) = lock(&self.0).get_mut(uid) {
            entry(diary);
        }
    }

    pub fn close(&self, uid: &PodUid) {
        lock(&self.0).remove(uid);
    }
}
