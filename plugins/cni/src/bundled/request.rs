//! What every bundled plugin is told, and the names that it derives from that.

use sha2::{Digest, Sha512};

use super::fields::{Fields, Ignored};
use super::outcome::Outcome;
use crate::config::is_identifier;
use crate::error::{BAD_CONFIG, BAD_ENVIRONMENT, Error};
use crate::invoke::Invocation;
use crate::json::Object;
use crate::kernel::link::Mac;
use crate::kernel::namespace::Namespace;
use crate::record::Key;
use crate::version::Version;

const VALID_ATTACHMENTS: [&str; 2] = ["cni.dev/valid-attachments", "cni.dev/attachments"];
/// Fields that the runtime reads or writes. A file of one plugin holds those of a list too.
const PROTOCOL: [&str; 12] = [
    "cniVersion",
    "cniVersions",
    "name",
    "type",
    "capabilities",
    "args",
    "runtimeConfig",
    "prevResult",
    "disableCheck",
    "disableGC",
    "loadOnlyInlinedPlugins",
    "pluginTimeoutSeconds",
];

pub struct Request<'a> {
    pub call: Invocation<'a>,
    pub input: &'a Object,
    pub network: String,
    pub version: Version,
    pub ignored: Ignored,
}

impl<'a> Request<'a> {
    pub fn new(call: Invocation<'a>, input: &'a Object) -> Result<Self, Error> {
        let mut top = Fields::top(input);
        let version = top.parsed::<String>("cniVersion")?.map_or(Ok(Version::V0_1_0), |text| text.parse())?;
        let network: String = top.required("name")?;
        if !is_identifier(&network) {
            return Err(top.bad("name", format!("{network:?} is not a valid name for a network")));
        }
        Ok(Request { call, input, network, version, ignored: Ignored::default() })
    }

    pub fn key(&self) -> Result<Key, Error> {
        Key::new(self.call.container_id, self.call.ifname)
    }

    pub fn namespace(&self) -> Result<Namespace, Error> {
        Namespace::open(self.call.netns)
    }

    /// The plugin's own fields.
    pub fn fields(&self) -> Fields<'a> {
        let mut top = Fields::noting(self.input, &self.ignored);
        top.skip(&PROTOCOL);
        top.skip(&VALID_ATTACHMENTS);
        top
    }

    /// A plugin and its IPAM plugin share this, so each passes over what it does not know.
    pub fn runtime_config(&self) -> Result<Fields<'a>, Error> {
        Fields::top(self.input).section("runtimeConfig")
    }

    /// `args.cni`, in which the conventions let a plugin pass over what it does not know.
    pub fn conventional_args(&self) -> Result<Fields<'a>, Error> {
        Fields::top(self.input).section("args")?.section("cni")
    }

    /// A value in `CNI_ARGS`.
    pub fn argument(&self, name: &str) -> Option<&'a str> {
        let pairs = self.call.args.rsplit(';').filter_map(|pair| pair.split_once('='));
        pairs.filter(|(key, value)| *key == name && !value.is_empty()).map(|(_, value)| value).next()
    }

    pub fn mac_argument(&self) -> Result<Option<Mac>, Error> {
        let bad = |text, cause| Error::new(BAD_ENVIRONMENT, format!("CNI_ARGS: MAC: {text:?}: {cause}"));
        self.argument("MAC").map(|text| text.parse().map_err(|cause| bad(text, cause))).transpose()
    }

    pub fn previous_if_any(&self) -> Result<Option<Outcome>, Error> {
        let given = self.input.get("prevResult").filter(|result| !result.is_null());
        given.map(|it| Outcome::read(it.clone(), self.version).map_err(|error| error.within("prevResult"))).transpose()
    }

    pub fn previous(&self) -> Result<Outcome, Error> {
        let missing = || Error::new(BAD_CONFIG, "prevResult: missing; this needs the result of an earlier ADD");
        self.previous_if_any()?.ok_or_else(missing)
    }

    pub fn valid_attachments(&self) -> Result<Vec<Key>, Error> {
        let mut top = Fields::top(self.input);
        let [name, older] = VALID_ATTACHMENTS;
        Ok(top.optional(name)?.or(top.optional(older)?).unwrap_or_default())
    }

    /// Labels a kernel object with its network and attachment, in a length that any of them has room for.
    pub fn label_of(&self, key: &Key) -> String {
        format!("{} {} {:.64}", digest(&self.network, 16), digest(&key.to_string(), 16), key.container_id)
    }

    pub fn label(&self) -> Result<String, Error> {
        Ok(self.label_of(&self.key()?))
    }

    /// Whether a label is of this network, and of none of its valid attachments.
    pub fn is_garbage(&self, valid: &[Key]) -> impl Fn(&str) -> bool {
        let network = digest(&self.network, 16);
        let kept = Vec::from_iter(valid.iter().map(|it| self.label_of(it)));
        move |label| label.starts_with(&network) && !kept.iter().any(|it| it == label)
    }

    /// The name that the reference plugins give to a sandbox's chain or device.
    pub fn reference_name(&self, container_id: &str, prefix: &str, length: usize) -> String {
        let whole = format!("{}{container_id}", self.network);
        format!("{prefix}{}", digest(&whole, length.saturating_sub(prefix.len())))
    }
}

/// The first hexadecimal digits of a SHA-512.
pub fn digest(text: &str, digits: usize) -> String {
    let nibbles = Sha512::digest(text).into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16)).take(digits).collect()
}
