//! One site's questions and votes, and the verdicts that follow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_formats::peers::vote::{Question, Vote};
use holdfast_formats::peers::{MAX_MEMBERS, ROUND, Roster};

use super::census::Site;

/// A vote counts for this long after its question was put.
const LIFETIME: Duration = ROUND.saturating_mul(4);
pub const VERDICTS: [Verdict; 4] = [Verdict::Pending, Verdict::Alive, Verdict::Dead, Verdict::Undecided];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// There is no majority, and this replica has not listened for long enough to say so.
    Pending,
    Alive,
    Dead,
    Undecided,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub verdict: Verdict,
    /// The node's own word on which of its pods are not ready, if it has been heard.
    pub unready: Option<BTreeSet<String>>,
    /// The count, in words.
    pub summary: String,
}

#[derive(Default)]
pub struct Tally {
    /// The open questions by their rounds, and when each was put.
    questions: BTreeMap<String, (Arc<Question>, Instant)>,
    /// Each voter's latest.
    ballots: BTreeMap<String, Ballot>,
    missed_since: BTreeMap<String, Instant>,
}

struct Ballot {
    vote: Vote,
    key: String,
    question: Arc<Question>,
    asked: Instant,
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Alive => "alive",
            Self::Dead => "dead",
            Self::Undecided => "undecided",
        }
    }
}

fn is_open(asked: Instant, now: Instant) -> bool {
    now.saturating_duration_since(asked) < LIFETIME
}

impl Tally {
    pub fn pose(&mut self, question: Question, at: Instant) {
        self.questions.entry(question.round.clone()).or_insert((Arc::new(question), at));
    }

    /// Takes in what a Lease carries. Returns the cause for each vote that it refuses.
    pub fn hear(&mut self, carried: &str, roster: &Roster, now: Instant) -> Vec<&'static str> {
        match serde_json::from_str::<Vec<Vote>>(carried) {
            Ok(all) => all.into_iter().take(MAX_MEMBERS).filter_map(|it| self.accept(it, roster, now).err()).collect(),
            Err(_) => Vec::from_iter((!carried.is_empty()).then_some("unreadable")),
        }
    }

    fn accept(&mut self, vote: Vote, roster: &Roster, now: Instant) -> Result<(), &'static str> {
        let key = roster.get(&vote.voter).ok_or("stranger")?.key.clone();
        let (question, asked) = self.questions.get(&vote.round).filter(|it| is_open(it.1, now)).ok_or("stale")?.clone();
        // A node with no uplink answers a round both before and after its own probes for it, and nothing orders the
        // two. The one with more opinions stands, so that neither can be played back to undo the other.
        let weight = |vote: &Vote| vote.opinions(&question).count();
        if self.ballots.get(&vote.voter).is_some_and(|it| (it.asked, weight(&it.vote)) >= (asked, weight(&vote))) {
            return Ok(());
        }
        vote.is_by(&key, &question).then_some(()).ok_or("forged")?;
        self.ballots.insert(vote.voter.clone(), Ballot { vote, key, question, asked });
        Ok(())
    }

    /// Also forgets what has run out.
    pub fn standings(&mut self, site: &Site, now: Instant) -> BTreeMap<String, Standing> {
        self.questions.retain(|_, it| is_open(it.1, now));
        self.ballots
            .retain(|voter, it| is_open(it.asked, now) && site.roster.get(voter).is_some_and(|own| own.key == it.key));
        self.missed_since.retain(|name, _| site.missed.contains(name));
        let mut counts = BTreeMap::<&String, [usize; 2]>::new();
        for (subject, is_alive) in self.ballots.values().flat_map(|it| it.vote.opinions(&it.question)) {
            counts.entry(subject).or_default()[usize::from(is_alive)] += 1;
        }
        let standing = |name: &String| {
            let [dead, alive] = counts.get(name).copied().unwrap_or_default();
            let verdict = match is_open(*self.missed_since.entry(name.clone()).or_insert(now), now) {
                _ if 2 * alive > site.size => Verdict::Alive,
                _ if 2 * dead > site.size => Verdict::Dead,
                true => Verdict::Pending,
                false => Verdict::Undecided,
            };
            let own = self.ballots.get(name).filter(|it| it.question.subjects.contains(name));
            let summary = format!("of the {} nodes of site {}, {alive} see it and {dead} do not", site.size, site.name);
            (
                name.clone(),
                Standing { verdict, unready: own.map(|it| it.vote.unready.iter().cloned().collect()), summary },
            )
        };
        site.missed.iter().map(standing).collect()
    }
}

#[cfg(test)]
mod tests {
    use holdfast_formats::peers::Member;
    use holdfast_formats::peers::vote::Key;

    use super::*;

    fn key(voter: usize) -> Key {
        Key::of_seed(&[voter as u8; 32]).unwrap()
    }

    /// The node `0` is missed.
    fn site(size: usize) -> Site {
        let member = |it: usize| (it.to_string(), Member { address: ([10, 0, 0, 1], 1).into(), key: key(it).public() });
        Site { name: "shop".into(), size, roster: (0..size).map(member).collect(), missed: vec!["0".into()] }
    }

    fn question(round: &str) -> Question {
        Question { round: round.into(), subjects: vec!["0".into()] }
    }

    fn vote(signer: usize, voter: usize, round: &str, is_alive: bool) -> String {
        let rest = Vote { voter: voter.to_string(), ..Vote::default() };
        serde_json::to_string(&[key(signer).sign(&question(round), |_| Some(is_alive), rest)]).unwrap()
    }

    #[test]
    fn a_verdict_needs_more_than_half_of_the_whole_site() {
        let began = Instant::now();
        for (marks, expected) in [
            ("?", Verdict::Undecided),
            ("?+", Verdict::Undecided),
            ("++", Verdict::Alive),
            ("?-", Verdict::Undecided),
            ("?++", Verdict::Alive),
            ("?--", Verdict::Dead),
            ("?+-", Verdict::Undecided),
            ("++--", Verdict::Undecided),
            ("??--", Verdict::Undecided),
            ("?+++", Verdict::Alive),
        ] {
            let mut tally = Tally::default();
            let site = site(marks.len());
            let now = began + LIFETIME;
            assert_eq!(tally.standings(&site, began)["0"].verdict, Verdict::Pending);
            tally.pose(question("r"), now);
            for (voter, mark) in marks.chars().enumerate().filter(|it| it.1 != '?') {
                // Several nodes may carry one vote.
                (0..2).for_each(|_| {
                    assert!(tally.hear(&vote(voter, voter, "r", mark == '+'), &site.roster, now).is_empty())
                });
            }
            assert_eq!(tally.standings(&site, now)["0"].verdict, expected, "{marks}");
        }
    }

    #[test]
    fn a_forged_or_replayed_vote_is_refused_and_a_verdict_ends_with_its_votes() {
        let mut tally = Tally::default();
        let site = site(3);
        let began = Instant::now();
        let verdict = |tally: &mut Tally, now| tally.standings(&site, now)["0"].verdict;
        tally.pose(question("first"), began);
        for (carried, cause) in [
            (vote(1, 2, "first", true), "forged"),
            (vote(1, 1, "other", true), "stale"),
            (vote(7, 7, "first", true), "stranger"),
            ("[{".into(), "unreadable"),
        ] {
            assert_eq!(tally.hear(&carried, &site.roster, began), [cause]);
        }
        let hear = |tally: &mut Tally, round, is_alive, now| {
            [1, 2].map(|it| tally.hear(&vote(it, it, round, is_alive), &site.roster, now)).concat()
        };
        hear(&mut tally, "first", true, began);
        assert_eq!(verdict(&mut tally, began), Verdict::Alive);

        tally.pose(question("second"), began + ROUND);
        hear(&mut tally, "second", false, began + ROUND);
        hear(&mut tally, "first", true, began + ROUND);
        assert_eq!(verdict(&mut tally, began + LIFETIME), Verdict::Dead);

        let late = began + ROUND + LIFETIME;
        tally.pose(question("second"), began + ROUND);
        assert_eq!(hear(&mut tally, "second", false, late), ["stale", "stale"]);
        assert_eq!(verdict(&mut tally, late), Verdict::Undecided);
    }
}
