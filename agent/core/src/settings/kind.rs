//! The kinds of value that settings take. Flags and files are both read into one JSON form for each kind.

use holdfast_formats::document::{integer, sort_of};
use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, duration, invalid};
use serde_json::{Map as Object, Value, json};

pub(super) type Check = fn(&str) -> Result<(), Invalid>;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Bool,
    /// Between these two, inclusive.
    Int(i64, i64),
    /// Above 0, up to 1.
    Fraction,
    Text,
    OneOf(&'static [&'static str]),
    Checked(Check),
    Duration,
    /// A duration above zero.
    Period,
    /// A duration that a file may also give as a number of nanoseconds.
    DurationOrNanos,
    Quantity,
    List(Check),
    Numbers,
    /// Text by name. A flag puts this character between the two.
    Map(char),
    Labels,
    Reserved,
    Gates,
    Headers,
    Taints,
    NumaMemory,
    Modules,
    /// A list of maps that only a file can give.
    Records,
}

impl Kind {
    /// Reads a file's value, which is not null. A null within a map is kept, as it removes that entry.
    pub fn read_value(self, value: &Value) -> Result<Value, Invalid> {
        let expect = |fits: bool, expected: &str| {
            if fits { Ok(value.clone()) } else { Err(invalid!("expected {expected}, found {}", sort_of(value))) }
        };
        let all = |fits: fn(&Value) -> bool| value.as_array().is_some_and(|items| items.iter().all(fits));
        match (self, value) {
            (Self::Bool, _) => expect(value.is_boolean(), "true or false"),
            (Self::Int(..), _) => expect(value.is_i64(), "a whole number"),
            (Self::Fraction, _) => expect(value.is_number(), "a number"),
            (Self::Text | Self::OneOf(_) | Self::Checked(_), _) => expect(value.is_string(), "text"),
            (Self::DurationOrNanos, Value::Number(nanos)) => self.read_one(&format!("{nanos}ns")),
            (Self::Quantity, Value::String(text)) if text.is_empty() => Ok(value.clone()),
            (Self::Duration | Self::Period | Self::DurationOrNanos | Self::Quantity, _) => {
                self.read_one(&scalar_text(value)?)
            }
            (Self::List(_), Value::Array(_)) if !all(Value::is_string) => Err("each item must be text".into()),
            (Self::Taints | Self::NumaMemory | Self::Modules | Self::Records, Value::Array(_)) => {
                if all(Value::is_object) { Ok(value.clone()) } else { Err("each item must be a map".into()) }
            }
            (Self::Numbers, Value::Array(_)) if !all(Value::is_u64) => Err("each item must be a whole number".into()),
            (Self::List(_) | Self::Numbers | Self::Taints | Self::NumaMemory | Self::Modules | Self::Records, _) => {
                expect(value.is_array(), "a list")
            }
            (_, Value::Object(entries)) => entries
                .iter()
                .map(|(name, entry)| {
                    let entry = self.read_entry(entry).map_err(|cause| invalid!("{name:?}: {cause}"))?;
                    Ok((name.clone(), entry))
                })
                .collect(),
            _ => expect(false, "a map"),
        }
    }

    fn read_entry(self, entry: &Value) -> Result<Value, Invalid> {
        match self {
            _ if entry.is_null() => Ok(Value::Null),
            Self::Gates => Self::Bool.read_value(entry),
            Self::Headers => Self::List(|_| Ok(())).read_value(entry),
            _ => scalar_text(entry).map(Value::from),
        }
    }

    /// Reads the values of each use of a flag. Lists and maps add up; otherwise the last use wins.
    pub fn read_flags(self, uses: &[&str]) -> Result<Value, Invalid> {
        let parts = |separator: char| {
            uses.iter().flat_map(move |text| text.split(separator)).map(str::trim).filter(|part| !part.is_empty())
        };
        match self {
            Self::List(_) => Ok(parts(',').map(|item| item.trim_matches('"')).collect()),
            Self::Map(between) => pairs(parts(','), between),
            Self::Reserved => pairs(parts(','), '='),
            Self::Labels => Ok(parts(',').map(|part| pair(part, '=').unwrap_or((part, ""))).collect()),
            Self::Gates => parts(',').map(|part| named(part, Self::Bool)).collect(),
            Self::Headers => headers(parts(',')),
            Self::NumaMemory => parts(';').map(numa_memory).collect(),
            Self::Modules => parts(',')
                .map(|part| named(part, Self::Int(0, 0)))
                .map(|module| module.map(|(pattern, level)| json!({"filePattern": pattern, "verbosity": level})))
                .collect(),
            _ => uses.iter().try_fold(Value::Null, |_, text| self.read_one(text)),
        }
    }

    fn read_one(self, text: &str) -> Result<Value, Invalid> {
        let not = |expected: &str| invalid!("{text:?} is not {expected}");
        match self {
            Self::Bool => match text {
                "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true.into()),
                "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false.into()),
                _ => Err(not("true or false")),
            },
            Self::Int(..) => integer(&text.replace('_', ""))
                .and_then(|whole| i64::try_from(whole).ok())
                .map(Value::from)
                .ok_or_else(|| not("a whole number")),
            Self::Fraction => text.parse::<f64>().map(Value::from).map_err(|_| not("a number")),
            Self::Duration | Self::Period | Self::DurationOrNanos => Ok(duration::spell(duration::parse(text)?).into()),
            Self::Quantity => Ok(text.parse::<Quantity>().map_err(Invalid::of)?.to_string().into()),
            Self::Taints => text.split(',').filter(|part| !part.is_empty()).map(taint).collect(),
            _ => Ok(text.into()),
        }
    }

    /// Whether this is what Go holds for a field of this kind that was never set.
    pub fn is_zero(self, value: &Value) -> bool {
        match value {
            Value::Null => true,
            Value::Bool(on) => !on,
            Value::Number(number) => number.as_f64() == Some(0.0),
            Value::String(text) if matches!(self, Self::Duration | Self::Period | Self::DurationOrNanos) => {
                text == "0s"
            }
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
        }
    }
}

fn scalar_text(value: &Value) -> Result<String, Invalid> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(invalid!("expected text, found {}", sort_of(value))),
    }
}

fn pair(part: &str, between: char) -> Result<(&str, &str), Invalid> {
    let (name, value) = part.split_once(between).ok_or_else(|| invalid!("{part:?} is not NAME{between}VALUE"))?;
    Ok((name.trim(), value.trim()))
}

fn pairs<'a>(parts: impl Iterator<Item = &'a str>, between: char) -> Result<Value, Invalid> {
    parts.map(|part| pair(part, between)).collect()
}

fn named(part: &str, kind: Kind) -> Result<(&str, Value), Invalid> {
    let (name, value) = pair(part, '=')?;
    Ok((name, kind.read_one(value).map_err(|cause| invalid!("{name}: {cause}"))?))
}

fn headers<'a>(parts: impl Iterator<Item = &'a str>) -> Result<Value, Invalid> {
    let mut headers = Object::new();
    for part in parts {
        // A header can be a credential, so the error does not quote it.
        let (name, value) = pair(part, ':').map_err(|_| "a header is not NAME:VALUE")?;
        if let Value::Array(values) = headers.entry(name).or_insert_with(|| json!([])) {
            values.push(value.into());
        }
    }
    Ok(headers.into())
}

fn taint(part: &str) -> Result<Value, Invalid> {
    let (label, effect) = part.split_once(':').ok_or_else(|| invalid!("{part:?} is not KEY[=VALUE]:EFFECT"))?;
    Ok(match label.split_once('=') {
        Some((key, value)) => json!({"key": key, "value": value, "effect": effect}),
        None => json!({"key": label, "effect": effect}),
    })
}

fn numa_memory(part: &str) -> Result<Value, Invalid> {
    let (node, limits) = pair(part, ':')?;
    let limits = limits.split(',').map(|limit| named(limit, Kind::Quantity)).collect::<Result<Value, _>>()?;
    Ok(json!({"numaNode": Kind::Int(0, 0).read_one(node)?, "limits": limits}))
}
