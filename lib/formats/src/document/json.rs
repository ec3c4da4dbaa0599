//! JSON documents, one after another. `serde_json::Value` alone would let the last of two equal keys win.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess};
use serde_json::{Map, Value};

use super::{Error, MAX_VALUES, Size, check_depth, duplicate, scalar};

pub(super) enum Failure {
    /// Not JSON, though it may be YAML.
    Syntax(Error),
    /// JSON that is past a limit or repeats a key.
    Refused(Error),
}

pub(super) fn parse(text: &str) -> Result<Vec<Value>, Failure> {
    // Counting first is what finds the end: asking the reader for it costs a pass over the text each time.
    let mut skipped = serde_json::Deserializer::from_str(text).into_iter::<de::IgnoredAny>();
    let count = skipped.by_ref().take(MAX_VALUES + 1).take_while(Result::is_ok).count();
    let broken = !text.get(skipped.byte_offset()..).unwrap_or_default().trim_ascii().is_empty();

    let mut reader = serde_json::Deserializer::from_str(text);
    let mut size = Size::default();
    (0..count + usize::from(broken))
        .map(|_| Node { size: &mut size, depth: 0 }.deserialize(&mut reader).map_err(failure))
        .collect()
}

fn failure(error: serde_json::Error) -> Failure {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let located = Error::Text { line: error.line(), cause: cause.into() };
    if error.is_data() { Failure::Refused(located) } else { Failure::Syntax(located) }
}

struct Node<'a> {
    size: &'a mut Size,
    depth: usize,
}

impl Node<'_> {
    fn child(&mut self) -> Node<'_> {
        Node { size: self.size, depth: self.depth + 1 }
    }

    fn count<E: de::Error>(&mut self, value: Value) -> Result<Value, E> {
        self.size.add(1, 0).map(|()| value).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for Node<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E: de::Error>(mut self) -> Result<Value, E> {
        self.count(Value::Null)
    }

    fn visit_bool<E: de::Error>(mut self, value: bool) -> Result<Value, E> {
        self.count(value.into())
    }

    fn visit_i64<E: de::Error>(mut self, value: i64) -> Result<Value, E> {
        self.count(value.into())
    }

    fn visit_u64<E: de::Error>(mut self, value: u64) -> Result<Value, E> {
        self.count(value.into())
    }

    fn visit_f64<E: de::Error>(mut self, value: f64) -> Result<Value, E> {
        self.count(scalar::float(value))
    }

    fn visit_str<E: de::Error>(mut self, value: &str) -> Result<Value, E> {
        self.count(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut access: A) -> Result<Value, A::Error> {
        check_depth(self.depth + 1).map_err(de::Error::custom)?;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.child())? {
            items.push(item);
        }
        self.count(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut access: A) -> Result<Value, A::Error> {
        check_depth(self.depth + 1).map_err(de::Error::custom)?;
        let mut fields = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            if fields.contains_key(&key) {
                return Err(de::Error::custom(duplicate(&key)));
            }
            fields.insert(key, access.next_value_seed(self.child())?);
        }
        self.count(fields.into())
    }
}
