use std::sync::atomic::{AtomicUsize, Ordering};

use holdfast_proto::health::health_client::HealthClient;
use holdfast_proto::health::health_server::{Health, HealthServer};
use holdfast_proto::health::{HealthCheckRequest, HealthCheckResponse};
use tokio::sync::oneshot;
use tonic::transport::Server;

use super::*;

const LIMIT: Duration = Duration::from_secs(30);

/// Answers each call with how many it has had.
#[derive(Default)]
struct Counter(AtomicUsize);

#[tonic::async_trait]
impl Health for Counter {
    async fn check(&self, _: tonic::Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        Ok(Response::new(HealthCheckResponse { status: self.0.fetch_add(1, Ordering::Relaxed) as i32 + 1 }))
    }
}

#[tokio::test]
async fn a_channel_names_a_missing_socket_and_then_follows_its_server_through_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    let client = HealthClient::new(channel(&socket));
    let check = || async { client.clone().check(HealthCheckRequest::default()).await };
    let error = ask("Check", LIMIT, check()).await.unwrap_err();
    assert!(error.to_string().starts_with(&format!("Check failed: {}: No such file", socket.display())), "{error}");
    for _ in 0..2 {
        let (stop, stopped) = oneshot::channel::<()>();
        let service = HealthServer::new(Counter::default());
        let incoming = listen(&socket);
        let server = tokio::spawn(Server::builder().serve_with_incoming_shutdown(service, incoming, async {
            let _ = stopped.await;
        }));
        assert_eq!(ask("Check", LIMIT, once_listening(check)).await.unwrap().status, 1);
        drop(stop);
        server.await.unwrap().unwrap();
    }
}
