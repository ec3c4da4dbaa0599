//! Peer health: when the cloud misses a node of this site, the others probe it and vote. See `docs/peer-health.md`.

mod exchange;
mod feed;
mod probe;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use holdfast_core::peers::sight::Sight;
use holdfast_core::peers::vote::{self, Key, Question, Vote};
use holdfast_core::peers::{KEY_ANNOTATION, Roster};
use holdfast_core::report::status::Part;
use ring::rand::{SecureRandom, SystemRandom};
use serde_json::json;
use tokio::sync::watch;

use crate::agent::Agent;
use crate::api::Api;
use crate::store::disk::Shelf;
use crate::task::{Complaint, Retry, changed, lock, publish};

const KEY_RECORD: &str = "peer-key";
const AT_ONCE: usize = 64;
/// The least time between two sweeps, however often strangers ask.
const REST: Duration = Duration::from_secs(2);

struct Peers {
    agent: Arc<Agent>,
    key: Key,
    roster: Mutex<Arc<Roster>>,
    sight: Mutex<Sight>,
    /// The cloud's open question.
    asked: watch::Sender<Option<Question>>,
    /// The last that a peer has passed on. Only this reaches a node with no uplink.
    overheard: watch::Sender<Option<Question>>,
}

pub async fn start(agent: &Arc<Agent>) -> Result<(), String> {
    let settings = &agent.settings.own.peer_health;
    let Some(api) = agent.api.clone().filter(|_| settings.enabled) else {
        settings.enabled.then(|| tracing::warn!("peer health stays off: the node is standalone"));
        return Ok(());
    };
    let listener = exchange::bind(settings.port.get()).await?;
    let (roster, (sight, asked, overheard)) = (Mutex::new(feed::stored(agent)), Default::default());
    let peers = Arc::new(Peers { agent: agent.clone(), key: own_key(agent)?, roster, sight, asked, overheard });
    tokio::spawn(async move {
        tokio::join!(
            exchange::serve(&peers, listener),
            feed::keep(&peers, &api),
            peers.announce(&api),
            peers.answer_the_cloud(),
        )
    });
    Ok(())
}

/// It is kept, so that a node which boots with no uplink is still known to its peers.
fn own_key(agent: &Agent) -> Result<Key, String> {
    let (store, mut seed) = (&agent.store, [0; 32]);
    let sealed = store.disk.load_one::<String>(Shelf::Node, KEY_RECORD).and_then(|it| BASE64_STANDARD.decode(it).ok());
    if let Some(key) = sealed.and_then(|it| Key::of_seed(&store.vault.unseal(KEY_RECORD, &it)?)) {
        return Ok(key);
    }
    SystemRandom::new().fill(&mut seed).map_err(|_| "the kernel gives no random bytes")?;
    if store.vault.lock.is_none() {
        store.disk.set(Shelf::Node, KEY_RECORD, Some(&BASE64_STANDARD.encode(store.vault.seal(KEY_RECORD, &seed))));
    }
    Key::of_seed(&seed).ok_or_else(|| "cannot make a key for peer health".into())
}

impl Peers {
    fn show(&self, state: Result<String, String>) {
        *lock(&self.agent.peer_health) = Some(Part::new(state.clone().unwrap_or_default(), state.err()));
    }

    /// Keeps the port and the key on the Node, which no other node can write.
    async fn announce(&self, api: &Api) {
        let own = format!("{} {}", self.agent.settings.own.peer_health.port, self.key.public());
        let (path, patch) =
            (format!("/api/v1/nodes/{}", self.agent.name), json!({"metadata": {"annotations": {KEY_ANNOTATION: own}}}));
        let (mut registered, mut retry, mut complaint) =
            (self.agent.registered.subscribe(), Retry::uplink(), Complaint::default());
        loop {
            let node = registered.borrow_and_update().clone();
            if node.is_some_and(|it| it.0.metadata.annotations.get(KEY_ANNOTATION) != Some(&own))
                && let Err(error) = api.patch(&path, &patch).await
            {
                error.complain(&mut complaint, "put the key for peer health on the Node");
                api.pause(&mut retry).await;
                continue;
            }
            changed(&mut registered).await;
        }
    }

    async fn answer_the_cloud(&self) {
        let (mut asked, mut overheard) = (self.asked.subscribe(), self.overheard.subscribe());
        loop {
            tokio::select! {
                biased;
                () = changed(&mut asked) => {
                    let question = asked.borrow_and_update().clone();
                    let mut votes = None;
                    if let Some(question) = question {
                        let (others, members) = (self.sweep(&question).await, lock(&self.roster).len());
                        votes = Some(vote::carried(self.vote(&question, ""), others, members, question.subjects.len()));
                    }
                    publish(&self.agent.votes, votes);
                }
                () = changed(&mut overheard) => {
                    let question = overheard.borrow_and_update().clone();
                    if let Some(question) = question.filter(|it| self.asked.borrow().as_ref() != Some(it)) {
                        self.sweep(&question).await;
                    }
                }
            }
            tokio::time::sleep(REST).await;
        }
    }

    /// Probes the subjects, and returns the votes with which they answered, in any order. Only members of the roster
    /// are ever dialled, whoever asks.
    async fn sweep(&self, question: &Question) -> Vec<Vote> {
        let roster = lock(&self.roster).clone();
        let mut probes = Vec::new();
        for (name, member) in roster.iter().filter(|(name, _)| question.subjects.contains(name)) {
            probes.push(async move {
                let (passed, vote) = probe::run(&self.agent.settings.own.peer_health, name, member, question).await;
                lock(&self.sight).note(name, passed, self.agent.began.elapsed());
                vote.filter(|_| *name != self.agent.name)
            });
        }
        fastrand::shuffle(&mut probes);
        let mut votes: Vec<_> = stream::iter(probes).buffer_unordered(AT_ONCE).collect().await;
        fastrand::shuffle(&mut votes);
        votes.into_iter().flatten().collect()
    }

    fn vote(&self, question: &Question, challenge: &str) -> Vote {
        let (agent, now) = (&self.agent, self.agent.began.elapsed());
        let is_ready = |it: &holdfast_core::model::Condition| it.kind == "ContainersReady" && it.status == "True";
        let ready =
            Vec::from_iter(agent.board.all().into_iter().filter(|it| it.status.conditions.iter().any(is_ready)));
        let mut unready = Vec::new();
        // The cloud hears of the pods of any other node from that node itself.
        if question.subjects.contains(&agent.name) {
            let roster = agent.store.roster.borrow();
            let others = roster.api.keys().filter(|uid| ready.iter().all(|it| it.pod.uid() != *uid));
            unready.extend(others.map(|uid| vote::short(&uid.to_string())));
        }
        let rest = Vote { voter: agent.name.clone(), unready, challenge: challenge.into(), ..Vote::default() };
        self.key.sign(question, |name| lock(&self.sight).is_alive(name, now), rest)
    }
}
