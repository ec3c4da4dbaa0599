//! Peer health: when the cloud misses a node of this site, the others probe it and vote. See `docs/tasks/peer-health.md`.

mod exchange;
mod feed;
mod probe;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use holdfast_apiserver::Api;
use holdfast_core::report::status::Part;
use holdfast_core::settings::Settings;
use holdfast_formats::peers::sight::Sight;
use holdfast_formats::peers::vote;
use holdfast_formats::peers::vote::{Key, Question, Vote};
use holdfast_formats::peers::{KEY_ANNOTATION, Roster};
use holdfast_host::task::{Complaint, Retry, changed, lock, publish};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use holdfast_store::disk::Shelf;
use ring::rand::{SecureRandom, SystemRandom};
use serde_json::json;
use tokio::sync::watch;

use crate::Error;

const KEY_RECORD: &str = "peer-key";
const AT_ONCE: usize = 64;
/// The least time between two sweeps, however often strangers ask.
const REST: Duration = Duration::from_secs(2);

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub store: Arc<Store>,
    pub pods: Arc<PodRegistry>,
    /// What the node's Lease is to carry for peer health.
    pub votes: watch::Sender<Option<String>>,
    /// How peer health stands, where it is on.
    pub peer_health: watch::Sender<Option<Part>>,
}

struct Peers {
    handles: Arc<Handles>,
    key: Key,
    roster: Mutex<Arc<Roster>>,
    sight: Mutex<Sight>,
    /// The cloud's open question.
    asked: watch::Sender<Option<Question>>,
    /// The last that a peer has passed on. Only this reaches a node with no uplink.
    overheard: watch::Sender<Option<Question>>,
}

pub async fn start(handles: &Arc<Handles>) -> Result<(), Error> {
    let settings = &handles.settings.own.peer_health;
    let Some(api) = handles.api.clone().filter(|_| settings.enabled) else {
        settings.enabled.then(|| tracing::warn!("peer health stays off: the node is standalone"));
        return Ok(());
    };
    let listener = exchange::bind(settings.port.get()).await?;
    let roster = Mutex::new(feed::stored(handles));
    let (sight, asked, overheard) = Default::default();
    let peers = Arc::new(Peers { handles: handles.clone(), key: own_key(handles)?, roster, sight, asked, overheard });
    tokio::spawn(async move {
        tokio::join!(
            exchange::serve(&peers, listener),
            feed::run(&peers, &api),
            peers.announce(&api),
            peers.answer_the_cloud(),
        )
    });
    Ok(())
}

/// It is kept, so that a node which boots with no uplink is still known to its peers.
fn own_key(handles: &Handles) -> Result<Key, Error> {
    let store = &handles.store;
    let mut seed = [0; 32];
    let sealed = store.disk.load_one::<String>(Shelf::Node, KEY_RECORD).and_then(|it| BASE64_STANDARD.decode(it).ok());
    if let Some(key) = sealed.and_then(|it| Key::of_seed(&store.vault.unseal(KEY_RECORD, &it)?)) {
        return Ok(key);
    }
    SystemRandom::new().fill(&mut seed).map_err(|_| Error::NoKey)?;
    if store.vault.lock.is_none() {
        store.disk.set(Shelf::Node, KEY_RECORD, Some(&BASE64_STANDARD.encode(store.vault.seal(KEY_RECORD, &seed))));
    }
    Key::of_seed(&seed).ok_or(Error::NoKey)
}

impl Peers {
    fn show(&self, state: Result<String, String>) {
        self.handles.peer_health.send_replace(Some(Part::new(state.clone().unwrap_or_default(), state.err())));
    }

    /// Keeps the port and the key on the Node, which no other node can write.
    async fn announce(&self, api: &Api) {
        let own = format!("{} {}", self.handles.settings.own.peer_health.port, self.key.public());
        let path = format!("/api/v1/nodes/{}", self.handles.node.name);
        let patch = json!({"metadata": {"annotations": {KEY_ANNOTATION: own}}});
        let mut registered = self.handles.node.registered.subscribe();
        let mut retry = Retry::uplink();
        let mut complaint = Complaint::default();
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
        let mut asked = self.asked.subscribe();
        let mut overheard = self.overheard.subscribe();
        loop {
            tokio::select! {
                biased;
                () = changed(&mut asked) => {
                    let question = asked.borrow_and_update().clone();
                    let mut votes = None;
                    if let Some(question) = question {
                        let others = self.sweep(&question).await;
                        let members = lock(&self.roster).len();
                        votes = Some(vote::carried(self.vote(&question, ""), others, members, question.subjects.len()));
                    }
                    publish(&self.handles.votes, votes);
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
                let (passed, vote) = probe::run(&self.handles.settings.own.peer_health, name, member, question).await;
                lock(&self.sight).note(name, passed, self.handles.node.began.elapsed());
                vote.filter(|_| *name != self.handles.node.name)
            });
        }
        fastrand::shuffle(&mut probes);
        let mut votes: Vec<_> = stream::iter(probes).buffer_unordered(AT_ONCE).collect().await;
        fastrand::shuffle(&mut votes);
        votes.into_iter().flatten().collect()
    }

    fn vote(&self, question: &Question, challenge: &str) -> Vote {
        let handles = &self.handles;
        let now = self.handles.node.began.elapsed();
        let is_ready = |it: &holdfast_core::model::Condition| it.kind == "ContainersReady" && it.status == "True";
        let ready =
            Vec::from_iter(handles.pods.all().into_iter().filter(|it| it.status.conditions.iter().any(is_ready)));
        let mut unready = Vec::new();
        // The cloud hears of the pods of any other node from that node itself.
        if question.subjects.contains(&handles.node.name) {
            let roster = handles.store.roster.borrow();
            let others = roster.api.keys().filter(|uid| ready.iter().all(|it| it.pod.uid() != *uid));
            unready.extend(others.map(|uid| vote::short(&uid.to_string())));
        }
        let rest = Vote { voter: handles.node.name.clone(), unready, challenge: challenge.into(), ..Vote::default() };
        self.key.sign(question, |name| lock(&self.sight).is_alive(name, now), rest)
    }
}
