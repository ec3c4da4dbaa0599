use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::encoding::{Change, Encoding, Event, Type};
use super::entry::{Entry, Whole};
use super::identity::{Account, Credential, Identity, Key, owner};
use super::ledger::{Ledger, Lookup};
use super::list::{Applied, List};
use super::offline::{self, Failure, Watch};
use super::pod_status::{Sighting, Sightings};
use super::proto;
use super::request::{Request, Verb};
use super::steering::Source;
use super::tenant::{self, Tenant};
use crate::model::{self, Phase, PodStatus, TokenFile, TokenKey};
use crate::pod::observed::{Observed, RunState};
use crate::pod::{fixture, needs};

const BOTH: [Encoding; 2] = [Encoding::Json, Encoding::Protobuf];

fn request(target: &str) -> Request {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    Request::parse("GET", path, query, "")
}

fn token(claims: Value) -> Vec<u8> {
    format!("head.{}.signature", URL_SAFE_NO_PAD.encode(claims.to_string())).into_bytes()
}

fn account(name: &str, audience: &str, uid: &str) -> Account {
    let pod = fixture::name("till");
    let audience = audience.into();
    let key = TokenKey { pod, uid: "u1".into(), account: name.into(), audience, seconds: 600 };
    Account::of(&key, &token(json!({"kubernetes.io": {"serviceaccount": {"uid": uid}}})))
}

fn holder(name: &str) -> Identity {
    Identity::new(Credential::of_token(b"any"), Some(account(name, "", "1")), Vec::new())
}

fn key(caller: &Identity, target: &str) -> Key {
    let request = request(target);
    request.key(caller, &request.forms[0])
}

fn event(encoding: Encoding, word: &str, name: &str, version: u64) -> Event {
    let item = match encoding {
        Encoding::Json => {
            let metadata =
                json!({"name": name, "namespace": "shop", "uid": "u1", "resourceVersion": version.to_string()});
            json!({"metadata": metadata, "status": {"phase": "Running", "nominatedNodeName": "kept"}})
                .to_string()
                .into_bytes()
        }
        Encoding::Protobuf => {
            let metadata =
                [(1, name), (3, "shop"), (5, "u1"), (6, &version.to_string())].map(|(at, it)| proto::nested(at, it));
            let status = [proto::nested(1, "Running"), proto::nested(11, "kept")];
            [proto::nested(1, metadata.concat()), proto::nested(3, status.concat())].concat()
        }
    };
    encoding.event(&encoding.frame(word, &Type { api_version: "v1".into(), kind: "Pod".into() }, &item)).unwrap()
}

/// Pods `a` and `b`, which last changed at 10, at version 20.
fn pods(encoding: Encoding) -> List {
    let mut list = List::empty(encoding);
    for (name, version) in [("a", 5), ("b", 10)] {
        list.gather(event(encoding, "ADDED", name, version));
    }
    list.apply(10, event(encoding, "BOOKMARK", "", 20));
    list
}

fn whole(size: usize) -> Entry {
    Entry::Whole(Whole { status: 200, media: String::new(), body: vec![0; size].into() })
}

/// Carries out the writes that are due, and returns how many there were.
fn write(ledger: &mut Ledger, seconds: u64) -> usize {
    let now = Duration::from_secs(seconds);
    std::iter::from_fn(|| ledger.next_write(false, now).map(|(key, _)| ledger.written(&key, true))).count()
}

#[test]
fn a_request_is_known_by_its_path_and_query() {
    for (verb, targets) in [
        (Verb::Discovery, &["/api", "/api/v1", "/apis/apps", "/apis/apps/v1/", "/version", "/openapi/v3/api/v1"][..]),
        (Verb::List, &["/api/v1/namespaces", "/api/v1/namespaces/a/pods?watch=0", "/apis/apps/v1/deployments"]),
        (Verb::Watch, &["/api/v1/pods?watch=1", "/api/v1/pods?watch", "/api/v1/watch/namespaces/a/pods"]),
        (Verb::Get, &["/api/v1/namespaces/a", "/api/v1/namespaces/a/status", "/api/v1/namespaces/a/pods/b/status"]),
        (Verb::Passing, &["/healthz", "/", "/api/v1/namespaces/a/pods/b/log", "/api/v1/nodes/a/proxy/status"]),
        (Verb::Passing, &["/api/v1//pods", "/api/v1/pods/..", "/api/v1/pods?a=b;watch=1", "/api/v1/watch"]),
    ] {
        targets.iter().for_each(|it| assert_eq!(request(it).verb, verb, "{it}"));
    }
    assert_eq!(Request::parse("POST", "/api/v1/pods", "", "").verb, Verb::Write);
}

#[test]
fn a_list_shares_its_key_with_its_watches_and_with_nothing_else() {
    let key = |target| key(&holder("a"), target);
    let list = key("/api/v1/pods?labelSelector=a%3D1,b+in+(1,2)&limit=500&fieldSelector=");
    assert_eq!(list, key("/api/v1/pods?watch=true&resourceVersion=7&labelSelector=b+in+(1,2),a%3D1"));
    let others = [
        "/api/v1/pods",
        "/api/v1/pods?labelSelector=a%3D1",
        "/api/v1/pods?fieldSelector=a%3D1",
        "/api/v1/pods?labelSelector=a+in+(1,2,3),b+in+(4,5,6)",
        "/api/v1/pods?labelSelector=a+in+(1,5,3),b+in+(4,2,6)",
        "/api/v1/namespaces/a/pods",
        "/apis/metrics.k8s.io/v1/pods",
        "/apis/metrics.k8s.io/v2/pods",
    ];
    assert_eq!(BTreeSet::from(others.map(key)).len(), others.len());
    let viewed = |accept| {
        let request = Request::parse("GET", "/api/v1/pods", "", accept);
        request.key(&holder("a"), &request.forms[0])
    };
    assert_eq!(
        viewed("application/json;as=PartialObjectMetadataList;v=v1"),
        viewed("*/*;v=v1;as=PartialObjectMetadata")
    );
    assert_ne!(viewed("application/json;as=Table"), viewed("application/json"));
    assert_ne!(viewed(Encoding::Protobuf.media()), viewed("application/json"));
}

#[test]
fn no_two_identities_share_a_key_and_a_token_is_not_taken_at_its_word() {
    let claiming =
        token(json!({"sub": "system:serviceaccount:shop:a", "kubernetes.io": {"serviceaccount": {"uid": "1"}}}));
    let stranger = |headers: &[&[u8]]| Identity::new(Credential::of_headers(headers), None, Vec::new());
    let own = |account, acting| Identity::new(Credential::of_token(b"t"), Some(account), acting);
    let all = [
        holder("a"),
        holder("b"),
        own(account("a", "vault", "1"), Vec::new()),
        own(account("a", "", "made again"), Vec::new()),
        own(account("a", "", "1"), vec![("impersonate-user", b"x")]),
        own(account("a", "", "1"), vec![("impersonate-group", b"x")]),
        stranger(&[]),
        stranger(&[b"Basic t"]),
        stranger(&[b"Bearer t"]),
        stranger(&[b"Bearer t", b"Bearer u"]),
        stranger(&[&[b"Bearer ", claiming.as_slice()].concat()]),
    ];
    let keys = BTreeSet::from_iter(all.iter().map(|it| key(it, "/api/v1/secrets")));
    assert_eq!(keys.len(), all.len());
    assert!(keys.iter().all(|key| Key::of_file(key.as_str()).as_ref() == Some(key)));
}

#[test]
fn only_the_nodes_own_token_outlives_its_expiry() {
    let header = [b"bearer ", token(json!({"exp": 100})).as_slice()].concat();
    let expired = |headers: &[&[u8]], account, now| {
        Identity::new(Credential::of_headers(headers), account, Vec::new())
            .has_expired(jiff::Timestamp::constant(now, 0))
    };
    assert!(!expired(&[&header], None, 99) && expired(&[&header], None, 100) && expired(&[&header, b"x"], None, 100));
    assert!(!expired(&[&header], Some(account("a", "", "1")), 100));
}

#[test]
fn a_pod_is_steered_only_while_all_that_runs_in_it_started_with_the_authority() {
    let pod = fixture::pod(json!({}));
    let mut tenant = Tenant::default();
    let mut is_steered = |runs: &[(&str, u32)], starting: &[(&str, u32)]| {
        let runs = runs.iter().map(|(name, attempt)| fixture::run(&pod, name, *attempt, RunState::Running)).collect();
        let starting = starting.iter().map(|(name, attempt)| (name.to_string(), *attempt)).collect();
        tenant.follow(&Observed { sandboxes: Vec::new(), runs }, starting, vec![Source::Address([10, 0, 0, 1].into())]);
        !tenant.sources.is_empty()
    };
    assert!(!is_steered(&[("main", 0), ("side", 0)], &[]));
    assert!(!is_steered(&[("side", 0)], &[("main", 1)]));
    assert!(is_steered(&[("main", 1)], &[("side", 1)]));
    assert!(is_steered(&[("main", 1), ("side", 1)], &[]));
    // A kubelet started this one.
    assert!(!is_steered(&[("main", 2), ("side", 1)], &[]));
}

#[test]
fn a_token_in_use_stays_known_through_any_number_of_renewals() {
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}]);
    let main = json!({"name": "main", "image": "a", "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let pod =
        fixture::pod(json!({"containers": [main], "volumes": [{"name": "v", "projected": {"sources": sources}}]}));
    assert_eq!(tenant::bundles(&pod), [("v", "ca.crt")]);
    let key: model::Key = needs::token_key(&pod, &TokenFile::default());
    let mut tenant = Tenant::default();
    for number in 0..100 {
        tenant.learn_tokens(&pod, &fixture::objects([(key.clone(), json!({"status": {"token": number.to_string()}}))]));
        assert!(tenant.account(&Credential::of_token(b"0")).is_some());
    }
    assert_eq!(["1", "99"].map(|it| tenant.account(&Credential::of_token(it.as_bytes())).is_some()), [false, true]);
}

#[test]
fn an_offline_watch_or_list_never_hides_that_the_caller_is_behind_or_ahead() {
    for encoding in BOTH {
        let list = pods(encoding);
        let none = Sightings::new();
        let watch = |query: &str| {
            let opened = Watch::open(&request(&format!("/api/v1/pods?watch=1&{query}")), &list, &none);
            opened.map(|(_, first)| first.map(|it| encoding.event(&it).unwrap().change).collect::<Vec<_>>())
        };
        assert_eq!(watch("resourceVersion=9"), Err(Failure::Gone));
        assert_eq!((watch("resourceVersion=10"), watch("resourceVersion=30")), (Ok(vec![]), Ok(vec![])));
        assert_eq!(watch(""), Ok(vec![Change::Put; 2]));
        let end = Change::Bookmark { ends_initial: true };
        assert_eq!(watch("sendInitialEvents=true&resourceVersion=9"), Ok(vec![Change::Put, Change::Put, end]));
        let listed = |query: &str| {
            let answer = offline::list(&request(&format!("/api/v1/pods?{query}")), &Entry::List(list.clone()), &none);
            answer.map(|it| List::parse(encoding, &it.pieces.concat()).unwrap().0.items.len())
        };
        assert_eq!([listed("limit=1"), listed("resourceVersion=21")], [Ok(2), Err(Failure::TooNew)]);
        for query in ["continue=x", "resourceVersion=9&resourceVersionMatch=Exact"] {
            assert_eq!(listed(query), Err(Failure::Gone));
        }
    }
}

#[test]
fn a_pod_shows_the_observed_status_and_leaves_a_list_that_it_no_longer_fits() {
    let seen = |uid: &str, phase, revision| {
        let status = Arc::new(PodStatus { phase, ..PodStatus::default() });
        Sightings::from([("shop/a".into(), Sighting { uid: Some(uid.into()), status, revision })])
    };
    for encoding in BOTH {
        let list = pods(encoding);
        let got = |pods| {
            let answer = offline::get(&request("/api/v1/namespaces/shop/pods/a"), None, &[&list], &pods).unwrap();
            let text = String::from_utf8_lossy(&answer.pieces.concat()).into_owned();
            ["Failed", "Running", "kept"].map(|word| text.contains(word))
        };
        assert_eq!(got(seen("u1", Phase::Failed, 0)), [true, false, true]);
        assert_eq!(got(seen("a later pod", Phase::Failed, 0)), [false, true, true]);

        let running = request("/api/v1/pods?watch=1&resourceVersion=20&fieldSelector=status.phase!%3DFailed");
        let (mut watch, _) = Watch::open(&running, &list, &Sightings::new()).unwrap();
        let mut news = |pods| {
            Vec::from_iter(watch.news(&running, &list, &pods).iter().map(|it| encoding.event(it).unwrap().change))
        };
        assert_eq!(news(seen("u1", Phase::Running, 0)), [Change::Put]);
        assert_eq!(news(seen("u1", Phase::Running, 0)), []);
        assert_eq!(news(seen("u1", Phase::Failed, 1)), [Change::Deleted]);
        assert_eq!(news(seen("u1", Phase::Failed, 2)), []);
    }
}

#[test]
fn only_a_change_is_written_and_a_stream_of_them_is_paced() {
    let mut ledger = Ledger::new(1 << 20, 1 << 20, []);
    let key = key(&holder("a"), "/api/v1/pods");
    let json = Encoding::Json;
    let at = Duration::from_secs;
    ledger.put(&key, Entry::List(pods(json)), at(0));
    assert_eq!(write(&mut ledger, 1), 1);
    ledger.put(&key, Entry::List(List { version: 25, changed: 25, ..pods(json) }), at(2));
    assert_eq!(ledger.apply(&key, 25, event(json, "BOOKMARK", "", 30), at(2)), Some(Applied::Same));
    assert_eq!(ledger.apply(&key, 31, event(json, "DELETED", "a", 32), at(2)), Some(Applied::Gap));
    assert_eq!(ledger.next_due(), None);
    let hour = (100..3700).map(|second| {
        assert_eq!(ledger.apply(&key, 30, event(json, "MODIFIED", "a", second), at(second)), Some(Applied::Changed));
        write(&mut ledger, second)
    });
    assert!((60..=72).contains(&hour.sum::<usize>()));
}

#[test]
fn a_day_of_differing_names_stays_within_the_budget_and_keeps_nobody_else_from_the_disk() {
    let mut ledger = Ledger::new(256 << 10, 512 << 10, []);
    let at = Duration::from_secs;
    let list = key(&holder("modest"), "/api/v1/pods");
    let modest = holder("modest");
    let greedy = ["a", "b", "c", "d"].map(holder);
    let mut written = std::collections::BTreeMap::<String, usize>::new();
    for second in (0..86_400).step_by(60) {
        for caller in &greedy {
            ledger.put(&key(caller, &format!("/api/v1/nodes/{second}")), whole(100), at(second));
        }
        if second % 3600 == 0 {
            ledger.put(&key(&modest, "/api/v1/nodes/own"), whole(second as usize / 100), at(second));
        }
        // The link flaps too.
        while let Some((key, entry)) = ledger.next_write(second % 600 == 0, at(second + 1)) {
            *written.entry(key.owner().into()).or_default() += entry.map_or(0, |_| 64 << 10);
            ledger.written(&key, true);
        }
    }
    assert!((30 << 20..50 << 20).contains(&written.values().sum::<usize>()), "{written:?}");
    assert_eq!(written[list.owner()], 24 * (64 << 10));
    ledger.put(&list, Entry::List(pods(Encoding::Json)), at(86_341));
    assert_eq!(write(&mut ledger, 86_342), 0);
    ledger.note_watched(&list);
    assert_eq!(write(&mut ledger, 86_342), 1, "the first copy of what is watched needs no budget");
}

#[test]
fn a_list_that_is_read_back_stays_in_memory_though_unwritten_answers_fill_it() {
    let mut ledger = Ledger::new(64 << 10, 1 << 20, []);
    let list = key(&holder("modest"), "/api/v1/pods");
    ledger.put(&list, Entry::List(pods(Encoding::Json)), Duration::ZERO);
    write(&mut ledger, 1);
    (0..50).for_each(|it| ledger.put(&key(&holder("a"), &format!("/api/v1/nodes/{it}")), whole(100), Duration::ZERO));
    let Lookup::OnDisk(stamp) = ledger.look(&list) else { panic!("it was kept in memory") };
    ledger.loaded(&list, stamp, Entry::List(pods(Encoding::Json)));
    assert!(matches!(ledger.look(&list), Lookup::Held(_)));
}

#[test]
fn the_greediest_owner_loses_its_answers_first_and_one_with_no_pod_loses_all() {
    let mut ledger = Ledger::new(64 << 10, 128 << 10, []);
    let modest = key(&holder("modest"), "/api");
    ledger.put(&modest, whole(10_000), Duration::ZERO);
    let greedy: Vec<_> = (0..50).map(|it| key(&holder("greedy"), &format!("/api/v1/nodes/{it}"))).collect();
    for key in &greedy {
        ledger.put(key, whole(10_000), Duration::ZERO);
        write(&mut ledger, 1);
    }
    let looks: Vec<_> = greedy.iter().map(|it| ledger.look(it)).filter(|it| *it != Lookup::Absent).collect();
    assert_eq!((looks.len(), looks.iter().filter(|it| matches!(it, Lookup::Held(_))).count()), (9, 5));
    assert!(matches!(ledger.look(&modest), Lookup::OnDisk(_)));
    let present = BTreeSet::from([owner("shop", "modest")]);
    for remains in [true, false] {
        ledger.sweep(&present);
        assert_eq!(
            (ledger.look(&greedy[49]) != Lookup::Absent, ledger.look(&modest) != Lookup::Absent),
            (remains, true)
        );
    }
}

#[test]
fn memory_stays_bounded_while_the_disk_takes_nothing() {
    let mut ledger = Ledger::new(64 << 10, 1 << 20, []);
    let keys: Vec<_> = (0..50).map(|it| key(&holder("a"), &format!("/api/v1/nodes/{it}"))).collect();
    for key in &keys {
        ledger.put(key, whole(10_000), Duration::ZERO);
        ledger.next_write(true, Duration::ZERO).inspect(|(key, _)| ledger.written(key, false));
    }
    assert_eq!(keys.iter().filter(|it| ledger.look(it) != Lookup::Absent).count(), 5);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    /// Two watches of one history feed the list in any interleaving, and it is written and read back meanwhile.
    #[test]
    fn a_list_is_always_the_state_at_its_version(
        history in prop::collection::vec((0..4_u8, any::<bool>()), 1..20),
        turns in prop::collection::vec(0..2_usize, 0..50),
        encoding in prop::sample::select(&BOTH[..]),
    ) {
        let at = |index: usize| {
            let (name, stays) = history[index];
            event(encoding, if stays { "MODIFIED" } else { "DELETED" }, &name.to_string(), 21 + index as u64)
        };
        let mut list = pods(encoding);
        let mut next = [0, 0];
        for turn in turns {
            if next[turn] < history.len() {
                prop_assert_ne!(list.apply(20 + next[turn] as u64, at(next[turn])), Applied::Gap);
                next[turn] += 1;
            }
            list = Entry::decode(&Entry::List(list).encode()).unwrap().list().unwrap().clone();
        }
        let mut expected = pods(encoding);
        for index in 0..next[0].max(next[1]) {
            expected.gather(at(index));
        }
        prop_assert_eq!((list.items, list.version), (expected.items, expected.version));
    }

    #[test]
    fn damaged_bytes_cause_no_panic(at in 0..400_usize, byte: u8, cut: bool, encoding in prop::sample::select(&BOTH[..])) {
        let mut bytes = pods(encoding).render("20").concat();
        let at = at % bytes.len();
        bytes[at] = byte;
        bytes.truncate(if cut { at } else { bytes.len() });
        let parsed = List::parse(encoding, &bytes);
        prop_assert!(parsed.is_none_or(|(list, _)| list.items.len() <= 2) && encoding.event(&bytes).is_none());
    }
}

#[test]
fn an_object_that_a_later_list_or_a_404_has_lost_does_not_come_back() {
    let metadata = |version: &str| json!({"name": "a", "namespace": "shop", "resourceVersion": version});
    let whole = |status, body: Value| {
        Entry::Whole(Whole { status, media: "application/json".into(), body: body.to_string().into_bytes().into() })
    };
    let list = |version: &str, items: Value| {
        let body =
            json!({"apiVersion": "v1", "kind": "SecretList", "metadata": {"resourceVersion": version}, "items": items});
        List::parse(Encoding::Json, body.to_string().as_bytes()).unwrap().0
    };
    let get = |own: &Entry, list: List| {
        offline::get(&request("/api/v1/namespaces/shop/secrets/a"), Some(own), &[&list], &Sightings::default())
            .map(|it| it.status)
    };
    let given = whole(200, json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata("5")}));
    assert_eq!(get(&given, list("4", json!([]))), Ok(200));
    assert_eq!(get(&given, list("6", json!([]))), Err(Failure::Miss));
    let absent = whole(404, json!({"apiVersion": "v1", "kind": "Status"}));
    assert_eq!(get(&absent, list("6", json!([]))), Ok(404));
    assert_eq!(get(&absent, list("6", json!([{"metadata": metadata("5")}]))), Err(Failure::Miss));
}
