//! Running a probe's or a hook's command, and telling the container's failures from the runtime's.

use std::error::Error as _;
use std::time::Duration;

use holdfast_core::model::ContainerId;
use holdfast_host::grpc;
use holdfast_proto::cri;
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::Runtime;

/// A runtime that takes longer to tell its version has stalled.
const PROMPT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("command timed out after {0:?}")]
    TimedOut(Duration),
    /// The runtime could not start the command.
    #[error("{0}")]
    Refused(String),
    /// The runtime went away or stalled, so nothing is known of the command.
    #[error("{0}")]
    Unanswered(String),
}

impl Runtime {
    pub async fn exec(
        &self,
        id: &ContainerId,
        cmd: Vec<String>,
        limit: Option<Duration>,
    ) -> Result<cri::ExecSyncResponse, Error> {
        let seconds = limit.map_or(0, |limit| limit.as_secs().cast_signed());
        let request = cri::ExecSyncRequest { container_id: id.to_string(), cmd, timeout: seconds };
        let limit = limit.unwrap_or(Duration::MAX);
        let mut client = self.client();
        let mut has_stalled = false;
        // A late answer may be the command's fault, as the runtime waits for its children. So the runtime is asked too.
        let check = async {
            sleep(limit).await;
            has_stalled = timeout(PROMPT, self.client().version(cri::VersionRequest::default())).await.is_err();
            sleep(self.timeout).await;
        };
        let answer = tokio::select! {
            biased;
            answer = client.exec_sync(request) => Some(answer),
            () = check => None,
        };
        match answer {
            Some(Ok(response)) => Ok(response.into_inner()),
            // Only a failure of the connection has a source.
            Some(Err(it)) if it.source().is_some() || matches!(it.code(), Code::Unavailable | Code::Cancelled) => {
                Err(Error::Unanswered(grpc::cause(&it)))
            }
            Some(Err(it)) if it.code() != Code::DeadlineExceeded => Err(Error::Refused(grpc::cause(&it))),
            _ if has_stalled => Err(Error::Unanswered("the container runtime did not answer in time".into())),
            _ => Err(Error::TimedOut(limit)),
        }
    }
}
