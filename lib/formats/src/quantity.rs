//! Kubernetes resource quantities, such as `250m`, `1.5Gi` and `12e6`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const UNIT: i128 = 1_000_000_000;
const MILLI: i128 = 1_000_000;
const LIMIT: i128 = i64::MAX as i128 * UNIT;
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// An amount of a resource. Finer than a billionth it rounds away from zero; past `i64::MAX` it saturates.
/// The spelling is not kept, so `1Ki` equals `1024`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity {
    nanos: i128,
}

/// Text that is not a quantity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity; write a number with an optional suffix, such as 250m, 2, 500M or 1.5Gi")]
pub struct Error(String);

impl Quantity {
    /// Whole units, rounded away from zero.
    pub fn value(self) -> i64 {
        self.in_steps_of(UNIT)
    }

    /// Thousandths, rounded away from zero and saturating.
    pub fn milli(self) -> i64 {
        self.in_steps_of(MILLI)
    }

    /// So many whole units.
    pub fn from_value(value: i64) -> Self {
        Self { nanos: (i128::from(value) * UNIT).max(-LIMIT) }
    }

    /// So many thousandths.
    pub fn from_milli(milli: i64) -> Self {
        Self { nanos: i128::from(milli) * MILLI }
    }

    fn in_steps_of(self, step: i128) -> i64 {
        let steps = (self.nanos + self.nanos.signum() * (step - 1)) / step;
        i64::try_from(steps).unwrap_or(if steps < 0 { i64::MIN } else { i64::MAX })
    }
}

/// The powers of ten and of 1024 that a suffix stands for.
fn scale(suffix: &str) -> Option<(i64, usize)> {
    if let Some(index) = DECIMAL.iter().position(|known| *known == suffix) {
        return Some((index as i64 * 3 - 9, 0));
    }
    if let Some(index) = BINARY.iter().position(|known| *known == suffix) {
        return Some((0, index));
    }
    Some((suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(), 0))
}

/// Multiplies decimal digits, least significant first. No fixed width keeps a long fraction exact.
fn multiply_by_1024(digits: &mut Vec<u8>) {
    let mut carry = 0u32;
    for digit in digits.iter_mut() {
        carry += u32::from(*digit) * 1024;
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        digits.push((carry % 10) as u8);
        carry /= 10;
    }
}

fn parse(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
        return None;
    }
    let (tens, kibis) = scale(suffix)?;
    let mut digits: Vec<u8> = whole.bytes().chain(fraction.bytes()).rev().map(|digit| digit - b'0').collect();
    for _ in 0..kibis {
        multiply_by_1024(&mut digits);
    }

    let shift = tens + 9 - fraction.len() as i64;
    let (dropped, kept) = digits.split_at(usize::try_from(-shift).unwrap_or(0).min(digits.len()));
    let nanos = kept.iter().rev().fold(0i128, |sum, digit| (sum * 10 + i128::from(*digit)).min(LIMIT));
    let nanos = nanos + i128::from(dropped.iter().any(|digit| *digit != 0));
    let nanos = nanos.saturating_mul(10i128.pow(shift.clamp(0, 30) as u32)).min(LIMIT);
    Some(if text.starts_with('-') { -nanos } else { nanos })
}

impl FromStr for Quantity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text.trim()).map(|nanos| Self { nanos }).ok_or_else(|| Error(text.chars().take(64).collect()))
    }
}

/// An integer with the largest suffix that loses nothing, which is the API server's canonical form.
fn spell(mut number: i128, base: i128, suffixes: &[&str]) -> String {
    let mut index = 0;
    while index + 1 < suffixes.len() && number % base == 0 {
        number /= base;
        index += 1;
    }
    format!("{number}{}", suffixes[index])
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return f.pad("0");
        }
        let decimal = spell(self.nanos, 1000, &DECIMAL);
        let binary = (self.nanos % (1024 * UNIT) == 0).then(|| spell(self.nanos / UNIT, 1024, &BINARY));
        f.pad(binary.as_ref().filter(|binary| binary.len() <= decimal.len()).unwrap_or(&decimal))
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

impl de::Visitor<'_> for Visitor {
    type Value = Quantity;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a quantity, such as 250m or 1Gi")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Quantity, E> {
        Ok(Quantity::from_value(number))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
        Ok(Quantity::from_value(number.try_into().unwrap_or(i64::MAX)))
    }

    // Going through the shortest decimal spelling keeps 0.1 from rounding up to 101m.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
        self.visit_str(&number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn every_spelling_gives_its_amount_and_canonical_form() {
        let max = "9223372036854775807";
        for (text, value, milli, shown) in [
            ("0Gi", 0, 0, "0"),
            ("0e2000000000", 0, 0, "0"),
            ("250m", 1, 250, "250m"),
            (" +.5 ", 1, 500, "500m"),
            ("2.", 2, 2000, "2"),
            ("-1.5", -2, -1500, "-1500m"),
            ("1000", 1000, 1_000_000, "1k"),
            ("1024", 1024, 1_024_000, "1Ki"),
            ("128M", 128_000_000, 128_000_000_000, "128M"),
            ("1000Mi", 1_048_576_000, 1_048_576_000_000, "1000Mi"),
            ("1.5Gi", 1_610_612_736, 1_610_612_736_000, "1536Mi"),
            ("0.1Ki", 103, 102_400, "102400m"),
            ("12e6", 12_000_000, 12_000_000_000, "12M"),
            ("1E-3", 1, 1, "1m"),
            ("1E", 1_000_000_000_000_000_000, i64::MAX, "1E"),
            ("100u", 1, 1, "100u"),
            ("1e-2000000000", 1, 1, "1n"),
            ("1.0000000000000000000000000000000000000000001", 2, 1001, "1000000001n"),
            ("8Ei", i64::MAX, i64::MAX, max),
            ("1e2000000000", i64::MAX, i64::MAX, max),
            ("-99999999999999999999999999999999999999999999Ei", -i64::MAX, i64::MIN, "-9223372036854775807"),
        ] {
            let quantity: Quantity = text.parse().unwrap();
            assert_eq!((quantity.value(), quantity.milli(), &*quantity.to_string()), (value, milli, shown), "{text}");
            assert_eq!(shown.parse(), Ok(quantity), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused_by_name() {
        for text in ["", ".", "Mi", "1K", "1GB", "1 Gi", "1,5", "1.2.3", "--1", "1e", "1e1.5", "1e99999999999", "١"] {
            let error = text.parse::<Quantity>().unwrap_err().to_string();
            assert!(error.starts_with(&format!("{text:?} is not a quantity")), "{error}");
        }
    }

    #[test]
    fn a_json_number_reads_like_its_string() {
        for (number, text) in [(json!(0.1), "100m"), (json!(2), "2"), (json!(-3), "-3"), (json!(1e9), "1G")] {
            assert_eq!(to_value(from_value::<Quantity>(number).unwrap()).unwrap(), json!(text));
        }
        assert!(from_value::<Quantity>(json!(true)).is_err());
    }

    #[test]
    fn quantities_order_by_amount() {
        assert!(Quantity::from_milli(999) < Quantity::from_value(1));
        assert_eq!(Quantity::from_milli(2000), Quantity::from_value(2));
    }
}
