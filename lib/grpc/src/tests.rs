use bytes::BytesMut;
use holdfast_proto::health::health_server::{Health, HealthServer};
use holdfast_proto::health::{HealthCheckRequest, HealthCheckResponse};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::time::timeout;
use tonic::Response;
use tonic::transport::Server;

use super::authority::*;
use super::*;

const LIMIT: Duration = Duration::from_secs(30);
const DATA: u8 = 0;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;

struct Serving;

#[tonic::async_trait]
impl Health for Serving {
    async fn check(&self, _: tonic::Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        Ok(Response::new(HealthCheckResponse { status: 1 }))
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut out = BytesMut::new();
    put_frame(&mut out, kind, flags, stream.to_be_bytes(), payload);
    out.into()
}

/// Fifty calls as Go sends them: the first fills the table, and the others only point into it.
fn calls_with_a_path_as_authority() -> Vec<u8> {
    // "/a/a" in HPACK's Huffman code.
    let authority = [0x41, 0x83, 0x60, 0x6c, 0x0f];
    let first =
        [&[0x83, 0x86][..], b"\x44\x1c/grpc.health.v1.Health/Check", &authority, b"\x5f\x10application/grpc"].concat();
    let headers = loona_hpack::Decoder::new().decode(&first).unwrap();
    assert_eq!(headers[3], (b":authority".to_vec(), b"/a/a".to_vec()));

    let mut sent = [PREFACE, &frame(SETTINGS, 0, 0, &[])].concat();
    let padded = [&[2][..], &[0, 0, 0, 0, 15], &first[..10], &[0, 0]].concat();
    sent.extend(frame(HEADERS, PADDED | PRIORITY, 1, &padded));
    sent.extend(frame(CONTINUATION, END_HEADERS, 1, &first[10..]));
    for stream in (1..100).step_by(2) {
        if stream > 1 {
            sent.extend(frame(HEADERS, END_HEADERS, stream, &[0x83, 0x86, 0xc0, 0xbf, 0xbe]));
        }
        sent.extend(frame(DATA, END_STREAM, stream, &[0; 5]));
    }
    sent
}

/// How many of those calls are answered before one is reset.
async fn answered(socket: &Path) -> usize {
    let mut stream = UnixStream::connect(socket).await.unwrap();
    stream.write_all(&calls_with_a_path_as_authority()).await.unwrap();
    let mut answers = 0;
    while answers < 50 {
        let mut head = [0; 9];
        timeout(LIMIT, stream.read_exact(&mut head)).await.unwrap().unwrap();
        let mut payload = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
        stream.read_exact(&mut payload).await.unwrap();
        match head[3] {
            DATA if !payload.is_empty() => answers += 1,
            RESET => break,
            _ => {}
        }
    }
    answers
}

#[tokio::test]
async fn a_path_as_authority_is_served_where_a_plain_listener_resets_it() {
    let folder = tempfile::tempdir().unwrap();
    let ours = folder.path().join("ours");
    let plain = folder.path().join("plain");
    let service = || HealthServer::new(Serving);
    tokio::spawn(Server::builder().serve_with_incoming(service(), connections(UnixListener::bind(&ours).unwrap())));
    let incoming = futures_util::stream::unfold(UnixListener::bind(&plain).unwrap(), |listener| async {
        Some((listener.accept().await.map(|(stream, _)| stream), listener))
    });
    tokio::spawn(Server::builder().serve_with_incoming(service(), incoming));
    assert_eq!((answered(&ours).await, answered(&plain).await), (50, 0));
}

#[test]
fn how_the_bytes_are_split_changes_nothing() {
    let sent = calls_with_a_path_as_authority();
    let rewrite = |size| {
        let mut rewriter = Rewriter::new();
        let mut out = BytesMut::new();
        sent.chunks(size).for_each(|chunk| rewriter.feed(chunk, &mut out).unwrap());
        out
    };
    let whole = rewrite(sent.len());
    assert_eq!(whole.windows(9).filter(|text| text == b"localhost").count(), 50);
    (1..40).for_each(|size| assert_eq!(rewrite(size), whole));
}

#[test]
fn a_broken_or_oversized_request_is_refused_with_its_cause() {
    let open = frame(HEADERS, 0, 1, &[0x83; 9000]);
    let repeated = [&b"\x40\x01x\x64"[..], &[b'y'; 100], &[0xbe; 200]].concat();
    for (sent, cause) in [
        (vec![0xff; 9], "a frame is larger"),
        (frame(HEADERS, PADDED, 1, &[9, 0]), "shorter than its flags say"),
        (frame(HEADERS, END_HEADERS, 1, &[0xf0]), "cannot be decoded"),
        (frame(HEADERS, END_HEADERS, 1, &repeated), "headers are larger"),
        ([open.clone(), frame(CONTINUATION, 0, 1, &[0x83; 9000])].concat(), "headers are larger"),
        ([open, frame(DATA, 0, 1, &[])].concat(), "interrupts"),
    ] {
        let error = Rewriter::new().feed(&[PREFACE, &sent].concat(), &mut BytesMut::new()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let error = Rewriter::new().feed(b"GET /", &mut BytesMut::new()).unwrap_err();
    assert_eq!(error, "the client does not speak HTTP/2".into());
}
