//! Builds values from a YAML parser's events, so that each limit holds before the memory is spent.

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle, Tag};
use serde_json::{Map, Value};

use super::{Error, Size, check_depth, duplicate, scalar};
use crate::{Invalid, invalid};

pub(super) fn parse(text: &str) -> Result<Vec<Value>, Error> {
    let mut builder = Builder::default();
    for step in Parser::new_from_str(text) {
        let (event, span) =
            step.map_err(|error| Error::Text { line: error.marker().line(), cause: error.kind().to_string() })?;
        builder.take(event).map_err(|cause| Error::Text { line: span.start.line(), cause: cause.to_string() })?;
    }
    Ok(builder.documents)
}

#[derive(Default)]
struct Builder {
    documents: Vec<Value>,
    open: Vec<Open>,
    anchors: HashMap<usize, Anchored>,
    size: Size,
    /// What anchors hold. Nested anchors each keep a copy, so this can outgrow the document.
    kept: Size,
}

/// A list or map whose end has not been reached.
struct Open {
    body: Body,
    anchor: usize,
    size_before: Size,
    /// Levels of nesting in the tallest child.
    height: usize,
}

enum Body {
    List(Vec<Value>),
    Map { own: Map<String, Value>, merged: Map<String, Value>, key: Option<Key> },
}

enum Key {
    Name(String),
    Merge,
}

struct Anchored {
    value: Value,
    size: Size,
    height: usize,
}

impl Builder {
    fn take(&mut self, event: Event<'_>) -> Result<(), Invalid> {
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => self.scalar(&value, style, tag.as_deref(), anchor_id),
            Event::Alias { anchor_id, .. } => self.alias(anchor_id),
            Event::SequenceStart { anchor_id, .. } => self.start(Body::List(Vec::new()), anchor_id),
            Event::MappingStart { anchor_id, .. } => {
                self.start(Body::Map { own: Map::new(), merged: Map::new(), key: None }, anchor_id)
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => self.end(),
            _ => Ok(()),
        }
    }

    /// Where the next key goes, if a key is what comes next.
    fn awaited_key(&mut self) -> Option<&mut Option<Key>> {
        match &mut self.open.last_mut()?.body {
            Body::Map { key: key @ None, .. } => Some(key),
            _ => None,
        }
    }

    fn scalar(&mut self, text: &str, style: ScalarStyle, tag: Option<&Tag>, anchor: usize) -> Result<(), Invalid> {
        let plain = matches!(style, ScalarStyle::Plain { .. });
        let is_key = self.awaited_key().is_some();
        if let Some(key) = self.awaited_key().filter(|_| plain && text == "<<") {
            *key = Some(Key::Merge);
            return Ok(());
        }
        let value = match tag {
            Some(tag) => scalar::tagged(text, &tag.suffix_in_namespace("tag:yaml.org,2002:").unwrap_or_default())?,
            None if plain => scalar::plain(text)?,
            None => text.into(),
        };
        self.size.add(usize::from(!is_key), text.len())?;
        self.note_anchor(anchor, &value, Size { values: 1, bytes: text.len() }, 0)?;
        self.place(value, 0)
    }

    fn alias(&mut self, anchor: usize) -> Result<(), Invalid> {
        let anchored = self.anchors.get(&anchor).ok_or("an alias refers to a value that contains it")?;
        check_depth(self.open.len() + anchored.height)?;
        self.size
            .add(anchored.size.values, anchored.size.bytes)
            .map_err(|cause| invalid!("aliases expand to {cause}"))?;
        self.place(anchored.value.clone(), anchored.height)
    }

    fn start(&mut self, body: Body, anchor: usize) -> Result<(), Invalid> {
        check_depth(self.open.len() + 1)?;
        self.open.push(Open { body, anchor, size_before: self.size, height: 0 });
        self.size.add(1, 0)
    }

    fn end(&mut self) -> Result<(), Invalid> {
        let Some(Open { body, anchor, size_before, height }) = self.open.pop() else { return Ok(()) };
        let value = match body {
            Body::List(items) => Value::Array(items),
            Body::Map { mut own, merged, .. } => {
                for (name, value) in merged {
                    own.entry(name).or_insert(value);
                }
                Value::Object(own)
            }
        };
        let size = Size { values: self.size.values - size_before.values, bytes: self.size.bytes - size_before.bytes };
        self.note_anchor(anchor, &value, size, height + 1)?;
        self.place(value, height + 1)
    }

    fn note_anchor(&mut self, anchor: usize, value: &Value, size: Size, height: usize) -> Result<(), Invalid> {
        // The parser numbers anchors from 1.
        if anchor != 0 {
            self.kept.add(size.values, size.bytes).map_err(|cause| invalid!("anchors hold {cause}"))?;
            self.anchors.insert(anchor, Anchored { value: value.clone(), size, height });
        }
        Ok(())
    }

    fn place(&mut self, value: Value, height: usize) -> Result<(), Invalid> {
        let Some(parent) = self.open.last_mut() else {
            self.documents.push(value);
            return Ok(());
        };
        parent.height = parent.height.max(height);
        match &mut parent.body {
            Body::List(items) => items.push(value),
            Body::Map { own, merged, key } => match key.take() {
                Some(Key::Name(name)) => drop(own.insert(name, value)),
                Some(Key::Merge) => merge(merged, value)?,
                None => {
                    let name = key_name(value)?;
                    if own.contains_key(&name) {
                        return Err(duplicate(&name).into());
                    }
                    *key = Some(Key::Name(name));
                }
            },
        }
        Ok(())
    }
}

fn key_name(key: Value) -> Result<String, Invalid> {
    match key {
        Value::String(name) => Ok(name),
        Value::Bool(_) | Value::Number(_) => Ok(key.to_string()),
        Value::Null => Err("a key is empty or null".into()),
        Value::Array(_) | Value::Object(_) => Err("a key is a list or map; is a {{ template }} left unfilled?".into()),
    }
}

/// Adds the maps that a `<<` key names. The first to give a key wins.
fn merge(merged: &mut Map<String, Value>, value: Value) -> Result<(), Invalid> {
    let sources = match value {
        Value::Array(sources) => sources,
        source => vec![source],
    };
    for source in sources {
        let Value::Object(fields) = source else { return Err("<< takes a map or a list of maps".into()) };
        for (name, value) in fields {
            merged.entry(name).or_insert(value);
        }
    }
    Ok(())
}
