//! A kubeconfig's `exec` program. kube would run it on the event loop, and with no time limit.

use std::time::Duration;

use holdfast_formats::base64;
use holdfast_host::program::{self, Command};
use jiff::Timestamp;
use kube::config::AuthInfo;
use serde::Deserialize;
use serde_json::json;

const LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the credential plugin: {0}")]
    Run(#[source] program::Error),
    #[error("the credential plugin {0} ended with {1}: {2:.400}")]
    Failed(String, std::process::ExitStatus, String),
    /// What it printed may be a secret.
    #[error("the credential plugin {0} printed no ExecCredential with a token, or with a certificate and its key")]
    Unusable(String),
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

/// Puts what the user's plugin gives in the plugin's place, and returns when that runs out.
pub async fn run(user: &mut AuthInfo) -> Result<Option<Timestamp>, Error> {
    // A token that the kubeconfig gives wins, as in client-go.
    let Some(plugin) = user.exec.take().filter(|_| user.token.is_none() && user.token_file.is_none()) else {
        return Ok(None);
    };
    let name = plugin.command.unwrap_or_default();
    let mut request =
        json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
    if plugin.provide_cluster_info {
        request["spec"]["cluster"] = json!(plugin.cluster);
    }
    let variables = plugin.env.iter().flatten().filter_map(|it| it.get("name").zip(it.get("value")));
    let mut command = Command::new(&name);
    command.args(plugin.args.iter().flatten()).envs(variables).env("KUBERNETES_EXEC_INFO", request.to_string());
    let done = program::run(&mut command, b"", LIMIT).await.map_err(Error::Run)?;
    if !done.status.success() {
        return Err(Error::Failed(name, done.status, String::from_utf8_lossy(&done.stderr).trim().into()));
    }
    let Ok(ExecCredential { status }) = serde_json::from_slice(&done.stdout) else { return Err(Error::Unusable(name)) };
    match status.client_certificate_data.zip(status.client_key_data) {
        Some((chain, key)) => {
            user.client_certificate_data = Some(base64::encode(chain.as_bytes()));
            user.client_key_data = Some(base64::encode(key.as_bytes()).into());
        }
        None if status.token.is_none() => return Err(Error::Unusable(name)),
        None => {}
    }
    user.token = status.token.map(Into::into);
    Ok(status.expiration_timestamp)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn sh(script: &str) -> Result<(bool, Option<Timestamp>), String> {
        let exec =
            json!({"apiVersion": "v", "command": "sh", "args": ["-c", script], "env": [{"name": "T", "value": "t"}]});
        let mut user: AuthInfo = serde_json::from_value(json!({"exec": exec})).unwrap();
        let expiry = run(&mut user).await.map_err(|error| error.to_string())?;
        Ok((user.token.is_some() && user.exec.is_none(), expiry))
    }

    #[tokio::test]
    async fn a_plugins_token_takes_its_place_and_its_failure_is_named() {
        let script = r#"echo "$KUBERNETES_EXEC_INFO" | grep -q ExecCredential && [ $T = t ] &&
            echo '{"status": {"token": "x", "expirationTimestamp": "1970-01-01T00:00:00Z"}}'"#;
        assert_eq!(sh(script).await, Ok((true, Some(Timestamp::UNIX_EPOCH))));
        assert!(sh("echo no role >&2; exit 3").await.unwrap_err().ends_with("3: no role"));
        assert!(sh(r#"echo '{"status": {}}'"#).await.unwrap_err().contains("printed no ExecCredential"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_plugin_that_hangs_is_ended() {
        assert!(sh("sleep 600").await.unwrap_err().contains("no answer within 60s"));
    }
}
