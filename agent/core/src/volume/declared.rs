//! The claims, volumes, classes and drivers that a standalone node's manifests declare, or that were applied on any node.
//! The node binds them itself.

use std::collections::BTreeMap;

use holdfast_formats::names::is_subdomain;
use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, invalid, sha256_hex};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::backing::Backing;
use crate::blocker::Blocker;
use crate::local;
use crate::model::{
    AccessMode, Claim, CsiDriver, Entry, Key, Name, Object, PersistentVolume, Strings, VolumeMode, api_struct,
};

const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
/// Parameters under this name are for whoever provisions, and not for the driver.
const RESERVED: &str = "csi.storage.k8s.io/";

#[derive(Clone, Debug, PartialEq)]
pub enum Declaration {
    Claim(Name, Terms),
    /// With the claim that it names itself.
    Volume(String, Box<PersistentVolume>, Option<Name>),
    Class(Class),
    Driver(String, CsiDriver),
    /// A local ConfigMap, Secret or RuntimeClass.
    Object(Key, Entry),
}

api_struct! {
    pub struct Terms {
        pub volume_name: String,
        pub storage_class_name: Option<String>,
        pub access_modes: Vec<AccessMode>,
        pub volume_mode: VolumeMode,
        pub resources: crate::model::ClaimResources,
    }

    pub struct Class { pub metadata: Head, pub provisioner: String, pub parameters: Strings, pub mount_options: Vec<String> }

    pub struct Head { pub name: String, pub namespace: String, pub annotations: Strings }
}

/// A volume that a driver must make for a claim.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// The same for the same claim, so that asking again finds the same data.
    pub name: String,
    pub claim: Name,
    pub terms: Terms,
    pub class: Class,
}

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "it is returned, and never stored")]
pub enum Answer {
    Known(Entry),
    Make(Box<Order>),
}

fn part<'a, T: Deserialize<'a>>(value: &'a Value, at: &str) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let place = format!("{at}{}", error.path());
        let cause = if value.is_null() { "is required".into() } else { error.inner().to_string() };
        invalid!("{}: {cause}", place.trim_end_matches('.'))
    })
}

impl Head {
    fn in_namespace(&self) -> Name {
        Name::new(if self.namespace.is_empty() { "default" } else { &self.namespace }, &self.name)
    }
}

impl Declaration {
    pub const KINDS: [&str; 4] = ["PersistentVolumeClaim", "PersistentVolume", "StorageClass", "CSIDriver"];

    /// `None` for a document of any other kind.
    pub fn read(document: &Value) -> Option<Result<Self, Invalid>> {
        let kind = document["kind"].as_str().filter(|it| Self::KINDS.contains(it))?;
        let read = Self::read_unnamed(document.clone())?;
        Some(read.map_err(|why| why.at(format!("{kind} {}", document["metadata"]["name"]))))
    }

    /// The same, with an error that leaves it to the caller to name the object.
    pub fn read_unnamed(mut document: Value) -> Option<Result<Self, Invalid>> {
        crate::pod::decode::drop_nulls(&mut document);
        let kind = document["kind"].as_str().filter(|it| Self::KINDS.contains(it))?;
        Some(Self::of_kind(kind, &document))
    }

    fn of_kind(kind: &str, document: &Value) -> Result<Self, Invalid> {
        let head: Head = part(&document["metadata"], "metadata.")?;
        let spec = &document["spec"];
        if !is_subdomain(&head.name) {
            return Err("metadata.name: must be up to 253 lower-case letters, digits, '-' and '.'".into());
        }
        Ok(match kind {
            "PersistentVolumeClaim" => {
                match ["selector", "dataSource", "dataSourceRef"].iter().find(|it| !spec[it].is_null()) {
                    Some(field) => return Err(invalid!("spec.{field}: this field needs a control plane")),
                    None => Self::Claim(head.in_namespace(), part(spec, "spec.")?),
                }
            }
            "PersistentVolume" => {
                let volume: Box<PersistentVolume> = part(document, "")?;
                Backing::persistent(&volume.spec)?;
                let claim: Option<Head> = part(&spec["claimRef"], "spec.claimRef.")?;
                Self::Volume(head.name, volume, claim.map(|it| it.in_namespace()))
            }
            "StorageClass" => Self::Class(part(document, "")?),
            _ => Self::Driver(head.name, part(document, "")?),
        })
    }
}

fn made_name(claim: &Name) -> String {
    let hash = &sha256_hex(uid(claim).as_bytes())[..32];
    if local::is_namespace(&claim.namespace) { local::name(hash) } else { format!("local-{hash}") }
}

fn uid(claim: &Name) -> String {
    format!("{}/{}", claim.namespace, claim.name)
}

/// What the node has decided before. It is kept for good, so that no edit of a manifest parts a claim from its data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// The volumes that drivers have made, by name, in the API's form.
    pub made: BTreeMap<String, Value>,
    /// By the claim's UID, the name of the volume that it was last used with.
    pub bound: BTreeMap<String, String>,
}

/// Of two declarations with one name, the first counts.
pub struct Declared<'a>(pub &'a [Declaration], pub &'a History);

impl Declared<'_> {
    fn claims(&self) -> impl Iterator<Item = (&Name, &Terms)> {
        self.0.iter().filter_map(|it| if let Declaration::Claim(name, terms) = it { Some((name, terms)) } else { None })
    }

    /// The name of a claim's volume: the one that it names, the one that it had, one that names it, or one that is made for it.
    fn volume_of(&self, claim: &Name, terms: &Terms) -> String {
        let reserved = self.0.iter().find_map(|it| match it {
            Declaration::Volume(name, _, Some(owner)) if owner == claim => Some(name.clone()),
            _ => None,
        });
        let named = Some(terms.volume_name.clone()).filter(|it| !it.is_empty());
        named.or(self.1.bound.get(&uid(claim)).cloned()).or(reserved).unwrap_or_else(|| made_name(claim))
    }

    /// Of the claims that lead to a volume, the one that has used it, or else the first.
    fn user_of(&self, volume: &str) -> Option<(&Name, &Terms)> {
        let rivals = self.claims().filter(|(name, terms)| self.volume_of(name, terms) == volume);
        rivals.min_by_key(|(name, _)| self.1.bound.get(&uid(name)).is_none_or(|it| it != volume))
    }

    /// Whether the claim with this UID leads to this volume.
    pub fn joins(&self, claim: &str, volume: &str) -> bool {
        self.claims().any(|(name, terms)| uid(name) == claim && self.volume_of(name, terms) == volume)
    }

    fn order(&self, name: &str, claim: &Name, terms: &Terms) -> Answer {
        let is_meant = |class: &Class| match &terms.storage_class_name {
            Some(name) => class.metadata.name == *name,
            None => class.metadata.annotations.get(DEFAULT_CLASS).is_some_and(|it| it == "true"),
        };
        let class = self
            .0
            .iter()
            .find_map(|it| if let Declaration::Class(it) = it { Some(it).filter(|it| is_meant(it)) } else { None });
        match class {
            _ if name != made_name(claim) => Answer::Known(Entry::Absent),
            Some(class) => Answer::Make(
                Order { name: name.into(), claim: claim.clone(), terms: terms.clone(), class: class.clone() }.into(),
            ),
            None => Answer::Known(Entry::Unknown(Blocker::Spec(invalid!(
                "claim {:?} needs a volumeName, or a storageClassName that a manifest declares",
                claim.name
            )))),
        }
    }

    pub fn answer(&self, key: &Key) -> Answer {
        let found = match key {
            Key::Claim(wanted) => self.claims().find(|(name, _)| *name == wanted).map(|(name, terms)| {
                let mut claim = Claim::default();
                (claim.metadata.uid, claim.spec.volume_name) = (uid(name), self.volume_of(name, terms));
                claim.status.phase = "Bound".into();
                Object::Claim(claim.into())
            }),
            Key::Volume(wanted) => {
                let claim = self.user_of(wanted);
                let volume = self.0.iter().find_map(|it| match it {
                    Declaration::Volume(name, volume, owner) if name == wanted => Some((volume.clone(), owner)),
                    _ => None,
                });
                match (volume, claim) {
                    (Some((mut volume, owner)), claim) => {
                        volume.spec.claim_ref.uid =
                            owner.as_ref().or(claim.map(|(name, _)| name)).map(uid).unwrap_or_default();
                        Some(Object::Volume(volume))
                    }
                    (None, Some((name, terms))) => match self.1.made.get(wanted) {
                        Some(volume) => Object::decode(key, volume).ok(),
                        None => return self.order(wanted, name, terms),
                    },
                    (None, None) => None,
                }
            }
            Key::CsiDriver(wanted) => self.0.iter().find_map(|it| match it {
                Declaration::Driver(name, driver) if name == wanted => Some(Object::CsiDriver(driver.clone())),
                _ => None,
            }),
            _ => {
                let entry = self.0.iter().find_map(|it| match it {
                    Declaration::Object(own, entry) if own == key => Some(entry.clone()),
                    _ => None,
                });
                return Answer::Known(entry.unwrap_or(Entry::Absent));
            }
        };
        Answer::Known(found.map_or(Entry::Absent, Entry::Found))
    }
}

impl Order {
    pub fn size(&self) -> Option<Quantity> {
        self.terms.resources.requests.get("storage").copied()
    }

    pub fn fs_type(&self) -> &str {
        self.class.parameters.get(&format!("{RESERVED}fstype")).map_or("", String::as_str)
    }

    pub fn parameters(&self) -> Strings {
        self.class.parameters.clone().into_iter().filter(|(key, _)| !key.starts_with(RESERVED)).collect()
    }

    /// The PersistentVolume, in the API's form, for what the driver has made.
    pub fn fulfilled(&self, handle: &str, attributes: &Strings) -> Value {
        let csi = json!({"driver": self.class.provisioner, "volumeHandle": handle, "fsType": self.fs_type(), "volumeAttributes": attributes});
        json!({"spec": {
            "csi": csi,
            "accessModes": self.terms.access_modes,
            "volumeMode": self.terms.volume_mode,
            "mountOptions": self.class.mount_options,
            "claimRef": {"uid": uid(&self.claim)},
        }})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declare(kind: &str, name: &str, mut fields: Value) -> Result<Declaration, Invalid> {
        (fields["kind"], fields["metadata"]["name"]) = (kind.into(), name.into());
        Declaration::read(&fields).unwrap()
    }

    #[test]
    fn a_claim_is_bound_by_its_own_word_then_by_a_volumes_and_else_is_ordered() {
        let claim = |name, spec| declare("PersistentVolumeClaim", name, json!({"spec": spec})).unwrap();
        let volume = |name, owner| {
            declare("PersistentVolume", name, json!({"spec": {"local": {"path": "/d"}, "claimRef": owner}})).unwrap()
        };
        let all = [
            claim("first", json!({"volumeName": "free"})),
            claim("second", json!({"volumeName": "free"})),
            claim("thief", json!({"volumeName": "kept"})),
            claim("owner", json!({})),
            claim("new", json!({"storageClassName": "fast"})),
            claim("lost", json!({})),
            volume("free", Value::Null),
            volume("kept", json!({"name": "owner"})),
            declare("StorageClass", "fast", json!({"provisioner": "d.example"})).unwrap(),
        ];
        let follow = |name, history: &History| {
            let Answer::Known(Entry::Found(Object::Claim(claim))) =
                Declared(&all, history).answer(&Key::Claim(Name::new("default", name)))
            else {
                panic!()
            };
            match Declared(&all, history).answer(&Key::Volume(claim.spec.volume_name.clone())) {
                Answer::Known(Entry::Found(Object::Volume(it))) if it.spec.claim_ref.uid == claim.metadata.uid => {
                    claim.spec.volume_name
                }
                Answer::Known(Entry::Found(_)) => "another's".into(),
                Answer::Known(_) => "none".into(),
                Answer::Make(order) => order.class.provisioner,
            }
        };
        let found = ["first", "second", "thief", "owner", "new", "lost"].map(|it| follow(it, &History::default()));
        assert_eq!(found, ["free", "another's", "another's", "kept", "d.example", "none"]);

        // A volume whose manifest has gone is waited for, and one that was made needs its class no more.
        let own = made_name(&Name::new("default", "lost"));
        let made = [(own.clone(), json!({"spec": {"claimRef": {"uid": "default/lost"}}}))].into();
        let history = History { made, bound: [("default/new".into(), "gone".into())].into() };
        assert_eq!(["new", "lost"].map(|it| follow(it, &history)), ["none", &own]);
        let history = History { bound: [("default/second".into(), "free".into())].into(), ..History::default() };
        assert_eq!(["first", "second"].map(|it| follow(it, &history)), ["another's", "free"]);
    }

    #[test]
    fn a_declaration_that_cannot_be_served_names_its_field() {
        let refusal = |kind, name, spec| declare(kind, name, json!({"spec": spec})).unwrap_err();
        assert!(refusal("PersistentVolume", "../v", json!({})).to_string().contains("metadata.name"));
        assert!(refusal("PersistentVolume", "v", json!({"rbd": {}})).to_string().contains("of kind rbd"));
        assert!(
            refusal("PersistentVolume", "v", json!({"local": {"path": "d"}})).to_string().contains("spec.local.path")
        );
        assert!(
            refusal("PersistentVolumeClaim", "c", json!({"dataSource": {}})).to_string().contains("spec.dataSource")
        );
        assert!(
            refusal("PersistentVolumeClaim", "c", json!({"volumeMode": "Raw"})).to_string().contains("spec.volumeMode")
        );
        assert_eq!(
            refusal("PersistentVolumeClaim", "c", Value::Null),
            "PersistentVolumeClaim \"c\": spec: is required".into()
        );
    }
}
