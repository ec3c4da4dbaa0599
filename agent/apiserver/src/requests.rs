//! Asking the cluster for credentials.

use holdfast_core::model::TokenKey;
use holdfast_formats::Invalid;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::watch::{Change, follow};
use super::{Api, Error, core_path};

/// Returns the TokenRequest as it was answered.
pub async fn token(api: &Api, token: &TokenKey) -> Result<Value, Error> {
    let path = core_path(&token.pod.namespace, "serviceaccounts", Some(&token.account)) + "/token";
    let spec = json!({
        "audiences": Vec::from_iter([&token.audience].into_iter().filter(|it| !it.is_empty())),
        "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": token.pod.name, "uid": token.uid},
        "expirationSeconds": token.seconds,
    });
    api.create(&path, &json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec})).await
}

/// Follows the one request that `selector` chooses, until `outcome` finds one in it.
pub async fn settled<T>(
    api: &Api,
    path: &str,
    selector: &str,
    outcome: fn(&Value) -> Option<Result<T, Invalid>>,
) -> Result<T, Invalid> {
    let (sender, mut outcomes) = mpsc::channel(1);
    let on = |change: Change<Option<Result<T, Invalid>>>| {
        let gone = Some(Err("it was deleted".into()));
        let outcome = match change {
            Change::Listed(mut all) => all.pop().unwrap_or(gone),
            Change::Put(outcome) => outcome,
            Change::Deleted(outcome) => outcome.or(gone),
            Change::Failed(Error::Refused(status, why)) if matches!(status.as_u16(), 401 | 403) => {
                Some(Err(why.into()))
            }
            Change::Failed(_) => None,
        };
        // Only the first counts.
        let _ = outcome.map(|outcome| sender.try_send(outcome));
    };
    tokio::select! {
        Some(outcome) = outcomes.recv() => outcome,
        never = follow(api, path, selector, |request| outcome(&request), on) => match never {},
    }
}
