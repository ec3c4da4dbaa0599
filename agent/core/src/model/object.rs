//! The objects that pods refer to, and what the node knows of each.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::{PodUid, Protocol, Strings, api_enum, api_struct};

/// Names one thing that a pod needs from the cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    ConfigMap(Name),
    Secret(Name),
    Claim(Name),
    Volume(String),
    Attachment(String),
    CsiDriver(String),
    RuntimeClass(String),
    /// The Service `default/kubernetes`.
    ApiService,
    /// Every Service of a namespace.
    Services(String),
    Token(Box<TokenKey>),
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Object {
    Data(Data),
    Claim(Claim),
    Volume(Box<PersistentVolume>),
    Attachment(Attachment),
    CsiDriver(CsiDriver),
    RuntimeClass(RuntimeClass),
    Services(BTreeMap<String, Service>),
    Token(Bytes),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    /// The cluster could not be asked, for this reason.
    Unknown(String),
    /// The cluster says that there is no such object.
    Absent,
    Found(Object),
}

/// All that the node knows. A key with no entry has not been asked for yet.
#[derive(Debug, Default)]
pub struct Objects(pub BTreeMap<Key, Entry>);

/// Why an object cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lack {
    /// The first answer is on its way, so there is nothing to report yet.
    Awaited(String),
    Fault(String),
}

/// Content that may be secret: shared, base64 in JSON, and never shown by `Debug`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Bytes(pub Arc<[u8]>);

api_struct! {
    /// A ConfigMap or a Secret.
    #[derive(Serialize)]
    pub struct Data {
        pub values: BTreeMap<String, Bytes>,
        /// A ConfigMap's `binaryData`, which volumes see and variables do not.
        pub binary: BTreeMap<String, Bytes>,
    }

    #[derive(Serialize)]
    pub struct Claim { pub metadata: Identity, pub spec: ClaimSpec, pub status: ClaimStatus }

    #[derive(Serialize)]
    pub struct Identity { pub uid: String, pub deletion_timestamp: Option<Timestamp> }

    #[derive(Serialize)]
    pub struct ClaimSpec { pub volume_name: String }

    #[derive(Serialize)]
    pub struct ClaimStatus { pub phase: String }

    #[derive(Serialize)]
    pub struct PersistentVolume { pub spec: PersistentVolumeSpec }

    #[derive(Serialize)]
    pub struct PersistentVolumeSpec {
        pub csi: Option<CsiSource>,
        pub access_modes: Vec<AccessMode>,
        pub mount_options: Vec<String>,
        pub volume_mode: VolumeMode,
        pub claim_ref: Identity,
        /// Holds the source of a volume of any other kind.
        #[serde(flatten)]
        pub rest: BTreeMap<String, Value>,
    }

    #[derive(Serialize)]
    pub struct CsiSource {
        pub driver: String,
        pub volume_handle: String,
        pub read_only: bool,
        pub fs_type: String,
        pub volume_attributes: Strings,
        pub node_stage_secret_ref: Option<Name>,
        pub node_publish_secret_ref: Option<Name>,
    }

    #[derive(Serialize)]
    pub struct Attachment { pub metadata: Identity, pub status: AttachmentStatus }

    #[derive(Serialize)]
    pub struct AttachmentStatus { pub attached: bool, pub attachment_metadata: Strings, pub attach_error: Message }

    #[derive(Serialize)]
    pub struct Message { pub message: String }

    #[derive(Serialize)]
    pub struct CsiDriver { pub spec: CsiDriverSpec }

    #[derive(Serialize)]
    pub struct CsiDriverSpec {
        pub attach_required: Option<bool>,
        pub pod_info_on_mount: bool,
        pub fs_group_policy: FsGroupPolicy,
        pub requires_republish: bool,
        pub token_requests: Vec<Value>,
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
    pub struct ServicePort { pub name: String, pub port: u16, pub protocol: Protocol }
}

api_enum! {
    pub enum AccessMode { ReadWriteOnce, ReadOnlyMany, ReadWriteMany, ReadWriteOncePod }
    pub enum VolumeMode { Filesystem, Block }
    pub enum FsGroupPolicy { ReadWriteOnceWithFSType, File, None }
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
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
            Self::CsiDriver(name) => write!(f, "csidriver {name:?}"),
            Self::RuntimeClass(name) => write!(f, "runtimeclass {name:?}"),
            Self::ApiService => write!(f, "service \"kubernetes\""),
            Self::Services(namespace) => write!(f, "the services of namespace {namespace:?}"),
            Self::Token(it) => write!(f, "a token for serviceaccount {:?}", it.account),
        }
    }
}

impl Object {
    /// Reads the API's form of the object behind a key. The error never quotes the object's content.
    pub fn decode(key: &Key, value: &Value) -> Result<Self, String> {
        fn part<'a, T: Deserialize<'a> + Default>(value: &'a Value) -> Result<T, String> {
            if value.is_null() {
                return Ok(T::default());
            }
            serde_path_to_error::deserialize(value).map_err(|error| format!("cannot read its field {}", error.path()))
        }
        Ok(match key {
            Key::ConfigMap(_) => {
                let text = part::<Strings>(&value["data"])?.into_iter();
                let values = text.map(|(key, text)| (key, Bytes::from(text.as_str()))).collect();
                Self::Data(Data { values, binary: part(&value["binaryData"])? })
            }
            Key::Secret(_) => Self::Data(Data { values: part(&value["data"])?, ..Data::default() }),
            Key::Claim(_) => Self::Claim(part(value)?),
            Key::Volume(_) => Self::Volume(part(value)?),
            Key::Attachment(_) => Self::Attachment(part(value)?),
            Key::CsiDriver(_) => Self::CsiDriver(part(value)?),
            Key::RuntimeClass(_) => Self::RuntimeClass(part(value)?),
            Key::ApiService | Key::Services(_) => {
                Self::Services([(part(&value["metadata"]["name"])?, part(value)?)].into())
            }
            Key::Token(_) => Self::Token(part::<String>(&value["status"]["token"])?.as_str().into()),
        })
    }

    /// Whether an object that a node may not watch has reached the state that a pod waits for.
    pub fn is_settled(&self) -> bool {
        match self {
            Self::Claim(claim) => claim.status.phase == "Bound",
            Self::Attachment(it) => it.status.attached && it.metadata.deletion_timestamp.is_none(),
            _ => true,
        }
    }
}

impl Objects {
    /// The object, or `None` where the cluster says that there is none.
    pub fn optional(&self, key: &Key) -> Result<Option<&Object>, Lack> {
        match self.0.get(key) {
            None => Err(Lack::Awaited(format!("waiting for {key}"))),
            Some(Entry::Unknown(why)) => Err(Lack::Fault(format!("cannot get {key}: {why}"))),
            Some(Entry::Absent) => Ok(None),
            Some(Entry::Found(object)) => Ok(Some(object)),
        }
    }

    pub fn required(&self, key: &Key) -> Result<&Object, Lack> {
        self.optional(key)?.ok_or_else(|| Lack::Fault(format!("{key} not found")))
    }

    /// A ConfigMap or a Secret; `None` only where it is optional and absent.
    pub fn data(&self, key: &Key, optional: bool) -> Result<Option<&Data>, Lack> {
        match if optional { self.optional(key)? } else { Some(self.required(key)?) } {
            Some(Object::Data(data)) => Ok(Some(data)),
            Some(_) => Err(Lack::mismatch(key)),
            None => Ok(None),
        }
    }
}

impl Lack {
    /// The store holds another kind of object under this key.
    pub fn mismatch(key: &Key) -> Self {
        Self::Fault(format!("the stored copy of {key} is damaged"))
    }

    /// Puts the thing that needed the object in front of the cause.
    pub fn within(self, thing: &str) -> Self {
        match self {
            Self::Awaited(why) => Self::Awaited(format!("{thing}: {why}")),
            Self::Fault(why) => Self::Fault(format!("{thing}: {why}")),
        }
    }
}

impl From<String> for Lack {
    fn from(why: String) -> Self {
        Self::Fault(why)
    }
}

impl Bytes {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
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
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The API writes an empty value as null.
        let text = Option::<String>::deserialize(deserializer)?.unwrap_or_default();
        STANDARD.decode(text).map(|bytes| Self(bytes.into())).map_err(serde::de::Error::custom)
    }
}
