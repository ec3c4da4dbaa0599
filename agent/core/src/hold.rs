//! A hold: for a set time, running pods keep the form that they had, whatever the cluster says.

use std::time::Duration;

use holdfast_formats::{Invalid, invalid};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Condition, Entry, Key, Pod, whole_seconds};

pub const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);
pub const MAX_REASON: usize = 256;
/// The type of the Node's condition.
pub const CONDITION: &str = "ChangesHeld";
/// Pods must go on trusting the API server when its authority is replaced.
const ROOT_CA: &str = "kube-root-ca.crt";

/// It counts the host's uptime, so no step of a wall clock moves its end, and time without power does not count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub reason: String,
    boot: String,
    /// The uptime, in that boot, at which it ends.
    end: Duration,
    /// What was left when this was written, from which the next boot goes on.
    noted: Duration,
}

impl Term {
    pub fn new(length: Duration, reason: &str, boot: &str, uptime: Duration) -> Result<Self, Invalid> {
        if length < Duration::from_secs(1) || length > LONGEST {
            return Err(invalid!("a hold lasts from 1s to {}h", LONGEST.as_secs() / 3600));
        }
        if reason.len() > MAX_REASON || reason.contains(char::is_control) {
            return Err(invalid!("the reason must be one line of at most {MAX_REASON} bytes"));
        }
        Ok(Self { reason: reason.into(), boot: boot.into(), end: uptime + length, noted: length })
    }

    /// The same term, as it is to be written now.
    pub fn at(self, boot: &str, uptime: Duration) -> Self {
        let end = if self.boot == boot { self.end } else { uptime.saturating_add(self.noted) };
        Self { boot: boot.into(), end, noted: end.saturating_sub(uptime), ..self }
    }

    pub fn left(&self, uptime: Duration) -> Duration {
        self.end.saturating_sub(uptime)
    }

    /// How long until it is to be written again. A power cut lengthens the hold by at most one such period.
    pub fn next_note(&self, uptime: Duration) -> Duration {
        let period = (self.noted / 10).clamp(Duration::from_secs(1), Duration::from_secs(60));
        self.left(uptime).saturating_sub(self.noted.saturating_sub(period))
    }
}

/// Whether this news of an object that a held pod uses must wait. Tokens are renewed, and attachments followed.
pub fn defers(key: &Key, news: &Entry) -> bool {
    match (key, news) {
        (_, Entry::Unknown(_)) | (Key::Attachment(_) | Key::Attached(_) | Key::FlexDriver(_), _) => false,
        (Key::ConfigMap(it), Entry::Found(_)) => it.name != ROOT_CA,
        (Key::Secret(_), _) => true,
        (Key::Services(_), _) => false,
        (_, news) => *news == Entry::Absent,
    }
}

/// What the cluster wants of a held pod, if anything. `listed` is its present version there.
pub fn awaited(held: &Pod, listed: Option<&Pod>) -> Option<&'static str> {
    let Some(listed) = listed.filter(|it| it.metadata.deletion_timestamp.is_none()) else { return Some("deletion") };
    let old = &held.metadata;
    let new = &listed.metadata;
    let is_relabelled = (&old.labels, &old.annotations) != (&new.labels, &new.annotations);
    (held.spec != listed.spec).then_some("a new spec").or(is_relabelled.then_some("new labels or annotations"))
}

/// `hold` has its reason and its likely end. A Node that was never held gets no condition.
pub fn condition(hold: Option<(&str, Timestamp)>, previous: &[Condition], now: Timestamp) -> Option<Condition> {
    let previous = previous.iter().find(|it| it.kind == CONDITION);
    let (status, reason, message) = match hold {
        Some((why, until)) => {
            let colon = if why.is_empty() { "" } else { ": " };
            ("True", "Held", format!("changes to running pods are deferred until about {until:.0}{colon}{why}"))
        }
        None => previous.map(|_| ("False", "Released", "changes to running pods are made at once".into()))?,
    };
    let since = previous.filter(|it| it.status == status).and_then(|it| it.last_transition_time);
    Some(Condition {
        kind: CONDITION.into(),
        status: status.into(),
        reason: Some(reason.into()),
        message: Some(message),
        last_transition_time: since.or(Some(whole_seconds(now))),
        observed_generation: 0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::blocker::Blocker;
    use crate::model::{Data, Object};
    use crate::pod::fixture::name;

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn a_term_runs_on_without_an_agent_and_resumes_from_its_last_note_after_a_boot() {
        let term = Term::new(seconds(3600), "", "one", seconds(500)).unwrap();
        assert_eq!(term.clone().at("one", seconds(4000)).left(seconds(4000)), seconds(100));
        assert_eq!(term.clone().at("one", seconds(9000)).left(seconds(9000)), seconds(0));
        assert_eq!([510, 560, 9000].map(|it| term.next_note(seconds(it))), [50, 0, 0].map(seconds));
        for uptime in [5, 90_000].map(seconds) {
            assert_eq!(term.clone().at("one", seconds(1100)).at("two", uptime).left(uptime), seconds(3000));
        }
    }

    #[test]
    fn a_term_past_its_limits_is_refused() {
        for (length, reason) in
            [(seconds(0), ""), (LONGEST + seconds(1), ""), (LONGEST, "a\nb"), (LONGEST, &"x".repeat(257))]
        {
            assert!(Term::new(length, reason, "", seconds(0)).is_err(), "{length:?} {reason}");
        }
    }

    #[test]
    fn content_and_deletions_wait_and_credentials_do_not() {
        let found = Entry::Found(Object::Data(Data::default()));
        for (key, news, waits) in [
            (Key::ConfigMap(name("prices")), &found, true),
            (Key::Secret(name("login")), &found, true),
            (Key::Claim(name("data")), &Entry::Absent, true),
            (Key::Claim(name("data")), &found, false),
            (Key::ConfigMap(name(ROOT_CA)), &found, false),
            (Key::Attachment("a".into()), &Entry::Absent, false),
            (Key::Secret(name("login")), &Entry::Unknown(Blocker::UnderWay), false),
        ] {
            assert_eq!(defers(&key, news), waits, "{key}");
        }
    }
}
