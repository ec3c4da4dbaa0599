//! Locks between threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the process, so a lock is never found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
