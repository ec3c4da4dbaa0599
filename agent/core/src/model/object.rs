//! The objects that pods refer to, and what the node knows of each.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use holdfast_formats::{Invalid, invalid};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::{
    AccessMode, Attachment, Claim, CsiDriver, FlexDriver, FsGroupPolicy, PersistentVolume, PodUid, Strings, api_struct,
};
use crate::blocker::{Blocker, Flaw};
use crate::hashed::Hashed;

/// Names one thing that a pod needs from the cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    ConfigMap(Name),
    Secret(Name),
    Claim(Name),
    Volume(String),
    Attachment(String),
    /// The entry of this name in the Node's `volumesAttached`.
    Attached(String),
    CsiDriver(String),
    /// What the program of this name on the node says of itself.
    FlexDriver(String),
    /// A pod has its own copy, since the claim may have been read before it was reserved for that pod.
    ResourceClaim(Name, PodUid),
    RuntimeClass(String),
    /// The Service `default/kubernetes`.
    ApiService,
    /// Every Service of a namespace.
    Services(String),
    Token(Box<TokenKey>),
    /// The ClusterTrustBundles that this field selector chooses.
    TrustBundles(String),
    PodCertificate(Box<CertificateKey>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

/// A service account token that is bound to one pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TokenKey {
    pub pod: Name,
    pub uid: PodUid,
    pub account: String,
    pub audience: String,
    pub seconds: i64,
}

/// A key and a certificate for one source of one of a pod's volumes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CertificateKey {
    pub pod: Name,
    pub uid: PodUid,
    pub account: String,
    pub volume: String,
    pub source: usize,
    pub signer: String,
    pub key_type: String,
    pub seconds: Option<i32>,
    pub annotations: Strings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Object {
    Data(Data),
    Claim(Box<Claim>),
    Volume(Box<PersistentVolume>),
    Attachment(Attachment),
    CsiDriver(CsiDriver),
    FlexDriver(FlexDriver),
    ResourceClaim(ResourceClaim),
    RuntimeClass(RuntimeClass),
    Services(BTreeMap<String, Service>),
    Token(Bytes),
    TrustBundles(BTreeMap<String, TrustBundle>),
    PodCertificate(PodCertificate),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    /// The cluster could not be asked, for this reason.
    Unknown(Blocker),
    /// The cluster says that there is no such object.
    Absent,
    Found(Object),
}

/// All that the node knows. A key with no entry has not been asked for yet.
#[derive(Debug, Default)]
pub struct Objects(pub BTreeMap<Key, Entry>);

/// Content that may be secret: shared, base64 in JSON, and never shown by `Debug`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Bytes(pub Hashed<[u8]>);

api_struct! {
    /// A ConfigMap or a Secret.
    #[derive(Serialize)]
    pub struct Data {
        pub values: BTreeMap<String, Bytes>,
        /// A ConfigMap's `binaryData`, which volumes see and variables do not.
        pub binary: BTreeMap<String, Bytes>,
        /// A Secret's, by which the records of pulled images know it.
        #[serde(skip_serializing_if = "String::is_empty")]
        pub uid: String,
    }

    #[derive(Serialize)]
    pub struct TrustBundle { pub labels: Strings, pub pem: String }

    /// Both are in PEM.
    #[derive(Serialize)]
    pub struct PodCertificate { pub key: Bytes, pub chain: Bytes, pub begin_refresh_at: Timestamp }

    /// As one pod sees it.
    #[derive(Serialize)]
    pub struct ResourceClaim {
        pub uid: String,
        pub is_owned: bool,
        /// Whether it is allocated, and reserved for the pod.
        pub is_reserved: bool,
        pub drivers: BTreeSet<String>,
    }

    #[derive(Serialize)]
    pub struct RuntimeClass { pub handler: String }

    #[derive(Serialize)]
    pub struct Service { pub spec: ServiceSpec }

    #[derive(Serialize)]
    pub struct ServiceSpec {
        #[serde(rename = "clusterIP")]
        pub cluster_ip: String,
        pub ports: Vec<ServicePort>,
    }

    #[derive(Serialize)]
    pub struct ServicePort { pub name: String, pub port: u16, pub protocol: String }
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl Key {
    /// Whether its object is sealed on the disk.
    pub fn is_secret(&self) -> bool {
        matches!(self, Self::Secret(_) | Self::Token(_) | Self::PodCertificate(_))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ConfigMap(it) => write!(f, "configmap {:?}", it.name),
            Self::Secret(it) => write!(f, "secret {:?}", it.name),
            Self::Claim(it) => write!(f, "persistentvolumeclaim {:?}", it.name),
            Self::Volume(name) => write!(f, "persistentvolume {name:?}"),
            Self::Attachment(name) => write!(f, "volumeattachment {name:?}"),
            Self::Attached(name) => write!(f, "the node's attached volume {name:?}"),
            Self::FlexDriver(name) => write!(f, "FlexVolume driver {name:?}"),
            Self::ResourceClaim(it, _) => write!(f, "resourceclaim {:?}", it.name),
            Self::CsiDriver(name) => write!(f, "csidriver {name:?}"),
            Self::RuntimeClass(name) => write!(f, "runtimeclass {name:?}"),
            Self::ApiService => write!(f, "service \"kubernetes\""),
            Self::Services(namespace) => write!(f, "the services of namespace {namespace:?}"),
            Self::Token(it) => write!(f, "a token for serviceaccount {:?}", it.account),
            Self::TrustBundles(selector) => write!(f, "a clustertrustbundle with {selector}"),
            Self::PodCertificate(it) => write!(f, "a certificate from signer {:?}", it.signer),
        }
    }
}

impl Object {
    /// Reads the API's form of the object behind a key. The error never quotes the object's content.
    pub fn decode(key: &Key, value: &Value) -> Result<Self, Invalid> {
        fn part<'a, T: Deserialize<'a> + Default>(value: &'a Value) -> Result<T, Invalid> {
            if value.is_null() {
                return Ok(T::default());
            }
            serde_path_to_error::deserialize(value).map_err(|error| invalid!("cannot read its field {}", error.path()))
        }
        fn items(value: &Value) -> impl Iterator<Item = &Value> {
            value.as_array().into_iter().flatten()
        }
        Ok(match key {
            Key::ConfigMap(_) => {
                let text = part::<Strings>(&value["data"])?.into_iter();
                let values = text.map(|(key, text)| (key, Bytes::from(text.as_str()))).collect();
                Self::Data(Data { values, binary: part(&value["binaryData"])?, ..Data::default() })
            }
            Key::Secret(_) => Self::Data(Data {
                values: part(&value["data"])?,
                uid: part(&value["metadata"]["uid"])?,
                ..Data::default()
            }),
            Key::Claim(_) => Self::Claim(part(value)?),
            Key::Volume(_) => Self::Volume(part(&with_fallback::<AccessMode>(value, "accessModes"))?),
            Key::Attachment(_) => Self::Attachment(part(value)?),
            Key::Attached(name) => {
                let entry = items(&value["status"]["volumesAttached"]).find(|it| it["name"] == **name);
                Self::Attachment(
                    entry.map(|it| part(&it["devicePath"])).transpose()?.map(Attachment::at).unwrap_or_default(),
                )
            }
            Key::CsiDriver(_) => Self::CsiDriver(part(&with_fallback::<FsGroupPolicy>(value, "fsGroupPolicy"))?),
            Key::FlexDriver(_) => Self::FlexDriver(part(&value["capabilities"])?),
            Key::ResourceClaim(_, pod) => {
                let metadata = &value["metadata"];
                let status = &value["status"];
                let is_pod = |it: &Value| it["uid"] == pod.as_str();
                let results = items(&status["allocation"]["devices"]["results"]);
                Self::ResourceClaim(ResourceClaim {
                    uid: part(&metadata["uid"])?,
                    is_owned: items(&metadata["ownerReferences"]).any(|it| is_pod(it) && it["controller"] == true),
                    is_reserved: status["allocation"].is_object() && items(&status["reservedFor"]).any(is_pod),
                    drivers: results.map(|it| part(&it["driver"])).collect::<Result<_, _>>()?,
                })
            }
            Key::RuntimeClass(_) => Self::RuntimeClass(part(value)?),
            Key::ApiService | Key::Services(_) => {
                Self::Services([(part(&value["metadata"]["name"])?, part(value)?)].into())
            }
            Key::Token(_) => Self::Token(part::<String>(&value["status"]["token"])?.as_str().into()),
            Key::TrustBundles(_) => {
                let metadata = &value["metadata"];
                let bundle =
                    TrustBundle { labels: part(&metadata["labels"])?, pem: part(&value["spec"]["trustBundle"])? };
                Self::TrustBundles([(part(&metadata["name"])?, bundle)].into())
            }
            // The request has no key, which never leaves the node.
            Key::PodCertificate(_) => Self::PodCertificate(PodCertificate {
                key: Bytes::default(),
                chain: part::<String>(&value["status"]["certificateChain"])?.as_str().into(),
                begin_refresh_at: part(&value["status"]["beginRefreshAt"])?,
            }),
        })
    }

    /// Whether an object that a node may not watch has reached the state that a pod waits for.
    pub fn is_settled(&self) -> bool {
        match self {
            Self::Claim(claim) => claim.status.phase == "Bound",
            Self::ResourceClaim(claim) => claim.is_reserved,
            Self::Attachment(it) => it.status.attached && it.metadata.deletion_timestamp.is_none(),
            _ => true,
        }
    }
}

/// The object with the default, which is the careful reading, in place of each value of this field of its spec that is
/// newer than the enum.
fn with_fallback<T: DeserializeOwned + Serialize + Default>(object: &Value, field: &str) -> Value {
    let mut object = object.clone();
    let values = match object.get_mut("spec").and_then(|spec| spec.get_mut(field)) {
        Some(Value::Array(all)) => Vec::from_iter(all),
        one => Vec::from_iter(one),
    };
    for value in values.into_iter().filter(|it| T::deserialize(&**it).is_err()) {
        *value = serde_json::json!(T::default());
    }
    object
}

impl Entry {
    /// For an object in the API's form.
    pub fn decode(key: &Key, value: &Value) -> Self {
        Object::decode(key, value).map_or_else(|why| Self::Unknown(why.into()), Self::Found)
    }

    /// What stands once `news` of one object has come. Under a key for a collection, the other members stay.
    pub fn after(self, news: Self, is_deleted: bool) -> Self {
        fn with<T>(mut all: BTreeMap<String, T>, one: BTreeMap<String, T>, is_deleted: bool) -> BTreeMap<String, T> {
            all.retain(|name, _| !one.contains_key(name));
            all.extend(one.into_iter().filter(|_| !is_deleted));
            all
        }
        use Object::{Services, TrustBundles};
        match (self, news) {
            (Self::Found(Services(all)), Self::Found(Services(one))) => {
                Self::Found(Services(with(all, one, is_deleted)))
            }
            (Self::Found(TrustBundles(all)), Self::Found(TrustBundles(one))) => {
                Self::Found(TrustBundles(with(all, one, is_deleted)))
            }
            // One member that cannot be read must not take the others with it.
            (all @ Self::Found(Services(_) | TrustBundles(_)), _) => all,
            _ if is_deleted => Self::Absent,
            (_, news) => news,
        }
    }
}

impl Objects {
    /// The object, or `None` where the cluster says that there is none.
    pub fn optional(&self, key: &Key) -> Result<Option<&Object>, Blocker> {
        match self.0.get(key) {
            None => Err(Blocker::object(key, Flaw::Unheard)),
            Some(Entry::Unknown(why)) => Err(Blocker::object(key, Flaw::Unreadable(Box::new(why.clone())))),
            Some(Entry::Absent) => Ok(None),
            Some(Entry::Found(object)) => Ok(Some(object)),
        }
    }

    pub fn required(&self, key: &Key) -> Result<&Object, Blocker> {
        self.optional(key)?.ok_or_else(|| Blocker::object(key, Flaw::Missing))
    }

    /// A ConfigMap or a Secret; `None` only where it is optional and absent.
    pub fn data(&self, key: &Key, optional: bool) -> Result<Option<&Data>, Blocker> {
        match if optional { self.optional(key)? } else { Some(self.required(key)?) } {
            Some(Object::Data(data)) => Ok(Some(data)),
            Some(_) => Err(Blocker::object(key, Flaw::Damaged)),
            None => Ok(None),
        }
    }
}

/// A Secret's values, for a use that takes only text. The error names the key, and never quotes its value.
pub fn texts(values: &BTreeMap<String, Bytes>) -> Result<Strings, Invalid> {
    let text = |(key, value): (&String, &Bytes)| Ok((key.clone(), value.text().ok_or_else(|| not_text(key))?.into()));
    values.iter().map(text).collect()
}

pub fn not_text(key: &str) -> Invalid {
    invalid!("key {key} holds binary data, and only UTF-8 text can be passed on")
}

impl Bytes {
    /// `None` for binary content, which no variable or field of text can carry.
    pub fn text(&self) -> Option<&str> {
        std::str::from_utf8(&self.0).ok()
    }
}

impl From<&str> for Bytes {
    fn from(text: &str) -> Self {
        Self(text.as_bytes().into())
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&holdfast_formats::base64::encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The API writes an empty value as null.
        let text = Option::<String>::deserialize(deserializer)?.unwrap_or_default();
        holdfast_formats::base64::decode(&text).map(|bytes| Self(bytes.into())).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::Node;
    use crate::pod::fixture::name;
    use holdfast_formats::novel::{novel_fields, novel_values};

    #[test]
    fn every_object_is_read_whatever_a_newer_api_server_adds_to_it() {
        let metadata = json!({"name": "a", "uid": "u", "ownerReferences": [{"uid": "u1", "controller": true}]});
        let source = json!({"driver": "d", "volumeHandle": "h", "nodeStageSecretRef": {"name": "s", "namespace": "n"}});
        let allocation = json!({"devices": {"results": [{"driver": "d"}]}});
        let samples = [
            (Key::ConfigMap(name("a")), json!({"data": {"k": "v"}})),
            (Key::Secret(name("a")), json!({"type": "Opaque", "data": {"k": "dg=="}})),
            (
                Key::Claim(name("a")),
                json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {}},
                    "status": {"phase": "Bound", "conditions": [{"type": "Resizing"}]}}),
            ),
            (
                Key::Volume("a".into()),
                json!({"spec": {"csi": source, "accessModes": ["ReadOnlyMany"], "claimRef": {}}}),
            ),
            (Key::Attachment("a".into()), json!({"status": {"attached": true, "attachError": {}}})),
            (
                Key::CsiDriver("a".into()),
                json!({"spec": {"fsGroupPolicy": "File", "volumeLifecycleModes": ["Persistent"], "tokenRequests": [{}]}}),
            ),
            (
                Key::ResourceClaim(name("a"), "u1".into()),
                json!({"status": {"allocation": allocation, "reservedFor": [{"uid": "u1"}]}}),
            ),
            (Key::RuntimeClass("a".into()), json!({"handler": "h", "overhead": {}})),
            (Key::ApiService, json!({"spec": {"type": "ClusterIP", "ports": [{"port": 1, "protocol": "TCP"}]}})),
            (Key::TrustBundles("a".into()), json!({"spec": {"trustBundle": "pem"}})),
        ];
        for (key, mut sample) in samples {
            sample["metadata"] = metadata.clone();
            let known = Object::decode(&key, &sample).unwrap();
            for (path, value) in novel_fields(&sample) {
                let mut read = Object::decode(&key, &value).unwrap();
                if let Object::Volume(it) = &mut read {
                    it.spec.rest.remove("novel");
                }
                assert_eq!(read, known, "{key}: {path}");
            }
            for (path, value) in novel_values(&sample) {
                assert!(Object::decode(&key, &value).is_ok(), "{key}: {path}");
            }
        }
        let node = json!({"metadata": metadata, "spec": {"taints": [{"key": "k", "effect": "NoExecute"}]},
            "status": {"addresses": [{"type": "InternalIP"}], "conditions": [{"type": "Ready", "status": "True"}]}});
        for (path, value) in novel_fields(&node).into_iter().chain(novel_values(&node)) {
            assert!(Node::deserialize(&value).is_ok(), "{path}");
        }
    }

    #[test]
    fn an_unknown_access_mode_is_taken_for_a_single_writers() {
        let volume = json!({"spec": {"accessModes": ["ReadOnlyMany", "Novel"]}});
        let Ok(Object::Volume(it)) = Object::decode(&Key::Volume("a".into()), &volume) else { panic!() };
        assert_eq!(it.spec.access_modes, [AccessMode::ReadOnlyMany, AccessMode::ReadWriteOnce]);
    }
}
