//! What a caller cannot take of the server: memory, time, or the places of others.

use super::*;

suite!(; holdfast_only:
    a_request_that_is_too_large_or_never_comes_is_cut_off,
    strangers_who_fill_the_port_make_way_for_a_known_caller,
    a_dawdling_caller_an_idle_one_and_a_runtime_that_hangs_hold_no_connection_for_ever,
    a_stream_is_closed_when_it_is_silent_and_not_while_it_talks,
    log_followers_leave_room_for_short_requests_and_streams,
);

fn a_request_that_is_too_large_or_never_comes_is_cut_off(t: &Scope) {
    let node = t.node();
    let silent = TcpStream::connect((node.ip.as_str(), 10250)).unwrap();
    assert_eq!(ask(&node, "-X POST -H 'Content-Length: 1000000000'", "/exec/a/b/c").0, 413);
    let padded = |count| {
        fs::write(world::folder().join("padding"), format!("X-Padding: {}\n", "x".repeat(10_000)).repeat(count))
            .unwrap();
        ask(&node, "-H @padding", "/healthz").0
    };
    assert_eq!(padded(10), 401);
    // The caller may still be sending when the connection is closed, and then hears nothing.
    assert!(matches!(padded(30), 431 | 0));
    silent.set_read_timeout(Some(holdfast_tests::shell::PATIENCE)).unwrap();
    assert_eq!(BufReader::new(silent).fill_buf().unwrap(), b"");
}

fn strangers_who_fill_the_port_make_way_for_a_known_caller(t: &Scope) {
    let node = t.boot(t.spec());
    let connect = format!("openssl s_client -quiet -cert admin.crt -key admin.key -connect {}:10250", node.ip);
    let mut known = Beside::start(&connect);
    let mut is_served = || {
        known.send(b"GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n");
        known.read_through("\r\n\r\nok").starts_with("HTTP/1.1 200")
    };
    assert!(is_served());
    let _strangers: Vec<_> = (0..600).map(|_| TcpStream::connect((node.ip.as_str(), 10250)).unwrap()).collect();
    assert_eq!(admin(&node, "/healthz"), "ok");
    assert!(is_served(), "the oldest connection was closed although its caller is known");
    assert_eq!(node.logged("is full").len(), 1);
}

/// All at once, since the longest of these limits is two minutes. The read-only port has the same as the other.
fn a_dawdling_caller_an_idle_one_and_a_runtime_that_hangs_hold_no_connection_for_ever(t: &Scope) {
    let ports = json!({"readOnlyPort": 10255, "runtimeRequestTimeout": "1h"});
    let node = t.standalone(t.spec().config(open_to_all()).config(ports));
    node.start_agent();
    until("the server", || ask(&node, "", "/runningpods/").0 == 200 && node.fetch("127.0.0.1:10255/pods").is_some());
    let asking = |head: &str| {
        let mut caller = TcpStream::connect((node.ip.as_str(), 10255)).unwrap();
        caller.set_read_timeout(Some(Duration::from_secs(240))).unwrap();
        caller.write_all(head.as_bytes()).unwrap();
        caller
    };
    let mut idle = asking("GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n");
    let mut dawdler = asking("GET /healthz HTTP/1.1\r\nX-Endless: ");
    let _frozen = node.freeze_runtime();
    let url = format!("https://{}:10250/runningpods/", node.ip);
    std::thread::scope(|threads| {
        let hung = threads
            .spawn(|| sh(&format!("curl --silent --insecure --max-time 240 --write-out ' %{{http_code}}' {url}")));
        // This wait is shorter than the limit between requests, so only the limit on the first can end it.
        find_within(Duration::from_secs(75), "the dawdler to be cut off", || dawdler.write_all(b"x").err());
        assert_eq!(ask(&node, "", "/healthz"), (200, "ok".into()));
        let mut heard = String::new();
        idle.read_to_string(&mut heard).expect("the end of an idle connection");
        assert!(heard.starts_with("HTTP/1.1 200"), "{heard}");
        let answer = hung.join().unwrap();
        assert!(answer.starts_with("no answer within") && answer.ends_with(" 504"), "{answer}");
    });
}

fn a_stream_is_closed_when_it_is_silent_and_not_while_it_talks(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"streamingConnectionIdleTimeout": "8s"})));
    t.start(&node, idle_pod("open"));
    let script = "for+n+in+$(seq+40)%3Bdo+echo+.%3Bsleep+0.3%3Bdone%3Becho+over%3Bexec+sleep+1d";
    let path = format!("/exec/{}/open/main?command=sh&command=-c&command={script}&output=1", t.namespace());
    let mut stream = websocket(&node, &path);
    stream.read_through("over");
    assert_ne!(stream.0.wait().unwrap().code(), Some(124), "only the caller's own time limit ended the stream");
}

fn log_followers_leave_room_for_short_requests_and_streams(t: &Scope) {
    let node = t.boot(t.spec());
    t.start(&node, pod("talker", &format!("echo line; {IDLE}"), json!({}), json!({})));
    let url = format!("https://{}:10250/containerLogs/{}/talker/main?follow=true", node.ip, t.namespace());
    // One curl makes at most 300 calls at once.
    let follow = format!(
        "exec curl -sk -N --no-progress-meter --parallel --parallel-immediate --parallel-max 300 {} '{url}&n=[1-270]'",
        showing("admin")
    );
    let follow = format!("cd {}; {follow}", quote(world::folder()));
    let lines = || fs::read_to_string(node.log_path("followers")).unwrap().matches("line").count();
    let _followers = [270, 540].map(|count| {
        let curl = node.spawn("followers", &["sh", "-c", &follow]);
        until("every follower to have its line", || lines() == count);
        curl
    });
    assert_eq!(ask(&node, &showing("admin"), "/healthz"), (200, "ok".into()));
    assert_eq!(sh(&format!("{} -n {} exec talker -- echo ok", t.cluster().kubectl(), t.namespace())), "ok");
}
