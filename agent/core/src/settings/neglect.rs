//! The warnings about settings that holdfast does not honour.

use super::field::Stance;
use super::gates;
use super::layers::Values;
use super::table::FIELDS;
use crate::release::{NEWEST, OLDEST};

/// None quotes a value, which could be a password.
pub(super) fn review(values: &Values, defaults: &Values) -> Vec<String> {
    let mut warnings = values.unknown.clone();
    for field in FIELDS.iter().filter(|it| matches!(it.stance, Stance::Ignored)) {
        let value = values.get(field.key);
        let default = defaults.get(field.key);
        if value != default && !(field.kind.is_zero(value) && field.kind.is_zero(default)) {
            warnings.push(format!("{}: not honoured, and is ignored", values.place(field.key)));
        }
    }
    for (gate, on) in values.get("featureGates").as_object().into_iter().flatten() {
        let cause = match gates::default(gate) {
            None => format!("not a feature gate of Kubernetes {OLDEST} to {NEWEST}"),
            Some(default) if on == default || gates::HONOURED.contains(&&**gate) => continue,
            Some(_) => "not honoured".into(),
        };
        warnings.push(format!("{}: {}: {cause}, and is ignored", values.place("featureGates"), gate.escape_debug()));
    }
    warnings
}
