//! Joins two streams.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf, split};

use crate::Io;

/// How long the last words of a side that takes no more may wait to be read.
const LINGER: Duration = Duration::from_secs(30);

/// Bytes that have passed.
#[derive(Default)]
pub struct Traffic {
    pub from_caller: AtomicU64,
    pub to_caller: AtomicU64,
}

enum End {
    Finished,
    SourceFailed,
    SinkFailed,
}

/// Copies both ways until both have ended. Either may end first, as in TCP.
pub async fn splice(caller: Io, target: Io, traffic: &Traffic) {
    let (from_caller, to_caller) = split(caller);
    let (from_target, to_target) = split(target);
    let mut up = pin!(pump(from_caller, to_target, &traffic.from_caller));
    let mut down = pin!(pump(from_target, to_caller, &traffic.to_caller));
    let (end, other) = tokio::select! {
        end = &mut up => (end, down),
        end = &mut down => (end, up),
    };
    match end {
        End::Finished => _ = other.await,
        End::SinkFailed => drop(tokio::time::timeout(LINGER, other).await),
        End::SourceFailed => {}
    }
}

async fn pump(mut source: ReadHalf<Io>, mut sink: WriteHalf<Io>, count: &AtomicU64) -> End {
    let mut buffer = Vec::with_capacity(16 << 10);
    loop {
        buffer.clear();
        match source.read_buf(&mut buffer).await {
            Ok(0) => return sink.shutdown().await.map_or(End::SinkFailed, |()| End::Finished),
            Ok(length) => count.fetch_add(length as u64, Relaxed),
            Err(_) => return End::SourceFailed,
        };
        if sink.write_all(&buffer).await.is_err() || sink.flush().await.is_err() {
            return End::SinkFailed;
        }
    }
}
