//! What to do about the settings that holdfast does not honour: warn, or refuse to start.

use serde_json::Value;

use super::field::Stance;
use super::layers::Values;
use super::table::{FIELDS, UNVERIFIED_IMAGES};
use super::{Error, gates};

/// One entry of an honoured map that is not honoured itself, and that protects something.
pub(super) struct Guard {
    pub key: &'static str,
    pub entry: &'static str,
    protects: fn(&Value, &Values) -> bool,
    reason: &'static str,
}

const VERIFY_PULLS: &str = "KubeletEnsureSecretPulledImages";

pub(super) const GUARDS: &[Guard] = &[
    Guard { key: "featureGates", entry: VERIFY_PULLS, protects: verifies_pulls, reason: UNVERIFIED_IMAGES },
    Guard { key: "featureGates", entry: "AllAlpha", protects: verifies_pulls, reason: UNVERIFIED_IMAGES },
];

fn verifies_pulls(gate: &Value, values: &Values) -> bool {
    gate == true
        && values.get("featureGates")[VERIFY_PULLS] != false
        && values.text("imagePullCredentialsVerificationPolicy") != "NeverVerify"
}

/// The warnings. None quotes a value, which could be a password.
pub(super) fn review(values: &Values, defaults: &Values) -> Result<Vec<String>, Error> {
    let refuse = |place: &str, reason: &str| {
        Err(Error::new(place, format!("holdfast does not honour this, so {reason}; remove it to accept that")))
    };
    let mut warnings = values.unknown.clone();
    for field in FIELDS {
        let value = values.get(field.key);
        let default = defaults.get(field.key);
        if value == default || (field.kind.is_zero(value) && field.kind.is_zero(default)) {
            continue;
        }
        match field.stance {
            Stance::Honoured => {}
            Stance::Guarded(protects, reason) if protects(value) => return refuse(values.place(field.key), reason),
            _ => warnings.push(format!("{}: not honoured, and is ignored", values.place(field.key))),
        }
    }
    if let Some(guard) = GUARDS.iter().find(|guard| (guard.protects)(&values.get(guard.key)[guard.entry], values)) {
        return refuse(&format!("{}: {}", values.place(guard.key), guard.entry), guard.reason);
    }
    for (gate, on) in values.get("featureGates").as_object().into_iter().flatten() {
        let cause = match gates::default(gate) {
            None => "not a feature gate of Kubernetes 1.34",
            Some(default) if on == default || gates::HONOURED.contains(&&**gate) => continue,
            Some(_) => "not honoured",
        };
        warnings.push(format!("{}: {}: {cause}, and is ignored", values.place("featureGates"), gate.escape_debug()));
    }
    Ok(warnings)
}
