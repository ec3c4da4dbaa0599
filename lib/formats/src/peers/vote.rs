//! Questions and signed votes.
//!
//! A vote signs a question that the cloud made up at random a moment ago. So none can be made ahead or used later, and
//! only the cloud's own monotonic clock says how old it is.

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::MAX_MEMBERS;
use crate::names::is_subdomain;

/// What a Lease may carry. All of an object's annotations may take 256 KiB.
const MAX_CARRIED: usize = 128 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub round: String,
    /// The nodes that the cloud misses.
    pub subjects: Vec<String>,
}

/// What one node sends to another, which answers with its vote.
#[derive(Serialize, Deserialize)]
pub struct Ask {
    pub question: Question,
    /// Signed with the vote, so that the asker knows it for a live answer.
    pub challenge: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vote {
    pub voter: String,
    pub round: String,
    /// A sign for each subject: `+` for alive, `-` for dead, and `?` for not probed.
    pub marks: String,
    /// The voter's own pods that are not ready, each as [`short`] has it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unready: Vec<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub challenge: String,
    pub signature: String,
}

pub struct Key(Ed25519KeyPair);

/// Enough of a pod's UID to tell it from the others of its node.
pub fn short(uid: &str) -> String {
    uid.chars().take(8).collect()
}

impl Ask {
    pub fn is_sound(&self) -> bool {
        let Question { round, subjects } = &self.question;
        round.len().max(self.challenge.len()) <= 64
            && subjects.len() <= MAX_MEMBERS
            && subjects.iter().all(|it| is_subdomain(it))
    }
}

impl Key {
    pub fn of_seed(seed: &[u8]) -> Option<Self> {
        Ed25519KeyPair::from_seed_unchecked(seed).ok().map(Self)
    }

    pub fn public(&self) -> String {
        BASE64_STANDARD.encode(self.0.public_key())
    }

    /// `sight` says whether a subject is alive. `rest` has the voter's name and what else it tells.
    pub fn sign(&self, question: &Question, sight: impl Fn(&str) -> Option<bool>, rest: Vote) -> Vote {
        let mark = |name: &String| sight(name).map_or('?', |is_alive| if is_alive { '+' } else { '-' });
        let vote = Vote { round: question.round.clone(), marks: question.subjects.iter().map(mark).collect(), ..rest };
        Vote { signature: BASE64_STANDARD.encode(self.0.sign(&vote.signed_part(question))), ..vote }
    }
}

impl Vote {
    fn signed_part(&self, question: &Question) -> Vec<u8> {
        let Self { voter, round, marks, unready, challenge, signature: _ } = self;
        serde_json::to_vec(&("holdfast vote 1", question, voter, round, marks, unready, challenge)).unwrap_or_default()
    }

    /// Whether the holder of this public key made it, for this question.
    pub fn is_by(&self, key: &str, question: &Question) -> bool {
        let (Ok(key), Ok(signature)) = (BASE64_STANDARD.decode(key), BASE64_STANDARD.decode(&self.signature)) else {
            return false;
        };
        UnparsedPublicKey::new(&ED25519, key).verify(&self.signed_part(question), &signature).is_ok()
    }

    /// Each subject that it has an opinion of, and whether that is alive.
    pub fn opinions<'a>(&'a self, question: &'a Question) -> impl Iterator<Item = (&'a String, bool)> {
        question
            .subjects
            .iter()
            .zip(self.marks.chars())
            .filter(|it| it.1 != '?')
            .map(|(name, mark)| (name, mark == '+'))
    }
}

/// What a node puts on its Lease: its own vote, and its share of those of the missed nodes, which come shuffled.
/// Each of those is then carried by about four nodes, however large the site.
pub fn carried(own: Vote, others: Vec<Vote>, members: usize, missed: usize) -> String {
    let share = (4 * missed).div_ceil(members.saturating_sub(missed).max(1)).max(4);
    let texts = [own].into_iter().chain(others.into_iter().take(share)).flat_map(|it| serde_json::to_string(&it));
    let mut size = 0;
    let fits = |text: &String| {
        size += text.len() + 1;
        size <= MAX_CARRIED
    };
    format!("[{}]", Vec::from_iter(texts.take_while(fits)).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn question(round: &str, subjects: &[&str]) -> Question {
        Question { round: round.into(), subjects: subjects.iter().map(ToString::to_string).collect() }
    }

    #[test]
    fn a_vote_holds_only_for_its_key_its_question_and_its_own_words() {
        let key = Key::of_seed(&[1; 32]).unwrap();
        let asked = question("r1", &["a", "b", "c"]);
        let sight = |name: &str| (name != "c").then_some(name == "a");
        let vote = key.sign(&asked, sight, Vote { voter: "d".into(), ..Vote::default() });
        assert!(vote.is_by(&key.public(), &asked));
        assert_eq!(
            Vec::from_iter(vote.opinions(&asked).map(|(name, it)| (name.as_str(), it))),
            [("a", true), ("b", false)]
        );

        assert!(!vote.is_by(&Key::of_seed(&[2; 32]).unwrap().public(), &asked) && !vote.is_by("!", &asked));
        for other in [question("r2", &["a", "b", "c"]), question("r1", &["b", "a", "c"])] {
            assert!(!vote.is_by(&key.public(), &other), "{other:?}");
        }
        let changes: [fn(&mut Vote); 5] = [
            |it| it.voter.push('x'),
            |it| it.round.push('x'),
            |it| it.marks = "++?".into(),
            |it| it.unready.push("x".into()),
            |it| it.challenge.push('x'),
        ];
        for change in changes {
            let mut changed = vote.clone();
            change(&mut changed);
            assert!(!changed.is_by(&key.public(), &asked), "{changed:?}");
        }
    }

    #[test]
    fn in_a_site_of_200_a_lease_stays_small_and_a_lone_uplink_carries_every_vote() {
        let key = Key::of_seed(&[1; 32]).unwrap();
        for (missed, count, most) in [(1, 2, 500), (100, 5, 2000), (199, 200, MAX_CARRIED)] {
            let asked = Question { round: "r".repeat(32), subjects: vec!["n".into(); missed] };
            let rest = Vote { voter: "shop-1234-till-01".into(), challenge: "c".repeat(32), ..Vote::default() };
            let vote = key.sign(&asked, |_| Some(true), rest);
            let text = carried(vote.clone(), vec![vote; missed], 200, missed);
            assert_eq!(serde_json::from_str::<Vec<Vote>>(&text).unwrap().len(), count);
            assert!(text.len() <= most, "{missed}: {}", text.len());
        }
    }
}
