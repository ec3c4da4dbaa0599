//! The HTTP proxy under the gateway and the ingress: callers' connections, pools of servers' connections, and the
//! bodies between them. It stands on `holdfast-http`, which the agent's own proxy and the tunnel use too.

mod body;
pub mod framing;
pub mod front;
mod lanes;
mod pool;
pub mod tls;
pub mod upgrade;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::body::Body;
pub use self::lanes::Lanes;
pub use self::pool::{Failure, Place, Pool};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
