//! `pods-api/pods-api.sock`, where programs on the node list and watch its pods with no API server.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use holdfast_core::model::PodUid;
use holdfast_host::grpc;
use holdfast_host::task::changed;
use holdfast_proto::pod::Schema;
use holdfast_proto::pods::pods_server::{Pods, PodsServer};
use holdfast_proto::pods::{
    EventType, GetPodRequest, GetPodResponse, ListPodsRequest, ListPodsResponse, WatchPodsEvent, WatchPodsRequest,
};
use holdfast_stats::counters;
use serde_json::json;
use tokio::sync::mpsc;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::Handles;
use super::pods::{Listed, listed};

type Events = mpsc::Sender<Result<WatchPodsEvent, Status>>;

pub fn serve(handles: &Arc<Handles>) {
    let incoming = grpc::listen(&handles.layout.root.join("pods-api/pods-api.sock"));
    let service = PodsServer::new(Service(handles.clone()));
    tokio::spawn(async move {
        if let Err(error) = Server::builder().serve_with_incoming(service, incoming).await {
            tracing::error!("the pods socket is no longer served: {error}");
        }
    });
}

struct Service(Arc<Handles>);

/// A list that lacks a source's pods would tell a caller that they have gone.
fn all(handles: &Handles) -> Result<BTreeMap<PodUid, Listed>, Status> {
    let is_whole = handles.store.knows_every_pod();
    is_whole.then(|| listed(handles)).ok_or_else(|| Status::failed_precondition("the node does not know its pods yet"))
}

async fn encoded(handles: &Handles, schema: &Schema, it: &Listed) -> Result<Option<Vec<u8>>, Status> {
    let whole = it.whole(handles).await.map_err(|why| Status::internal(why.to_string()))?;
    Ok(whole.map(|pod| schema.encode(&pod)))
}

fn counted<T>(call: &'static str, outcome: Result<T, Status>) -> Result<Response<T>, Status> {
    counters::pods_call(call, outcome.as_ref().err().map_or("OK".into(), |it| format!("{:?}", it.code())));
    outcome.map(Response::new)
}

#[tonic::async_trait]
impl Pods for Service {
    type WatchPodsStream = BoxStream<'static, Result<WatchPodsEvent, Status>>;

    async fn list_pods(&self, _: Request<ListPodsRequest>) -> Result<Response<ListPodsResponse>, Status> {
        let list = async {
            let schema = Schema::read();
            let mut pods = Vec::new();
            for it in all(&self.0)?.values() {
                pods.extend(encoded(&self.0, &schema, it).await?);
            }
            Ok(ListPodsResponse { pods })
        };
        counted("list", list.await)
    }

    async fn get_pod(&self, request: Request<GetPodRequest>) -> Result<Response<GetPodResponse>, Status> {
        let uid = request.into_inner().pod_uid;
        let missing = || Status::not_found(format!("pod with UID {uid} not found"));
        let get = async {
            let it = all(&self.0)?.remove(&uid.as_str().into()).ok_or_else(missing)?;
            Ok(GetPodResponse { pod: encoded(&self.0, &Schema::read(), &it).await?.ok_or_else(missing)? })
        };
        counted("get", get.await)
    }

    async fn watch_pods(&self, _: Request<WatchPodsRequest>) -> Result<Response<Self::WatchPodsStream>, Status> {
        let begin = |_| {
            let (events, mut queue) = mpsc::channel(1);
            let handles = self.0.clone();
            tokio::spawn(async move {
                tokio::select! {
                    Err(why) = watch(&handles, &events) => drop(events.send(Err(why)).await),
                    () = events.closed() => {}
                }
            });
            stream::poll_fn(move |context| queue.poll_recv(context)).boxed()
        };
        counted("watch", all(&self.0).map(begin))
    }
}

/// A slow caller misses the states in between, and always comes to the last.
async fn watch(handles: &Handles, events: &Events) -> Result<(), Status> {
    let schema = Schema::read();
    let mut roster = handles.store.roster.subscribe();
    let mut statuses = handles.pods.activity.subscribe();
    let mut told = BTreeMap::<PodUid, Listed>::new();
    let mut is_first = true;
    let send = async |kind: EventType, pod| drop(events.send(Ok(WatchPodsEvent { r#type: kind.into(), pod })).await);
    loop {
        let now = listed(handles);
        for (uid, it) in Vec::from_iter(told.extract_if(.., |uid, _| !now.contains_key(uid))) {
            let meta = &it.pod.metadata;
            let pod = json!({"metadata": {"name": meta.name, "namespace": meta.namespace, "uid": uid}});
            send(EventType::Deleted, schema.encode(&pod)).await;
        }
        for (uid, it) in now {
            if told.get(&uid) != Some(&it)
                && let Some(pod) = encoded(handles, &schema, &it).await?
            {
                send(if told.insert(uid, it).is_some() { EventType::Modified } else { EventType::Added }, pod).await;
            }
        }
        if std::mem::take(&mut is_first) {
            send(EventType::InitialSyncComplete, Vec::new()).await;
        }
        tokio::select! {
            () = changed(&mut roster) => {}
            () = changed(&mut statuses) => {}
        }
    }
}
