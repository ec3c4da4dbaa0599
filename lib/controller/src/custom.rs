//! Custom resources: their definitions, which are derived from their types, and their objects, which may not fit them.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use holdfast_formats::{Invalid, invalid};
use holdfast_kube::Object;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::object::{HasSpec, HasStatus};
use kube::{CustomResourceExt, Resource};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

pub trait Custom:
    Object
    + CustomResourceExt
    + HasSpec<Spec: Clone + DeserializeOwned + Send + Sync>
    + HasStatus<Status: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync>
{
}

impl<K> Custom for K where
    K: Object
        + CustomResourceExt
        + HasSpec<Spec: Clone + DeserializeOwned + Send + Sync>
        + HasStatus<Status: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync>
{
}

/// An object as the cluster has it. The definition that is installed may be another project's, or check nothing, and one
/// object that does not fit its type must not end the watch of the others.
#[derive(Clone)]
pub struct Checked<K: Custom> {
    pub metadata: ObjectMeta,
    pub spec: Result<K::Spec, Invalid>,
    /// The spec, word for word.
    pub written: Value,
    /// `None` too where another controller has left one of another form.
    pub status: Option<K::Status>,
}

/// An object of any kind, with its spec as it is written. It is for a spec that is passed on, whose fields may be newer
/// than our types, or misspelt, which the API server must see to refuse them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unchecked<K> {
    #[serde(default)]
    pub metadata: ObjectMeta,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub spec: Value,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub status: Value,
    #[serde(skip)]
    kind: PhantomData<K>,
}

/// An object whose fields the API server neither checks nor drops.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Opaque(pub Map<String, Value>);

/// Reads the value of `field`. A null counts as nothing, and the error names where it is.
pub fn read<T: DeserializeOwned>(field: &str, value: &Value) -> Result<T, Invalid> {
    let value = if value.is_null() { json!({}) } else { without_nulls(value) };
    serde_path_to_error::deserialize(value)
        .map_err(|error| invalid!("{}: {}", format!("{field}.{}", error.path()).trim_matches('.'), error.inner()))
}

fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(all) => {
            all.iter().filter(|it| !it.1.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
        }
        Value::Array(all) => all.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

/// An object with no spec is taken, and has an age in `kubectl get`.
pub fn definition<K: Custom>() -> CustomResourceDefinition {
    let mut definition = K::crd();
    for version in &mut definition.spec.versions {
        for root in version.schema.iter_mut().flat_map(|it| &mut it.open_api_v3_schema) {
            root.required = None;
            drop_nulls(root);
        }
        version.additional_printer_columns.get_or_insert_default().push(CustomResourceColumnDefinition {
            name: "Age".into(),
            type_: "date".into(),
            json_path: ".metadata.creationTimestamp".into(),
            ..Default::default()
        });
    }
    definition
}

/// Has the API server drop a null, or put the default in its place, where it would store it.
fn drop_nulls(schema: &mut JSONSchemaProps) {
    schema.nullable = None;
    schema.properties.iter_mut().flat_map(|it| it.values_mut()).for_each(drop_nulls);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        drop_nulls(item);
    }
}

pub fn bundle(all: &[CustomResourceDefinition]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": all})
}

impl JsonSchema for Opaque {
    fn schema_name() -> Cow<'static, str> {
        "Opaque".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

impl<K> Unchecked<K> {
    pub fn new(metadata: ObjectMeta, spec: Value) -> Self {
        Self { metadata, spec, status: Value::Null, kind: PhantomData }
    }
}

impl<K: Custom> From<Unchecked<K>> for Checked<K> {
    fn from(Unchecked { metadata, spec, status, .. }: Unchecked<K>) -> Self {
        Self { metadata, spec: read("spec", &spec), written: spec, status: serde_json::from_value(status).ok() }
    }
}

impl<'de, K: Custom> Deserialize<'de> for Checked<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Unchecked::deserialize(from).map(Self::from)
    }
}

impl<K: Custom> Serialize for Checked<K> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Unchecked::<K> { status: json!(self.status), ..Unchecked::new(self.metadata.clone(), self.written.clone()) }
            .serialize(to)
    }
}

impl<K: Custom> PartialEq for Checked<K> {
    fn eq(&self, other: &Self) -> bool {
        (&self.metadata, &self.written, &self.status) == (&other.metadata, &other.written, &other.status)
    }
}

/// A spec may hold credentials.
impl<K: Custom> fmt::Debug for Checked<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", K::kind(&()), holdfast_kube::title(self))
    }
}

/// Makes a wrapper stand for the kind that it wraps. kube's own derive takes no type parameter.
macro_rules! stands_for_its_kind {
    ($wrapper:ident<K: $bound:ident>) => {
        impl<K: $bound> Resource for $wrapper<K> {
            type DynamicType = ();
            type Scope = K::Scope;

            fn kind(of: &()) -> Cow<'_, str> {
                K::kind(of)
            }

            fn group(of: &()) -> Cow<'_, str> {
                K::group(of)
            }

            fn version(of: &()) -> Cow<'_, str> {
                K::version(of)
            }

            fn plural(of: &()) -> Cow<'_, str> {
                K::plural(of)
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

stands_for_its_kind!(Checked<K: Custom>);
stands_for_its_kind!(Unchecked<K: Object>);
