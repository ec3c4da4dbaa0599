//! The status of a grid, a unit or a group, and the event that says why one is not accepted.

use serde_json::{Value, json};

use crate::api::{Api, Error, Kind, condition, of_type};
use crate::mirror::Mirror;

const ACCEPTED: &str = "Accepted";

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Fault {
    pub fn invalid(message: impl ToString) -> Self {
        Self { reason: "Invalid", message: message.to_string() }
    }

    pub fn conflict(message: String) -> Self {
        Self { reason: "Conflict", message }
    }
}

pub fn is_refused(object: &Value) -> bool {
    condition(object, ACCEPTED) == "False"
}

/// Writes `status`, with the condition added, unless the object has it already.
pub async fn show(
    api: &Api,
    (kind, mirror): (Kind, &Mirror),
    object: &Value,
    mut status: Value,
    fault: Option<&Fault>,
) -> Result<(), Error> {
    let old = of_type(&object["status"]["conditions"], ACCEPTED);
    let (word, reason, message) = fault.map_or(("True", ACCEPTED, ""), |it| ("False", it.reason, &it.message));
    let message = &message[..message.floor_char_boundary(1024)];
    let since = match old["status"] == word {
        true => old["lastTransitionTime"].clone(),
        false => format!("{:.0}", jiff::Timestamp::now()).into(),
    };
    status["conditions"] = json!([{
        "type": ACCEPTED, "status": word, "reason": reason, "message": message,
        "lastTransitionTime": since, "observedGeneration": object["metadata"]["generation"],
    }]);
    if status != object["status"] {
        let mut changed = object.clone();
        changed["status"] = status;
        mirror.note(api.replace_status(kind, changed).await?);
        if fault.is_some() && old["message"] != message {
            api.tell(kind, object, true, reason, message).await;
        }
    }
    Ok(())
}
