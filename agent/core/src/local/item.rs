//! One applied object: its identity, and what the node makes of its manifest.

use std::fmt;
use std::sync::Arc;

use holdfast_formats::names::{is_label, is_subdomain};
use holdfast_formats::{Invalid, invalid};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::{Bytes, Data, Entry, Key, Name, Object, Origin, Pod, RuntimeClass};
use crate::pod::decode::drop_nulls;
use crate::pod::manifest::{Host, StaticPod, as_static};
use crate::volume::declared::Declaration;

/// What the API server allows one ConfigMap or Secret to hold.
const MAX_DATA: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Pod,
    ConfigMap,
    Secret,
    PersistentVolumeClaim,
    PersistentVolume,
    StorageClass,
    CSIDriver,
    RuntimeClass,
}

/// With its name in a manifest, and kubectl's short one.
const KINDS: [(Kind, &str, &str); 8] = [
    (Kind::Pod, "Pod", "po"),
    (Kind::ConfigMap, "ConfigMap", "cm"),
    (Kind::Secret, "Secret", "secret"),
    (Kind::PersistentVolumeClaim, "PersistentVolumeClaim", "pvc"),
    (Kind::PersistentVolume, "PersistentVolume", "pv"),
    (Kind::StorageClass, "StorageClass", "sc"),
    (Kind::CSIDriver, "CSIDriver", "csidriver"),
    (Kind::RuntimeClass, "RuntimeClass", "runtimeclass"),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub kind: Kind,
    /// With its suffix; empty for a kind that has none.
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a node has few, and most are declarations")]
pub enum Content {
    Pod(Arc<StaticPod>),
    Declared(Declaration),
}

#[derive(Clone, Debug)]
pub struct Item {
    pub id: Id,
    /// Of its manifest, whatever the spelling.
    pub hash: String,
    pub is_immutable: bool,
    /// Counts up in the order in which objects were first applied.
    pub seniority: u64,
    pub content: Content,
}

impl Kind {
    /// By any of the words that kubectl takes for it.
    pub fn typed(word: &str) -> Option<Self> {
        let word = word.to_lowercase();
        let fits = |name: &str| word.strip_prefix(&name.to_lowercase()).is_some_and(|it| matches!(it, "" | "s" | "es"));
        KINDS.iter().find(|(_, name, short)| fits(name) || word == *short).map(|(kind, ..)| *kind)
    }

    pub fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn has_namespace(self) -> bool {
        self <= Self::PersistentVolumeClaim
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind.word(), self.namespace, self.name)
    }
}

impl Id {
    /// `chosen` is the namespace that the command was given.
    pub fn of(document: &Value, chosen: Option<&str>) -> Result<Self, Invalid> {
        let Some(&(kind, ..)) = KINDS.iter().find(|(_, name, _)| document["kind"] == *name) else {
            let kinds = KINDS.map(|(_, name, _)| name).join(", ");
            return Err(invalid!("kind: found {}, and a node can keep only these: {kinds}", document["kind"]));
        };
        let meta = &document["metadata"];
        let name = meta["name"].as_str().ok_or("metadata.name: is required, as text")?;
        if !is_subdomain(name) {
            return Err("metadata.name: must be up to 253 lower-case letters, digits, '-' and '.'".into());
        }
        let written = match &meta["namespace"] {
            _ if !kind.has_namespace() => return Ok(Self { kind, namespace: String::new(), name: name.into() }),
            Value::Null => None,
            other => Some(other.as_str().ok_or("metadata.namespace: must be text")?).filter(|it| !it.is_empty()),
        };
        let namespace = match (written.map(super::plain), chosen.map(super::plain)) {
            (Some(own), Some(chosen)) if own != chosen => {
                return Err(invalid!("metadata.namespace: is {own:?}, and the command says {chosen:?}"));
            }
            (own, chosen) => own.or(chosen).unwrap_or("default"),
        };
        match is_label(namespace) {
            true => Ok(Self { kind, namespace: super::namespace(namespace), name: name.into() }),
            false => Err("metadata.namespace: must be up to 63 lower-case letters, digits and '-'".into()),
        }
    }

    /// From `NAME` or `NAMESPACE/NAME`.
    pub fn typed(kind: Kind, typed: &str, chosen: Option<&str>) -> Option<Self> {
        let (namespace, name) = typed.split_once('/').unwrap_or(("", typed));
        Self::of(&json!({"kind": kind, "metadata": {"name": name, "namespace": namespace}}), chosen).ok()
    }

    /// The manifest as it is kept: in its local namespace, and without what an API server had added to it.
    pub fn tidy(&self, mut document: Value) -> Value {
        drop_nulls(&mut document);
        let meta = &document["metadata"];
        document["metadata"] = json!({
            "name": self.name, "namespace": self.namespace, "labels": meta["labels"], "annotations": meta["annotations"],
        });
        document["status"] = Value::Null;
        drop_nulls(&mut document);
        document
    }

    /// What a pod asks the store for, to get this ConfigMap or Secret.
    pub fn data_key(&self) -> Key {
        let name = Name::new(&self.namespace, &self.name);
        if self.kind == Kind::Secret { Key::Secret(name) } else { Key::ConfigMap(name) }
    }
}

impl Item {
    pub fn pod(&self) -> Option<&Arc<Pod>> {
        if let Content::Pod(it) = &self.content { Some(&it.pod) } else { None }
    }
}

impl Content {
    /// Reads a manifest from [`Id::tidy`]. `uid` is for a pod. No error quotes a Secret's content.
    pub fn read(id: &Id, mut document: Value, uid: &str, node: &str) -> Result<Self, Invalid> {
        let found = |key, object| Ok(Self::Declared(Declaration::Object(key, Entry::Found(object))));
        match id.kind {
            Kind::Pod => {
                if let Some(other) = document["spec"]["nodeName"].as_str().filter(|it| !it.is_empty() && *it != node) {
                    return Err(invalid!("spec.nodeName: is {other:?}, and this node is {node:?}"));
                }
                document["metadata"]["uid"] = uid.into();
                as_static(document, Origin::Local, Host::clustered(node)).map(|it| Self::Pod(Arc::new(it)))
            }
            Kind::ConfigMap | Kind::Secret => found(id.data_key(), Object::Data(data(id.kind, &document)?)),
            Kind::RuntimeClass => {
                only(&document, &["handler"])?;
                let handler = document["handler"].as_str().filter(|it| is_label(it));
                let handler = handler.ok_or("handler: must name a handler of the runtime")?.into();
                found(Key::RuntimeClass(super::name(&id.name)), Object::RuntimeClass(RuntimeClass { handler }))
            }
            _ => storage(id, document).map(Self::Declared),
        }
    }
}

/// A misspelt field would else leave an object empty, with no word said.
fn only(document: &Value, own: &[&str]) -> Result<(), Invalid> {
    let is_known = |field: &str| own.contains(&field) || ["apiVersion", "kind", "metadata"].contains(&field);
    let mut fields = document.as_object().into_iter().flatten();
    fields
        .find(|(field, _)| !is_known(field))
        .map_or(Ok(()), |(it, _)| Err(invalid!("{it}: this field is not supported")))
}

fn data(kind: Kind, document: &Value) -> Result<Data, Invalid> {
    let field = |field: &str, is_encoded: bool| {
        let members = match &document[field] {
            Value::Null => None,
            other => Some(other.as_object().ok_or(invalid!("{field}: must be a mapping"))?),
        };
        let entry = |(key, value): (&String, &Value)| {
            let is_plain = key.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
            if !is_plain || !(1..=253).contains(&key.len()) || key == "." || key.starts_with("..") {
                return Err(invalid!("{field}: the key {key:?} must be up to 253 letters, digits, '-', '_' and '.'"));
            }
            let text = value.as_str().ok_or(invalid!("{field}.{key}: must be text; put it in quotes"))?;
            // `base64` breaks its lines, and the API server passes over that.
            let decoded = || Bytes::deserialize(json!(text.replace(['\r', '\n'], "")));
            let bytes = if is_encoded { decoded() } else { Ok(text.into()) };
            Ok((key.clone(), bytes.map_err(|_| invalid!("{field}.{key}: is not base64"))?))
        };
        members.into_iter().flatten().map(entry).collect::<Result<Vec<_>, Invalid>>()
    };
    let (values, binary) = if kind == Kind::Secret {
        only(document, &["data", "stringData", "type", "immutable"])?;
        ([field("data", true)?, field("stringData", false)?].concat(), Vec::new())
    } else {
        only(document, &["data", "binaryData", "immutable"])?;
        (field("data", false)?, field("binaryData", true)?)
    };
    let data = Data { values: values.into_iter().collect(), binary: binary.into_iter().collect(), ..Data::default() };
    if let Some(key) = data.binary.keys().find(|it| data.values.contains_key(*it)) {
        return Err(invalid!("binaryData.{key}: is in data too"));
    }
    match data.values.values().chain(data.binary.values()).map(|it| it.0.len()).sum::<usize>() {
        size if size > MAX_DATA => Err(invalid!("holds {size} bytes, and the limit is {MAX_DATA}")),
        _ => Ok(data),
    }
}

/// Whatever a volume refers to in a namespace is local too.
fn confine(value: &mut Value) {
    for (field, member) in value.as_object_mut().into_iter().flatten() {
        let is_reference = field == "claimRef" || field.to_lowercase().ends_with("secretref");
        match member["namespace"].as_str().filter(|it| !it.is_empty()).map(super::namespace) {
            Some(namespace) if is_reference => member["namespace"] = namespace.into(),
            None if is_reference && member.is_object() => member["namespace"] = super::namespace("default").into(),
            _ => confine(member),
        }
    }
}

fn storage(id: &Id, mut document: Value) -> Result<Declaration, Invalid> {
    document.get_mut("spec").into_iter().for_each(confine);
    let mut declaration = Declaration::read_unnamed(document).ok_or("kind: is not one of storage")??;
    match &mut declaration {
        Declaration::Claim(_, terms) if !terms.volume_name.is_empty() => {
            terms.volume_name = super::name(&terms.volume_name);
        }
        Declaration::Driver(_, it) if !it.spec.token_requests.is_empty() => {
            return Err("spec.tokenRequests: this field needs a control plane".into());
        }
        Declaration::Volume(name, ..) | Declaration::Driver(name, _) => *name = super::name(&id.name),
        _ => {}
    }
    Ok(declaration)
}
