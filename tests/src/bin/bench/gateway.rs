//! The gateway with its shipped configuration: what it adds to a request, the connections that watches take, and
//! leases in a storm of lists.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use holdfast_http::pem;
use holdfast_http::tls::Identity;
use holdfast_proxy::{Body, Place, Pool, tls};
use holdfast_tests::fleet::{self, Replica};
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use holdfast_tests::{cluster, world};
use http::{Request, Response};
use tokio::time::{sleep, timeout};

use crate::nginx;
use crate::samples::{Samples, head, short};

/// The API server's certificate has it too.
const NAME: &str = "kubernetes.default.svc";
const REQUESTS: usize = 5000;
const MOST_ADDED: f64 = 0.5;
const WATCHES: usize = 2000;
const MOST_CONNECTIONS: usize = 25;
const LISTERS: usize = 1500;
const STORM: Duration = Duration::from_secs(40);
/// What the kubelet allows a renewal.
const RENEWING: Duration = Duration::from_secs(10);

/// With connections of its own.
#[derive(Clone)]
struct Client {
    pool: Arc<Pool>,
    token: String,
}

impl Client {
    /// With no token, it is the node `bench`.
    fn new(address: &str, token: &str) -> Self {
        let read = |it| fs::read(world::folder().join(it)).unwrap();
        let identity = token.is_empty().then(|| Identity::from_pem(&read("bench.crt"), &read("bench.key")).unwrap());
        let tls = tls::client(Some(pem::roots(&cluster::authority()).unwrap()), identity.as_ref()).unwrap();
        let place =
            Place { address: address.into(), tls: Some((tls, NAME.try_into().unwrap())), is_http2: true, ping: None };
        Self { pool: Pool::new(place), token: token.into() }
    }

    async fn send(&self, method: &str, path: &str, body: String) -> Option<Response<Body>> {
        let request =
            Request::builder().method(method).uri(path).header("authorization", format!("Bearer {}", self.token));
        let request = request
            .header("accept-encoding", "gzip")
            .header("content-type", "application/merge-patch+json")
            .body(Body::of(body))
            .unwrap();
        self.pool.send(Box::new(request), &NAME.parse().unwrap()).await.ok()
    }

    /// Whether a whole answer of 200 came.
    async fn call(&self, method: &str, path: &str, body: String) -> bool {
        let Some(mut response) = self.send(method, path, body).await else { return false };
        response.body_mut().whole(usize::MAX).await.is_ok() && response.status() == 200
    }
}

/// Each case has a title, a token, and the port of the nginx that it is held against.
async fn latency(gateway: &str, cases: [(&str, &str, u16); 3], path: &str) -> bool {
    head("A GET (ms): median (p99, spread) | Direct | The gateway | nginx | The gateway adds | nginx adds");
    let mut is_within = true;
    for (title, token, port) in cases {
        let ways = [format!("{CLOUD_IP}:6443"), gateway.into(), format!("{CLOUD_IP}:{port}")];
        let clients = ways.map(|it| Client::new(&it, token));
        let mut times = <[Samples; 3]>::default();
        for round in 0..REQUESTS + 200 {
            for way in (0..3).map(|it| (it + round) % 3) {
                let began = Instant::now();
                assert!(clients[way].call("GET", path, String::new()).await);
                Some(began.elapsed()).filter(|_| round >= 200).into_iter().for_each(|it| times[way].time(it));
            }
        }
        let [own, theirs] = [1, 2].map(|it| times[it].median() - times[0].median());
        println!(
            "| {title} | {} | {} | {} |",
            times.each_ref().map(Samples::summary).join(" | "),
            short(own),
            short(theirs)
        );
        is_within &= own <= MOST_ADDED.min(theirs);
    }
    is_within
}

async fn watches(t: &Scope, gateway: &Replica, token: &str, map: &Value) -> bool {
    let path = format!(
        "/api/v1/namespaces/{}/configmaps?watch=1&resourceVersion={}",
        t.namespace(),
        text(&map["metadata"]["resourceVersion"])
    );
    let mut open = Vec::new();
    for client in (0..WATCHES).map(|_| Client::new(&gateway.address, token)) {
        open.push(client.send("GET", &path, String::new()).await.filter(|it| it.status() == 200).unwrap());
    }
    let sockets = sh(&format!("ss -Htnp state established dport = :6443 | grep -c pid={},", gateway.pid()));
    let began = Instant::now();
    let connections = sockets.parse::<usize>().unwrap();
    t.patch(map, json!({"data": {"key": "new"}}));
    for watch in &mut open {
        watch.body_mut().begin().await.unwrap();
        assert!(!watch.body().is_empty());
    }
    let took = short(began.elapsed().as_secs_f64() * 1e3);
    let memory = short(crate::gauge::field(gateway.pid(), "VmRSS"));
    println!(
        "\n{WATCHES} watches, each on its own connection, take {connections} to the API server and {memory} MiB. A change reaches all in {took} ms."
    );
    connections <= MOST_CONNECTIONS
}

/// Prints a row, and returns how many renewals failed.
async fn storm(title: &str, address: &str, token: &str, path: &str) -> usize {
    let lists = Arc::new(AtomicUsize::new(0));
    let mut listers = tokio::task::JoinSet::new();
    for client in (0..LISTERS).map(|_| Client::new(address, token)) {
        let path = path.to_owned();
        let lists = lists.clone();
        listers.spawn(async move {
            loop {
                match client.call("GET", &path, String::new()).await {
                    true => _ = lists.fetch_add(1, Relaxed),
                    // As `Retry-After` asks.
                    false => sleep(Duration::from_secs(1)).await,
                }
            }
        });
    }
    // On a thread of its own, so that the listers' work does not delay it.
    let node = Client::new(address, "");
    let renew = async move {
        let began = Instant::now();
        let mut renewals = Vec::new();
        while began.elapsed() < STORM {
            let node = node.clone();
            let body = json!({"spec": {"leaseDurationSeconds": 40 + renewals.len()}}).to_string();
            renewals.push(tokio::spawn(async move {
                let began = Instant::now();
                let path = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/bench";
                (timeout(RENEWING, node.call("PATCH", path, body)).await == Ok(true), began.elapsed())
            }));
            sleep(Duration::from_millis(500)).await;
        }
        futures_util::future::try_join_all(renewals).await.unwrap()
    };
    let renewals = tokio::task::spawn_blocking(|| holdfast_tests::block_on(renew)).await.unwrap();
    let mut times = Samples::default();
    renewals.iter().for_each(|it| times.time(it.1));
    let failed = renewals.iter().filter(|it| !it.0).count();
    println!("| {title} | {} | {failed} of {} | {} |", times.summary(), renewals.len(), lists.load(Relaxed));
    failed
}

pub fn run(t: &Scope) -> bool {
    let kubectl = t.cluster().kubectl();
    let own = t.namespace();
    let [port, certified, impersonating] = [(); 3].map(|()| fleet::port());
    let token = sh(&format!(
        "{{ {0} crds | {kubectl} apply -f -; {kubectl} wait --for condition=Established crd --all; {kubectl} apply -f {1}/role.yaml -f {1}/upstream-role.yaml
           {kubectl} -n {own} create rolebinding view --clusterrole view --serviceaccount {own}:default --user system:node:bench; }} >&2
         {kubectl} -n {own} create token default",
        quote(fleet::program("cloud")),
        quote(checkout("deploy/gateway")),
    ));
    fs::write(world::folder().join("gateway.json"), fleet::upstream_cluster(t.cluster(), NAME, &[6443]).to_string())
        .unwrap();
    cluster::certify("bench", "/O=system:nodes/CN=system:node:bench", "DNS:bench");
    let gateway = Replica::gateway(&["--config=gateway.json".into()]);
    let direct = format!("{CLOUD_IP}:6443");
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}});
    let user = t.api().create(&review)["status"]["user"].take();
    let name = &user["username"];
    let uid = &user["uid"];
    let id = &user["extra"]["authentication.kubernetes.io/credential-id"][0];
    let lent = sh(&format!(
        "jq -r .spec.clientConfig.bearerToken {} | base64 -d",
        quote(world::folder().join("gateway.json"))
    ));
    let _nginx = nginx::start(port, &format!(
        "upstream api {{ server {direct}; keepalive 16; keepalive_requests 100000000; }}
         upstream as-node {{ server {direct}; keepalive 16; keepalive_requests 100000000; }}
         ssl_certificate {NAME}.crt; ssl_certificate_key {NAME}.key;
         server {{ listen {certified} ssl http2; ssl_client_certificate ca.crt; ssl_verify_client on;
                   proxy_ssl_certificate bench.crt; proxy_ssl_certificate_key bench.key; location / {{ proxy_pass https://as-node; }} }}
         server {{ listen {impersonating} ssl http2; proxy_set_header Connection ''; proxy_set_header Authorization 'Bearer {lent}';
                   proxy_set_header Impersonate-User {name}; proxy_set_header Impersonate-Uid {uid};
                   proxy_set_header Impersonate-Extra-authentication.kubernetes.io%2Fcredential-id {id}; location / {{ proxy_pass https://api; }} }}
         server {{ listen {port} ssl http2; location / {{ proxy_pass https://api; }} }}"
    ));
    let map = t.create(config_map("small", json!({"key": "old"})));
    let lease = json!({"name": "bench", "namespace": "kube-node-lease"});
    t.api().create(&json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": lease}));
    std::thread::sleep(Duration::from_secs(5));
    crate::tunnel::allow_many_files();
    holdfast_tests::block_on(async {
        let cases = [
            ("A certificate", "", certified),
            ("A token", &token, port),
            ("A token; nginx impersonates too", &token, impersonating),
        ];
        let is_quick = latency(&gateway.address, cases, &path_of(&map)).await;
        let is_shared = watches(t, &gateway, &token, &map).await;
        let template = pod(
            "",
            IDLE,
            json!({"env": Vec::from_iter((0..40).map(|it| json!({"name": format!("V{it}"), "value": "x"})))}),
            json!({"nodeName": "none", "tolerations": [{"operator": "Exists"}]}),
        );
        t.api().create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "none"}}));
        (0..500)
            .for_each(|it| drop(t.create(merge(template.clone(), json!({"metadata": {"name": format!("pod-{it}")}})))));
        head(
            "1,500 clients list 500 pods, again and again | A lease's renewal (ms) | Failed, or over 10 s | Lists served",
        );
        let path = format!("/api/v1/namespaces/{own}/pods?resourceVersion=0");
        let shielded = storm("Through the gateway", &gateway.address, &token, &path).await;
        sleep(Duration::from_secs(5)).await;
        let bare = storm("Direct", &direct, &token, &path).await;
        is_quick && is_shared && shielded == 0 && bare > 0
    })
}
