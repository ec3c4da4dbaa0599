use nix::errno::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;

/// Probes a server that gives these answers, one for each connection. Returns the outcome and the requests.
async fn probed(scheme: &str, answers: &[&[u8]]) -> (Outcome, Vec<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("{scheme}://{}/ui/a", listener.local_addr().unwrap()).parse().unwrap();
    let headers = fetch::headers([("Host", "shop.test")]).unwrap();
    let mut requests = Vec::new();
    let serve = async {
        for answer in answers {
            let mut stream = listener.accept().await.unwrap().0;
            let mut request = vec![0; 4096];
            // It does not wait for the request, as `nc` does not.
            stream.write_all(answer).await.unwrap();
            let length = stream.read(&mut request).await.unwrap();
            requests.push(String::from_utf8_lossy(&request[..length]).into_owned());
        }
    };
    let (outcome, ()) = tokio::join!(get_within(url, &headers, Peer::Pod, Duration::from_secs(60)), serve);
    (outcome, requests)
}

fn word(outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Success => "success",
        Outcome::Warning(_) => "warning",
        Outcome::Failure(_) => "failure",
        Outcome::Error(_) => "error",
        Outcome::NoCommonCipher(_) => "cipher",
    }
}

#[tokio::test]
async fn an_answer_is_judged_as_the_kubelet_would() {
    let many_headers = format!("HTTP/1.1 200 OK\r\n{}\r\n", "Set-Cookie: a=b\r\n".repeat(150));
    for (answer, expected) in [
        ("HTTP/1.0 200 OK\n\nok", "success"),
        ("HTTP/1.1 200\r\nOdd : a\r\n folded\r\n\r\n", "success"),
        (&many_headers, "success"),
        ("HTTP/1.1 302 Found\r\n\r\n", "warning"),
        ("HTTP/1.1 304 Same\r\nLocation: /b\r\n\r\n", "warning"),
        ("HTTP/1.1 302 Found\r\nLocation: http://other.test/\r\n\r\n", "warning"),
        ("HTTP/1.1 302 Found\r\nLocation: /%zz\r\n\r\n", "failure"),
        ("HTTP/1.1 500 No\r\n\r\n", "failure"),
        ("SSH-2.0\r\n", "failure"),
        ("", "failure"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", "error"),
    ] {
        let (outcome, _) = probed("http", &[answer.as_bytes()]).await;
        assert_eq!(word(&outcome), expected, "{answer:?}: {outcome:?}");
    }
}

#[tokio::test]
async fn a_redirect_keeps_the_chosen_host_and_its_body_is_not_waited_for() {
    let moved = b"HTTP/1.1 302 Found\r\nLocation: ../b?c\r\nContent-Length: 9\r\n\r\n";
    let (outcome, requests) = probed("http", &[moved, b"HTTP/1.1 200 OK\r\n\r\n"]).await;
    assert_eq!(outcome, Outcome::Success);
    assert!(
        requests[1].starts_with("GET /b?c HTTP/1.1\r\n") && requests[1].contains("Host: shop.test\r\n"),
        "{requests:?}"
    );
    assert_eq!(word(&probed("http", &[&moved[..]; 10]).await.0), "failure");
}

#[tokio::test]
async fn a_server_that_shares_no_cipher_gives_no_verdict_and_one_without_tls_fails() {
    let handshake_failure = [21, 3, 3, 0, 2, 2, 40];
    assert_eq!(word(&probed("https", &[&handshake_failure]).await.0), "cipher");
    assert_eq!(word(&probed("https", &[b"HTTP/1.1 400 Plain\r\n\r\n"]).await.0), "failure");
}

#[test]
fn the_nodes_own_shortages_do_not_count_against_a_container() {
    let judged = |errno| word(&blame(&io::Error::from(errno), String::new()));
    assert_eq!([Errno::ECONNREFUSED, Errno::ECONNRESET, Errno::EHOSTUNREACH].map(judged), ["failure"; 3]);
    let own = [Errno::EMFILE, Errno::ENFILE, Errno::ENOBUFS, Errno::EADDRNOTAVAIL, Errno::ENETUNREACH, Errno::EPERM];
    assert_eq!(own.map(judged), ["error"; 6]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_the_agent_does_not_use_up_the_limit() {
    let second = Duration::from_secs(1);
    let paused = async {
        tokio::time::advance(30 * second).await;
        sleep(second / 2).await;
    };
    assert_eq!(within(second, paused).await, Some(()));
    assert_eq!(within(second, sleep(2 * second)).await, None);
}
