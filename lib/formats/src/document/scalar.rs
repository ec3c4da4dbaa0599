//! The types of YAML scalars. Kubernetes reads YAML 1.1 with Go's number syntax, and a manifest must mean
//! here what it means there.

use serde_json::Value;

use crate::{Invalid, invalid};

/// The value of an unquoted scalar with no tag.
pub(super) fn plain(text: &str) -> Result<Value, Invalid> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if is_not_finite(text) => return Err(invalid!("{text} has no JSON form; quote it if it is text")),
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

/// The value of a scalar with a tag such as `!!str`, given without its `!!`.
pub(super) fn tagged(text: &str, tag: &str) -> Result<Value, Invalid> {
    let fits: fn(&Value) -> bool = match tag {
        "null" => Value::is_null,
        "bool" => Value::is_boolean,
        "int" => |value| value.is_i64() || value.is_u64(),
        "float" => Value::is_number,
        "binary" => {
            let bytes = crate::base64::decode(text).map_err(|_| "the !!binary value is not base64")?;
            let text =
                String::from_utf8(bytes).map_err(|_| "the !!binary value is not UTF-8; write it as plain base64")?;
            return Ok(text.into());
        }
        _ => return Ok(text.into()),
    };
    Some(plain(text)?).filter(fits).ok_or_else(|| invalid!("the value does not fit its tag !!{tag}"))
}

/// A whole float becomes an integer, as it does on its way through Go's JSON writer.
pub(super) fn float(number: f64) -> Value {
    if number.fract() == 0.0 && number.abs() < i64::MAX as f64 { (number as i64).into() } else { number.into() }
}

fn is_not_finite(text: &str) -> bool {
    matches!(text, ".nan" | ".NaN" | ".NAN")
        || matches!(text.strip_prefix(['+', '-']).unwrap_or(text), ".inf" | ".Inf" | ".INF")
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    if let Some(whole) = integer(&text) {
        return i64::try_from(whole).map(Value::from).or(u64::try_from(whole).map(Value::from)).ok();
    }
    text.parse::<f64>().ok().filter(|number| number.is_finite()).map(float)
}

/// An integer of up to 64 bits as Go reads one: `0x`, `0o` and `0b` name a base, and a leading zero means octal.
pub fn integer(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with('+') {
        return None;
    }
    let size = i128::from(u64::from_str_radix(digits, radix).ok()?);
    if text.starts_with('-') { Some(-size).filter(|whole| *whole >= i64::MIN.into()) } else { Some(size) }
}
