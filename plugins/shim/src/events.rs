//! Tells containerd what has happened to its tasks, in order, also across its restarts.

use std::time::{Duration, Instant, SystemTime};

use containerd_shim_protos::api::ForwardRequest;
use containerd_shim_protos::protobuf::MessageFull;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::shim::event::Envelope;
use containerd_shim_protos::shim_async::{Client, EventsClient};
use containerd_shim_protos::ttrpc::{self, context};
use tokio::sync::{mpsc, oneshot};

/// More are dropped. containerd learns of an exit from its own call to wait, and asks for each state when it starts.
const QUEUE: usize = 1024;
/// An event that is older is of no use to anybody.
const LIFE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(5);

enum Entry {
    Event(Instant, Box<ForwardRequest>),
    Mark(oneshot::Sender<()>),
}

pub struct Events {
    namespace: String,
    queue: mpsc::Sender<Entry>,
}

/// containerd's own form, whose name has no host before it.
pub fn any<M: MessageFull>(message: &M) -> Any {
    Any {
        type_url: M::descriptor().full_name().into(),
        value: message.write_to_bytes().unwrap_or_default(),
        ..Any::new()
    }
}

impl Events {
    pub fn start(socket: String, namespace: &str) -> Self {
        let (queue, entries) = mpsc::channel(QUEUE);
        tokio::spawn(forward(format!("unix://{}", socket.trim_start_matches("unix://")), entries));
        Self { namespace: namespace.into(), queue }
    }

    pub fn publish(&self, topic: &str, event: &impl MessageFull) {
        let envelope = Envelope {
            timestamp: Some(SystemTime::now().into()).into(),
            namespace: self.namespace.clone(),
            topic: topic.into(),
            event: Some(any(event)).into(),
            ..Envelope::new()
        };
        let request = ForwardRequest { envelope: Some(envelope).into(), ..ForwardRequest::new() };
        let _ = self.queue.try_send(Entry::Event(Instant::now(), request.into()));
    }

    /// Returns once the events so far are sent, or containerd seems to be away.
    pub async fn flush(&self) {
        let (mark, reached) = oneshot::channel();
        let _ = self.queue.try_send(Entry::Mark(mark));
        let _ = tokio::time::timeout(2 * PAUSE, reached).await;
    }
}

async fn forward(address: String, mut entries: mpsc::Receiver<Entry>) {
    let mut client = None;
    while let Some(entry) = entries.recv().await {
        match entry {
            Entry::Event(since, request) => {
                while since.elapsed() < LIFE && send(&address, &mut client, &request).await.is_err() {
                    tokio::time::sleep(PAUSE).await;
                }
            }
            Entry::Mark(mark) => drop(mark.send(())),
        }
    }
}

/// A connection that has failed once is not used again.
async fn send(address: &str, kept: &mut Option<EventsClient>, request: &ForwardRequest) -> ttrpc::Result<()> {
    let client = match kept.take() {
        Some(client) => client,
        None => EventsClient::new(Client::connect(address).await?),
    };
    client.forward(context::with_duration(PATIENCE), request).await?;
    *kept = Some(client);
    Ok(())
}
