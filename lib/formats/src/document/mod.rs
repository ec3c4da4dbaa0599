//! Reads YAML and JSON files as people save them, within stated limits.

mod json;
mod scalar;
#[cfg(test)]
mod tests;
mod text;
mod yaml;

use serde_json::Value;

pub use self::scalar::integer;
use crate::{Invalid, invalid};

/// The largest file, which is also the largest request that the API server takes.
pub const MAX_BYTES: usize = 3 << 20;
/// The deepest nesting of lists and maps.
pub const MAX_DEPTH: usize = 64;
/// The most values in a file, with aliases expanded. A parsed value takes far more memory than its text.
pub const MAX_VALUES: usize = 100_000;

/// Why a file cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The file is past [`MAX_BYTES`].
    #[error("larger than the limit of {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    /// The text is at fault on this line, counted from 1.
    #[error("line {line}: {cause}")]
    Text { line: usize, cause: String },
    /// The text parses, but to something other than objects.
    #[error("{place}: expected {expected}, found {found}")]
    Shape { place: String, expected: &'static str, found: &'static str },
}

/// The objects in a YAML or JSON file, in order, with lists flattened and empty documents left out.
pub fn read(bytes: &[u8]) -> Result<Vec<Value>, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let mut objects = Vec::new();
    let text = text::decode(bytes)?;
    for (index, document) in parse(&text).map_err(|error| text::with_hint(error, &text))?.into_iter().enumerate() {
        flatten(document, &format!("document {}", index + 1), &mut objects)?;
    }
    Ok(objects)
}

/// What sort of value this is, for a message that must not quote it.
pub fn sort_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "a map",
    }
}

fn parse(text: &str) -> Result<Vec<Value>, Error> {
    let start = text.trim_start();
    if !start.starts_with(['{', '[']) {
        return yaml::parse(text);
    }
    match json::parse(text) {
        Ok(documents) => Ok(documents),
        Err(json::Failure::Refused(error)) => Err(error),
        // YAML's flow style starts as JSON does. Where both fail, a quoted first key tells which was meant.
        Err(json::Failure::Syntax(as_json)) => yaml::parse(text).map_err(|as_yaml| {
            let first_key = start.trim_start_matches(|c: char| c == '{' || c == '[' || c.is_whitespace());
            let several = text.contains("\n---");
            if first_key.starts_with('"') && !several { as_json } else { as_yaml }
        }),
    }
}

fn flatten(value: Value, place: &str, objects: &mut Vec<Value>) -> Result<(), Error> {
    let shape = |place: &str, expected, found| Error::Shape { place: place.into(), expected, found: sort_of(found) };
    let mut object = match value {
        Value::Null => return Ok(()),
        Value::Object(object) => object,
        Value::Array(items) => {
            let mut items = items.into_iter().zip(1..);
            return items.try_for_each(|(item, number)| flatten(item, &format!("{place}, item {number}"), objects));
        }
        other => return Err(shape(place, "a map of fields", &other)),
    };
    let Some(kind) = object.get("kind").and_then(Value::as_str).and_then(|kind| kind.strip_suffix("List")) else {
        objects.push(Value::Object(object));
        return Ok(());
    };
    let kind = Value::from(kind);
    let mut items = match object.remove("items") {
        Some(Value::Array(items)) => items,
        Some(Value::Null) => Vec::new(),
        Some(other) => return Err(shape(&format!("{place}, items"), "a list", &other)),
        // Read as empty, a misspelt or cut-off list would remove every pod that it held.
        None => return Err(Error::Shape { place: format!("{place}, items"), expected: "a list", found: "nothing" }),
    };
    if kind != "" {
        let version = object.get("apiVersion").filter(|version| version.as_str().is_some_and(is_name));
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            if kind.as_str().is_some_and(is_name) {
                item.entry("kind").or_insert_with(|| kind.clone());
            }
            if let Some(version) = version {
                item.entry("apiVersion").or_insert_with(|| version.clone());
            }
        }
    }
    flatten(Value::Array(items), place, objects)
}

/// Whether text is short enough for a kind or version. Longer text is not copied into each item of a list.
fn is_name(text: &str) -> bool {
    text.len() <= 253
}

/// The size of a value, or of all that has been read, against the limits.
#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, values: usize, bytes: usize) -> Result<(), Invalid> {
        self.values += values;
        self.bytes += bytes;
        if self.values > MAX_VALUES {
            return Err(invalid!("more than the limit of {MAX_VALUES} values"));
        }
        if self.bytes > MAX_BYTES {
            return Err(invalid!("more than the limit of {} MiB of text", MAX_BYTES >> 20));
        }
        Ok(())
    }
}

fn check_depth(depth: usize) -> Result<(), Invalid> {
    if depth > MAX_DEPTH { Err(invalid!("nested deeper than the limit of {MAX_DEPTH} levels")) } else { Ok(()) }
}

fn duplicate(key: &str) -> String {
    format!("duplicate key {:?}", key.chars().take(253).collect::<String>())
}
