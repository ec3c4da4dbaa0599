//! Reading what all objects have in common.

use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::core::{ClusterResourceScope, NamespaceResourceScope};
use kube::{Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub type Strings = BTreeMap<String, String>;

/// A kind that can be read, written and watched.
pub trait Object:
    Resource<DynamicType = (), Scope: Scope> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = (), Scope: Scope> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

pub trait Scope {
    /// An empty namespace stands for all.
    fn collection<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> kube::Api<K>;
}

impl Scope for ClusterResourceScope {
    fn collection<K: Resource<DynamicType = (), Scope = Self>>(client: Client, _: &str) -> kube::Api<K> {
        kube::Api::all(client)
    }
}

impl Scope for NamespaceResourceScope {
    fn collection<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> kube::Api<K> {
        if namespace.is_empty() { kube::Api::all(client) } else { kube::Api::namespaced(client, namespace) }
    }
}

/// The API leaves an empty string out.
pub fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

/// The API leaves an empty list out.
pub fn items<T>(field: &Option<Vec<T>>) -> &[T] {
    field.as_deref().unwrap_or_default()
}

pub fn kind<K: Object>() -> String {
    K::kind(&()).into()
}

pub fn name(object: &impl Resource) -> &str {
    text(&object.meta().name)
}

pub fn namespace(object: &impl Resource) -> &str {
    text(&object.meta().namespace)
}

pub fn uid(object: &impl Resource) -> &str {
    text(&object.meta().uid)
}

/// `NAMESPACE/NAME`, or the name alone.
pub fn title(object: &impl Resource) -> String {
    format!("{}/{}", namespace(object), name(object)).trim_start_matches('/').into()
}

pub fn label<'a>(object: &'a impl Resource, key: &str) -> Option<&'a str> {
    object.labels().get(key).map(String::as_str)
}

pub fn annotation<'a>(object: &'a impl Resource, key: &str) -> Option<&'a str> {
    object.annotations().get(key).map(String::as_str)
}

pub fn is_leaving(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn controller(object: &impl Resource) -> Option<&OwnerReference> {
    object.owner_references().iter().find(|it| it.controller == Some(true))
}

pub fn is_controlled_by(object: &impl Resource, owner: &impl Resource) -> bool {
    controller(object).is_some_and(|it| it.uid == uid(owner))
}

/// The `ownerReferences` of an object that this one controls.
pub fn owned_by(owner: &impl Object) -> Option<Vec<OwnerReference>> {
    owner.controller_owner_ref(&()).map(|it| vec![it])
}

/// The namespace may be empty.
pub fn metadata(namespace: &str, name: &str) -> ObjectMeta {
    let namespace = (!namespace.is_empty()).then(|| namespace.into());
    ObjectMeta { namespace, name: Some(name.into()), ..ObjectMeta::default() }
}

pub fn strings<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Option<Strings> {
    Some(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
}

/// The `status` of the node's condition `Ready`, or nothing.
pub fn readiness(node: &Node) -> &str {
    let mut all = node.status.iter().flat_map(|it| items(&it.conditions));
    all.find(|it| it.type_ == "Ready").map_or("", |it| &it.status)
}

pub fn internal_ip(node: &Node) -> Option<std::net::IpAddr> {
    node.status.iter().flat_map(|it| items(&it.addresses)).find(|it| it.type_ == "InternalIP")?.address.parse().ok()
}

/// Empty until it is scheduled.
pub fn node_of(pod: &Pod) -> &str {
    pod.spec.as_ref().map_or("", |it| text(&it.node_name))
}

/// Empty where the key is missing.
pub fn entry<'a>(map: &'a ConfigMap, key: &str) -> &'a str {
    map.data.as_ref().and_then(|it| it.get(key)).map_or("", String::as_str)
}
