//! Events about objects.

use holdfast_kube::{Api, text};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};

/// The most bytes of a message that are kept, in an event or a condition.
const MAX_MESSAGE: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Severity {
    Normal,
    Warning,
}

pub(crate) fn clipped(message: &str) -> &str {
    &message[..message.floor_char_boundary(MAX_MESSAGE)]
}

/// One that cannot be written is only logged.
pub async fn tell(api: &Api, about: ObjectReference, severity: Severity, reason: &str, message: &str) {
    let message = clipped(message);
    let title = Vec::from_iter(about.namespace.iter().chain(&about.name).map(String::as_str)).join("/");
    tracing::info!("{} {title}: {reason}: {}", text(&about.kind), message.replace(char::is_control, " "));
    let source = EventSource { component: Some(crate::program::name().into()), host: None };
    let event = Event {
        type_: Some(format!("{severity:?}")),
        reason: Some(reason.into()),
        message: Some(message.into()),
        ..Event::default()
    };
    if let Err(error) = api.record(about, source, event).await {
        tracing::warn!("cannot record an event: {error}");
    }
}
