//! Reads an object's `spec` into a type.

use holdfast_formats::{Invalid, invalid};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// A null counts as nothing, and the error names its field.
pub fn read<T: DeserializeOwned>(object: &Value) -> Result<T, Invalid> {
    let spec = if object["spec"].is_null() { json!({}) } else { without_nulls(&object["spec"]) };
    serde_path_to_error::deserialize(spec)
        .map_err(|error| invalid!("{}: {}", format!("spec.{}", error.path()).trim_end_matches('.'), error.inner()))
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
