//! The status of a custom object, and the event that says why one is not accepted.

use std::borrow::Cow;

use holdfast_kube::{Api, Error};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::Resource;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::custom::{Checked, Custom, Opaque};
use crate::event::{self, Severity};
use crate::mirror::Mirror;

const ACCEPTED: &str = "Accepted";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status<T> {
    #[serde(flatten)]
    pub fields: T,
    #[serde(default)]
    conditions: Vec<Condition>,
}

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

impl<T> Status<T> {
    fn accepted(&self) -> Option<&Condition> {
        self.conditions.iter().find(|it| it.type_ == ACCEPTED)
    }

    pub fn is_refused(&self) -> bool {
        self.accepted().is_some_and(|it| it.status == "False")
    }
}

/// A release that adds a field then needs no new definition.
impl<T> JsonSchema for Status<T> {
    fn schema_name() -> Cow<'static, str> {
        Opaque::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Opaque::json_schema(generator)
    }
}

/// Writes the status, unless the object has it already. With no `fields`, those stay as they are.
pub async fn show<K: Custom<Status = Status<T>>, T: Clone + Default + PartialEq>(
    api: &Api,
    mirror: &Mirror<Checked<K>>,
    object: &Checked<K>,
    fields: Option<T>,
    fault: Option<&Fault>,
) -> Result<(), Error> {
    let old = object.status.as_ref().and_then(Status::accepted);
    let (word, reason, message) = fault.map_or(("True", ACCEPTED, ""), |it| ("False", it.reason, &it.message));
    let message = event::clipped(message);
    let since = old.filter(|it| it.status == word).map(|it| it.last_transition_time.clone());
    let condition = Condition {
        type_: ACCEPTED.into(),
        status: word.into(),
        reason: reason.into(),
        message: message.into(),
        last_transition_time: since.unwrap_or_else(|| Time(jiff::Timestamp::now())),
        observed_generation: object.metadata.generation,
    };
    let fields = fields.or_else(|| Some(object.status.as_ref()?.fields.clone())).unwrap_or_default();
    let status = Some(Status { fields, conditions: vec![condition] });
    if status != object.status {
        mirror.note(api.replace_status(&Checked { status, ..object.clone() }).await?);
        if fault.is_some() && old.is_none_or(|it| it.message != message) {
            event::tell(api, object.object_ref(&()), Severity::Warning, reason, message).await;
        }
    }
    Ok(())
}
