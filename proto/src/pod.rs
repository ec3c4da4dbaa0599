//! Writes a Pod in Kubernetes' protobuf, from its JSON. Types for its 138 messages would weigh far more than a table.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prost::encoding::{WireType, encode_key, encode_varint};
use serde_json::Value;

pub struct Field {
    pub number: u32,
    /// `-` where its own fields stand in its place.
    pub name: &'static str,
    /// Empty for text, a number or a boolean.
    pub kind: &'static str,
}

/// The fields of each message.
pub struct Schema(pub BTreeMap<&'static str, Vec<Field>>);

impl Schema {
    pub fn read() -> Self {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        let mut message = "";
        let lines = include_str!("pod_fields.txt").lines().filter(|line| !line.starts_with('#'));
        for word in lines.flat_map(str::split_whitespace) {
            let mut parts = word.split(':');
            match parts.next().and_then(|it| it.parse().ok()).zip(parts.next()) {
                Some((number, name)) => {
                    all.entry(message).or_default().push(Field { number, name, kind: parts.next().unwrap_or("") });
                }
                None => message = word,
            }
        }
        Self(all)
    }

    /// A field that the table lacks is left out.
    pub fn encode(&self, pod: &Value) -> Vec<u8> {
        self.message("Pod", pod)
    }

    fn message(&self, kind: &str, value: &Value) -> Vec<u8> {
        let mut out = Vec::new();
        match (kind, value) {
            ("Time", _) => {
                let time = value.as_str().and_then(|it| it.parse::<Timestamp>().ok());
                time.inspect(|it| varint(1, it.as_second(), &mut out));
            }
            ("Quantity", Value::String(text)) => bytes(1, text.as_bytes(), &mut out),
            ("Quantity" | "FieldsV1", _) => bytes(1, value.to_string().as_bytes(), &mut out),
            ("IntOrString", _) => {
                varint(1, value.is_string().into(), &mut out);
                self.field(if value.is_string() { 3 } else { 2 }, "", value, &mut out);
            }
            _ => {
                for Field { number, name, kind } in self.0.get(kind).into_iter().flatten() {
                    self.field(*number, kind, if *name == "-" { value } else { &value[name] }, &mut out);
                }
            }
        }
        out
    }

    fn field(&self, number: u32, kind: &str, value: &Value, out: &mut Vec<u8>) {
        match value {
            Value::Null => {}
            Value::Array(items) => items.iter().for_each(|it| self.field(number, kind, it, out)),
            Value::Object(entries) if kind.starts_with('{') => {
                for (key, value) in entries {
                    let mut entry = Vec::new();
                    bytes(1, key.as_bytes(), &mut entry);
                    self.field(2, kind.trim_matches(['{', '}']), value, &mut entry);
                    bytes(number, &entry, out);
                }
            }
            _ if !kind.is_empty() => bytes(number, &self.message(kind, value), out),
            Value::String(text) => bytes(number, text.as_bytes(), out),
            Value::Bool(it) => varint(number, (*it).into(), out),
            _ => value.as_i64().into_iter().for_each(|it| varint(number, it, out)),
        }
    }
}

fn varint(number: u32, value: i64, out: &mut Vec<u8>) {
    encode_key(number, WireType::Varint, out);
    encode_varint(value.cast_unsigned(), out);
}

fn bytes(number: u32, value: &[u8], out: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(value.len() as u64, out);
    out.extend(value);
}
