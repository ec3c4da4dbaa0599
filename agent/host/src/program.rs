//! Running another program, within bounds of time and of output.

use std::process::{Output, Stdio};
use std::time::Duration;

use holdfast_core::blocker::Symptom;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
pub use tokio::process::Command;
use tokio::time::timeout;

/// Of each stream. What comes after is dropped.
const MAX_OUTPUT: u64 = 1 << 20;
/// A daemon that the program leaves behind may keep its streams open for ever.
const LINGER: Duration = Duration::from_millis(500);

/// Each has the program's name, and none quotes an argument.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {0}: {1}")]
    Unrunnable(String, #[source] std::io::Error),
    #[error("{0} gave no answer within {1:?}")]
    TimedOut(String, Duration),
    #[error("{name} failed ({status}): {said}")]
    Failed { name: String, status: std::process::ExitStatus, said: String },
}

impl Error {
    pub fn symptom(&self) -> Symptom {
        if let Self::Failed { said, .. } = self { Symptom::of_words(said) } else { Symptom::Unknown }
    }
}

async fn drain(stream: Option<impl AsyncRead + Unpin>, into: &mut Vec<u8>) {
    let Some(mut stream) = stream else { return };
    let _ = (&mut stream).take(MAX_OUTPUT).read_to_end(into).await;
    let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
}

fn name(command: &Command) -> String {
    command.as_std().get_program().to_string_lossy().into_owned()
}

/// Whatever its exit code. Past the limit it is killed, with all that it started.
pub async fn run(command: &mut Command, input: &[u8], limit: Duration) -> Result<Output, Error> {
    let name = name(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let child = command.spawn().map_err(|error| Error::Unrunnable(name.clone(), error))?;
    // A task of its own, so that the limit holds for a program whose caller has gone.
    let supervised = tokio::spawn(supervise(child, name.clone(), input.to_vec(), limit));
    supervised.await.map_err(|error| Error::Unrunnable(name, error.into()))?
}

async fn supervise(mut child: Child, name: String, input: Vec<u8>, limit: Duration) -> Result<Output, Error> {
    let group = child.id();
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let to = child.stdin.take();
    let from = child.stdout.take();
    let errors = child.stderr.take();
    let ended = async {
        // A program need not read its input.
        let tell = async move { to?.write_all(&input).await.ok() };
        let mut talk =
            std::pin::pin!(async { tokio::join!(tell, drain(from, &mut stdout), drain(errors, &mut stderr)) });
        tokio::select! {
            _ = &mut talk => child.wait().await,
            status = child.wait() => (timeout(LINGER, talk).await, status).1,
        }
    };
    let Ok(status) = timeout(limit, ended).await else {
        let _ = group.map(|id| killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL));
        return Err(Error::TimedOut(name, limit));
    };
    Ok(Output { status: status.map_err(|error| Error::Unrunnable(name, error))?, stdout, stderr })
}

/// Its exit code and what it printed. A code that is neither zero nor `tolerated` is an error.
pub async fn check(command: &mut Command, limit: Duration, tolerated: &[i32]) -> Result<(i32, String), Error> {
    let Output { status, stdout, stderr } = run(command, b"", limit).await?;
    match status.code() {
        Some(code) if code == 0 || tolerated.contains(&code) => {
            Ok((code, String::from_utf8_lossy(&stdout).into_owned()))
        }
        _ => {
            let said = String::from_utf8_lossy(if stderr.is_empty() { &stdout } else { &stderr }).into_owned();
            let said: String = said.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(400).collect();
            Err(Error::Failed { name: name(command), status, said })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn sh(script: &str, seconds: f32) -> Result<(i32, String), String> {
        check(Command::new("sh").args(["-c", script]), Duration::from_secs_f32(seconds), &[2])
            .await
            .map_err(|it| it.to_string())
    }

    #[tokio::test]
    async fn a_program_is_bounded_and_what_it_leaves_behind_is_not_waited_for() {
        assert_eq!(sh("echo a; exit 2", 60.0).await, Ok((2, "a\n".into())));
        assert_eq!(
            sh("echo no  >&2; echo disk >&2; exit 3", 60.0).await,
            Err("sh failed (exit status: 3): no disk".into())
        );
        assert_eq!(sh("head -c 3000000 /dev/zero", 60.0).await.unwrap().1.len() as u64, MAX_OUTPUT);
        assert_eq!(sh("echo up; while echo >&2; do sleep 0.1; done &", 60.0).await, Ok((0, "up\n".into())));
        assert_eq!(sh("sleep 600", 0.1).await.map_err(|why| why.to_string().contains("no answer")), Err(true));
    }
}
