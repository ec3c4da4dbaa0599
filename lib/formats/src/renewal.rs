//! When the node asks for a certificate, and with which credentials.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{Invalid, invalid};

/// The controller manager dates a certificate back by this much, which is most of a short one's life.
const BACKDATING: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Life {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Life {
    /// The time until renewal, which is due at 70 to 80% of the life. `chance`, from 0 to 1, spreads the nodes.
    pub fn until_due(self, chance: f64, now: Timestamp) -> Duration {
        let whole = self.not_after.duration_since(self.not_before);
        let span = if whole > BACKDATING { whole - BACKDATING } else { whole.abs() };
        let margin = span.mul_f64(0.2 + 0.1 * chance.clamp(0.0, 1.0));
        (self.not_after.duration_since(now) - margin).try_into().unwrap_or_default()
    }

    pub fn left(self, now: Timestamp) -> Duration {
        self.not_after.duration_since(now).try_into().unwrap_or_default()
    }
}

/// What the node has to show the API server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Credential {
    /// The kubeconfig or its certificate is missing or damaged.
    Nothing,
    /// A token, a program, or a certificate in another name.
    Other,
    Certificate(Life),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// For at most this long.
    Rest(Duration),
    /// Ask with the node's own credentials.
    Renew,
    /// Ask with the bootstrap kubeconfig, and write the node's.
    Enrol,
}

/// What to do about the client certificate. `can_enrol` says that there is a bootstrap kubeconfig.
pub fn plan(held: Credential, rotates: bool, can_enrol: bool, chance: f64, now: Timestamp) -> Step {
    match held {
        Credential::Certificate(life) if !life.left(now).is_zero() => match life.until_due(chance, now) {
            _ if !rotates => Step::Rest(life.left(now)),
            Duration::ZERO => Step::Renew,
            time => Step::Rest(time),
        },
        Credential::Other if !rotates => Step::Rest(Duration::MAX),
        Credential::Other => Step::Renew,
        // Failing to enrol says what is missing, and is tried again.
        Credential::Nothing => Step::Enrol,
        Credential::Certificate(_) if can_enrol || !rotates => Step::Enrol,
        // It may be our clock that is wrong, and the API server is the judge.
        Credential::Certificate(_) => Step::Renew,
    }
}

/// What came of a CertificateSigningRequest: the certificate in base64, or why there will be none.
pub fn outcome(request: &Value) -> Option<Result<String, Invalid>> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut conditions = request["status"]["conditions"].as_array().into_iter().flatten();
    match conditions.find(|it| it["type"] == "Denied" || it["type"] == "Failed") {
        Some(it) => Some(Err(invalid!("{}: {} {}", text(&it["type"]), text(&it["reason"]), text(&it["message"])))),
        None => Some(text(&request["status"]["certificate"])).filter(|it| !it.is_empty()).map(Ok),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_certificate_is_renewed_before_its_end_and_replaced_after_it() {
        let held = Credential::Certificate(Life { not_before: at(-300), not_after: at(1000) });
        let rest = |seconds| Step::Rest(Duration::from_secs(seconds));
        for (held, rotates, can_enrol, now, step) in [
            (held, true, true, 0, rest(800)),
            (held, true, true, -5000, rest(5800)),
            (held, true, true, 800, Step::Renew),
            (held, false, true, 900, rest(100)),
            (held, true, true, 1000, Step::Enrol),
            (held, false, true, 1000, Step::Enrol),
            (held, true, false, 1000, Step::Renew),
            (Credential::Nothing, false, true, 0, Step::Enrol),
            (Credential::Other, true, false, 0, Step::Renew),
            (Credential::Other, false, false, 0, Step::Rest(Duration::MAX)),
        ] {
            assert_eq!(plan(held, rotates, can_enrol, 0.0, at(now)), step, "{held:?} {rotates} {can_enrol} {now}");
        }
    }

    #[test]
    fn no_dates_cause_a_panic_or_a_renewal_after_the_end() {
        let times = [Timestamp::MIN, at(0), at(1), at(301), Timestamp::MAX];
        for (not_before, not_after) in times.into_iter().flat_map(|one| times.map(|other| (one, other))) {
            let life = Life { not_before, not_after };
            assert!(times.into_iter().all(|now| life.until_due(1.0, now) <= life.left(now)), "{life:?}");
        }
    }

    #[test]
    fn a_request_is_settled_by_a_certificate_or_a_refusal() {
        let of = |kind: &str, certificate: &str| {
            let condition = json!({"type": kind, "reason": "Why", "message": "so"});
            outcome(&json!({"status": {"conditions": [condition], "certificate": certificate}}))
        };
        assert_eq!(of("Approved", ""), None);
        assert_eq!(of("Approved", "abc"), Some(Ok("abc".into())));
        assert_eq!(of("Denied", "abc"), Some(Err("Denied: Why so".into())));
    }
}
