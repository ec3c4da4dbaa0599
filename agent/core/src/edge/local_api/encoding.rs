//! Objects and watch events in the API's two encodings. Only their metadata is read; the rest stays as it came.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::{Piece, proto};

/// Begins every protobuf answer.
const MAGIC: &[u8] = b"k8s\0";
/// On the bookmark that follows a watch's account of the present state.
const INITIAL_END: &str = "k8s.io/initial-events-end";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Protobuf,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Type {
    pub api_version: String,
    pub kind: String,
}

/// An object as a list holds it, with no envelope.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    /// `NAMESPACE/NAME`.
    pub name: String,
    /// Its `resourceVersion`; zero where that is not a number.
    pub version: u64,
    pub bytes: Piece,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Put,
    Deleted,
    Bookmark { ends_initial: bool },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub change: Change,
    pub of: Type,
    pub item: Item,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    name: String,
    namespace: String,
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Described<T> {
    metadata: T,
}

impl Encoding {
    /// From a `Content-Type`, or one range of an `Accept`.
    pub fn of(media: &str) -> Option<Self> {
        let essence = media.split(';').next()?.trim();
        [Self::Json, Self::Protobuf].into_iter().find(|it| it.media().eq_ignore_ascii_case(essence))
    }

    pub fn media(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf",
        }
    }

    pub fn watch_media(self) -> &'static str {
        match self {
            Self::Json => self.media(),
            Self::Protobuf => "application/vnd.kubernetes.protobuf;stream=watch",
        }
    }

    /// An answer's type, and its content without the envelope.
    pub fn open(self, answer: &[u8]) -> Option<(Type, &[u8])> {
        if self == Self::Json {
            return Some((serde_json::from_slice(answer).ok()?, answer));
        }
        let envelope = answer.strip_prefix(MAGIC)?;
        let of = proto::bytes(envelope, 1)?;
        Some((Type { api_version: proto::text(of, 1)?, kind: proto::text(of, 2)? }, proto::bytes(envelope, 2)?))
    }

    /// What stands before this many bytes of protobuf content.
    pub(super) fn envelope(of: &Type, length: usize) -> Vec<u8> {
        let of = [proto::nested(1, &of.api_version), proto::nested(2, &of.kind)].concat();
        [MAGIC, &proto::nested(1, of), &proto::head(2, length)].concat()
    }

    /// An item as an answer of its own. In JSON, the items of a built-in resource do not name their type.
    pub fn alone(self, of: &Type, item: &[u8]) -> Vec<u8> {
        match (self, item.strip_prefix(b"{")) {
            (Self::Protobuf, _) => [&Self::envelope(of, item.len()), item].concat(),
            (Self::Json, Some(rest)) if self.open(item).is_some_and(|(own, _)| own.kind.is_empty()) => {
                let start = format!(r#"{{"kind":{},"apiVersion":{},"#, json!(of.kind), json!(of.api_version));
                [start.as_bytes(), rest].concat()
            }
            (Self::Json, _) => item.to_vec(),
        }
    }

    pub fn item(self, bytes: &[u8]) -> Option<Item> {
        let (metadata, bytes) = match self {
            // A watch has an event on each line, and the API server indents what it gives to curl.
            Self::Json => (
                serde_json::from_slice::<Described<Metadata>>(bytes).ok()?.metadata,
                bytes.trim_ascii().iter().copied().filter(|byte| *byte != b'\n').collect(),
            ),
            Self::Protobuf => {
                let metadata = proto::bytes(bytes, 1)?;
                let text = |number| proto::text(metadata, number);
                let name = text(1)?;
                let namespace = text(3)?;
                let resource_version = text(6)?;
                (Metadata { name, namespace, resource_version, next: String::new() }, bytes.into())
            }
        };
        let name = format!("{}/{}", metadata.namespace, metadata.name);
        Some(Item { name, version: metadata.resource_version.parse().unwrap_or(0), bytes })
    }

    /// The length of the first event in a stream, once all of it is there. The search skips the first `seen` bytes.
    pub fn frame_length(self, stream: &[u8], seen: usize) -> Option<usize> {
        match self {
            Self::Json => stream.iter().skip(seen).position(|byte| *byte == b'\n').map(|at| seen + at + 1),
            Self::Protobuf => {
                (u32::from_be_bytes(*stream.first_chunk()?) as usize).checked_add(4).filter(|it| *it <= stream.len())
            }
        }
    }

    /// An event's word, such as `ADDED`, and its object's type and content.
    pub(super) fn parts(self, frame: &[u8]) -> Option<(String, Type, &[u8])> {
        let (word, object) = match self {
            Self::Json => {
                let parts: BTreeMap<&str, &RawValue> = serde_json::from_slice(frame).ok()?;
                (serde_json::from_str(parts.get("type")?.get()).ok()?, parts.get("object")?.get().as_bytes())
            }
            Self::Protobuf => (proto::text(frame.get(4..)?, 1)?, proto::bytes(proto::bytes(frame.get(4..)?, 2)?, 1)?),
        };
        self.open(object).map(|(of, content)| (word, of, content))
    }

    /// `None` for an error, which is the last that a watch says, and for what cannot be read.
    pub fn event(self, frame: &[u8]) -> Option<Event> {
        let (word, of, content) = self.parts(frame)?;
        let change = match word.as_str() {
            "ADDED" | "MODIFIED" => Change::Put,
            "DELETED" => Change::Deleted,
            "BOOKMARK" => Change::Bookmark { ends_initial: self.ends_initial(content).unwrap_or(false) },
            _ => return None,
        };
        Some(Event { change, of, item: self.item(content)? })
    }

    fn ends_initial(self, bookmark: &[u8]) -> Option<bool> {
        Some(match self {
            Self::Json => {
                let metadata = serde_json::from_slice::<Described<serde_json::Value>>(bookmark).ok()?.metadata;
                metadata["annotations"][INITIAL_END] == "true"
            }
            Self::Protobuf => (proto::fields(proto::bytes(bookmark, 1)?)?.iter())
                .any(|it| it.number == 12 && proto::bytes(it.content, 1) == Some(INITIAL_END.as_bytes())),
        })
    }

    /// One event of a watch. `word` is `ADDED` or the like.
    pub fn frame(self, word: &str, of: &Type, item: &[u8]) -> Piece {
        let object = self.alone(of, item);
        match self {
            Self::Json => [br#"{"type":""#, word.as_bytes(), br#"","object":"#, &object, b"}\n"].concat().into(),
            Self::Protobuf => {
                let event = [proto::nested(1, word), proto::nested(2, proto::nested(1, object))].concat();
                [&(event.len() as u32).to_be_bytes(), event.as_slice()].concat().into()
            }
        }
    }

    /// The event that ends a watch's account of the present state.
    pub fn initial_end(self, of: &Type, version: &str) -> Piece {
        let item = match self {
            Self::Json => json!({"metadata": {"resourceVersion": version, "annotations": {INITIAL_END: "true"}}})
                .to_string()
                .into_bytes(),
            Self::Protobuf => {
                let annotation = [proto::nested(1, INITIAL_END), proto::nested(2, "true")].concat();
                proto::nested(1, [proto::nested(6, version), proto::nested(12, annotation)].concat())
            }
        };
        self.frame("BOOKMARK", of, &item)
    }
}
