//! Fills in an UpstreamCluster's credentials from the Secrets that it names, so that reading it gives none away.

use holdfast_controller::api::text;
use holdfast_formats::{Invalid, invalid};
use serde_json::Value;

const FIELD: &str = "secretName";
/// For each section, the fields that a Secret's keys stand for.
const SECTIONS: [(&str, &[(&str, &str)]); 2] = [
    (
        "clientConfig",
        &[("bearerToken", "token"), ("certData", "tls.crt"), ("keyData", "tls.key"), ("caData", "ca.crt")],
    ),
    ("secureServing", &[("certData", "tls.crt"), ("keyData", "tls.key")]),
];

/// Gives a Secret's `data` by its name, or why it cannot.
pub type Find<'a> = &'a dyn Fn(&str) -> Result<Value, Invalid>;

pub fn names_any(object: &Value) -> bool {
    SECTIONS.iter().any(|it| !object["spec"][it.0][FIELD].is_null())
}

/// A field that the object has goes before the Secret's.
pub fn filled(mut object: Value, find: Find) -> Result<Value, Invalid> {
    for (section, fields) in SECTIONS {
        let Some(own) = object.pointer_mut(&format!("/spec/{section}")).and_then(Value::as_object_mut) else {
            continue;
        };
        let Some(name) = own.remove(FIELD).filter(|it| !it.is_null()) else { continue };
        let data = find(text(&name)).map_err(|why| invalid!("spec.{section}.{FIELD}: {why}"))?;
        for (field, value) in fields.iter().filter_map(|(field, key)| Some((*field, data.get(key)?))) {
            own.entry(field).or_insert_with(|| value.clone());
        }
    }
    Ok(object)
}
