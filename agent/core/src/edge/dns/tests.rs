use domain::base::{Message, MessageBuilder, Name};
use holdfast_formats::Invalid;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::Dns;
use super::lookup::{Answer, Data, Outcome, Rcode, Rtype, lookup};
use super::message::{Query, Transport, extend};
use crate::edge::zone::{NamedSlice, Uses, Zone, read_service, read_slice};

fn slice(name: &str, service: &str, endpoints: Value) -> NamedSlice {
    let metadata = json!({"namespace": "shop", "name": name, "labels": {"kubernetes.io/service-name": service}});
    read_slice(json!({"metadata": metadata, "endpoints": endpoints, "ports": [{"name": "sql", "port": 5432}]}))
}

fn zone() -> Zone {
    let alias = |target: &str| json!({"type": "ExternalName", "externalName": target});
    let ports = json!([{"name": "web", "port": 80}, {"port": 81, "protocol": "UDP"}]);
    let services = [
        ("till", json!({"clusterIPs": ["10.0.0.1", "fd00::1"], "ports": ports})),
        ("db", json!({"clusterIP": "None"})),
        ("idle", json!({"clusterIP": "None"})),
        ("bank", alias("Bank.example.")),
        ("old", alias("till.shop.svc.c")),
        ("ring", alias("ring.shop.svc.c")),
    ];
    let service = |(name, spec)| {
        let mut named = read_service(json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec}));
        named.1.trim(Uses { sites: false, rules: false });
        named
    };
    let endpoints = json!([
        {"addresses": ["10.1.0.1"], "hostname": "db-0", "conditions": {"ready": true}},
        {"addresses": ["10.1.0.2"]},
        {"addresses": ["10.1.0.3"], "hostname": "db-2", "conditions": {"ready": false}},
    ]);
    let mut zone = Zone::default();
    zone.list_services(services.map(service).into(), &|_| true);
    let v6 = json!([{"addresses": ["fd01::1"], "hostname": "db-0"}]);
    zone.list_slices(
        vec![slice("a", "db", endpoints.clone()), slice("b", "db", v6), slice("c", "till", endpoints)],
        &|_| true,
    );
    zone
}

fn told(outcome: Outcome) -> String {
    let data = |answer: &Answer| {
        let words = answer.records.iter().chain(&answer.extra).map(|(_, data)| match data {
            Data::Address(ip) => ip.to_string(),
            Data::Alias(name) | Data::Pointer(name) => name.clone(),
            Data::Server { port, target } => format!("{target}:{port}"),
            other => format!("{other:?}"),
        });
        words.collect::<Vec<_>>().join(" ")
    };
    match outcome {
        Outcome::Known(answer) if answer.records.is_empty() => answer.code.to_string(),
        Outcome::Known(answer) => data(&answer),
        Outcome::Follow(answer, name) => format!("{} then {name}", data(&answer)),
        other => format!("{other:?}"),
    }
}

#[test]
fn each_name_has_the_records_of_the_specification_before_and_after_a_restart() {
    let live = zone();
    let stored = live.services().keys().map(|name| serde_json::to_string(&live.stored(name)).unwrap());
    let restored = Zone::restore(stored.map(|text| serde_json::from_str(&text).unwrap()));
    let v6 = format!("1.{}d.f.ip6.arpa", "0.".repeat(29));
    for (name, kind, expected) in [
        ("till.shop.svc.c", Rtype::A, "10.0.0.1"),
        ("till.shop.svc.c", Rtype::AAAA, "fd00::1"),
        ("till.shop.svc.c", Rtype::MX, "NOERROR"),
        ("_web._tcp.till.shop.svc.c", Rtype::SRV, "till.shop.svc.c:80 10.0.0.1 fd00::1"),
        ("_web._udp.till.shop.svc.c", Rtype::SRV, "NXDOMAIN"),
        ("_._udp.till.shop.svc.c", Rtype::SRV, "NXDOMAIN"),
        ("_tcp.till.shop.svc.c", Rtype::SRV, "NOERROR"),
        ("db-0.till.shop.svc.c", Rtype::A, "NXDOMAIN"),
        ("db.shop.svc.c", Rtype::A, "10.1.0.1 10.1.0.2"),
        ("db-0.db.shop.svc.c", Rtype::AAAA, "fd01::1"),
        ("10-1-0-2.db.shop.svc.c", Rtype::A, "10.1.0.2"),
        ("db-2.db.shop.svc.c", Rtype::A, "NXDOMAIN"),
        (
            "_sql._tcp.db.shop.svc.c",
            Rtype::SRV,
            "10-1-0-2.db.shop.svc.c:5432 db-0.db.shop.svc.c:5432 10.1.0.2 10.1.0.1 fd01::1",
        ),
        ("idle.shop.svc.c", Rtype::A, "NXDOMAIN"),
        ("bank.shop.svc.c", Rtype::A, "bank.example then bank.example"),
        ("bank.shop.svc.c", Rtype::CNAME, "bank.example"),
        ("x.bank.shop.svc.c", Rtype::A, "NXDOMAIN"),
        ("old.shop.svc.c", Rtype::A, "till.shop.svc.c 10.0.0.1"),
        ("ring.shop.svc.c", Rtype::A, "SERVFAIL"),
        ("1.0.0.10.in-addr.arpa", Rtype::PTR, "till.shop.svc.c"),
        (&v6, Rtype::PTR, "till.shop.svc.c"),
        ("1.0.1.10.in-addr.arpa", Rtype::PTR, "db-0.db.shop.svc.c"),
        ("3.0.1.10.in-addr.arpa", Rtype::PTR, "AskNodeResolvers"),
        ("10-9-8-7.any.pod.c", Rtype::A, "10.9.8.7"),
        ("fd00--7.any.pod.c", Rtype::AAAA, "fd00::7"),
        ("10-9-8.any.pod.c", Rtype::A, "NXDOMAIN"),
        ("dns-version.c", Rtype::TXT, "Text(\"1.1.0\")"),
        ("shop.svc.c", Rtype::A, "NOERROR"),
        ("sho.svc.c", Rtype::A, "NXDOMAIN"),
        ("till.shop.svc.c.site.test", Rtype::A, "NXDOMAIN"),
        ("abc", Rtype::A, "AskNodeResolvers"),
    ] {
        for zone in [&live, &restored] {
            assert_eq!(told(lookup(Some(zone), "c", name, kind)), expected, "{name} {kind}");
        }
    }
}

#[test]
fn an_unknown_cluster_is_not_an_empty_one() {
    let outcomes = ["till.shop.svc.c", "1.0.0.10.in-addr.arpa", "example"].map(|it| lookup(None, "c", it, Rtype::A));
    assert_eq!(outcomes, [Outcome::AskClusterDns, Outcome::AskClusterDns, Outcome::AskNodeResolvers]);
}

#[test]
fn only_what_changes_an_answer_is_stored_again() {
    let mut zone = zone();
    let mut put = |name, service, addresses: &[&str]| {
        let (service, name, slice) =
            slice(name, service, addresses.iter().map(|it| json!({"addresses": [it]})).collect());
        zone.put_slice(service, name, Some(slice)).into_iter().map(|(_, name)| name).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(put("a", "db", &["10.1.0.1", "10.1.0.2"]), "db");
    assert_eq!(put("a", "db", &["10.1.0.2", "10.1.0.1"]), "");
    assert_eq!(put("c", "till", &["10.1.0.9"]), "");
    assert_eq!(put("a", "idle", &["10.1.0.1"]), "db idle");
    let mut all: Vec<_> = zone.services().clone().into_iter().collect();
    assert!(zone.list_services(all.clone(), &|_| true).is_empty());
    let (gone, _) = all.remove(0);
    assert_eq!((zone.list_services(all, &|_| true), zone.stored(&gone)), ([gone].into(), None));
}

fn query(name: &str, edns: Option<(u8, u16)>) -> Vec<u8> {
    let mut builder = MessageBuilder::new_vec().question();
    builder.push((Name::vec_from_str(name).unwrap(), Rtype::A)).unwrap();
    let mut builder = builder.additional();
    if let Some((version, size)) = edns {
        let pushed = builder.opt(|opt| {
            opt.set_version(version);
            opt.set_udp_payload_size(size);
            Ok(())
        });
        pushed.unwrap();
    }
    builder.finish()
}

fn many(count: u32) -> Answer {
    let record = |n| ("db.c".into(), Data::Address(std::net::Ipv4Addr::from_bits(n).into()));
    Answer { records: (0..count).map(record).collect(), ..Answer::bare(Rcode::NOERROR) }
}

#[test]
fn a_reply_fills_what_the_client_can_take_and_no_more() {
    for (edns, transport, records, limit) in [
        (None, Transport::Udp, 100, 512),
        (Some((0, 0)), Transport::Udp, 100, 512),
        (Some((0, 1232)), Transport::Udp, 100, 1232),
        (Some((0, 65535)), Transport::Udp, 1000, 4096),
        (None, Transport::Tcp, 5000, 65535),
    ] {
        let query = Query::read(&query("DB.c", edns), transport).ok().unwrap();
        let reply = Message::from_octets(query.reply(&many(records))).unwrap();
        assert!(reply.header().tc() && (limit - 15..=limit).contains(&reply.as_slice().len()), "{edns:?}");
        assert_eq!((&*query.name, reply.opt().is_some()), ("db.c", edns.is_some()));
        assert!(!Message::from_octets(query.reply(&many(3))).unwrap().header().tc());
    }
}

#[test]
fn what_is_no_plain_query_is_refused_with_its_code_or_ignored() {
    let good = query("a.c", None);
    let with = |place: usize, byte| [&good[..place], &[byte], &good[place + 1..]].concat();
    for (bytes, code) in [
        (good[..11].to_vec(), None),
        (with(2, 0x80), None),
        (good[..14].to_vec(), Some(1)),
        (with(5, 2), Some(1)),
        ([&good[..12], &[0xc0, 12, 0, 1, 0, 1]].concat(), Some(1)),
        ([&good[..], &[0; 5000]].concat(), Some(1)),
        (with(2, 5 << 3), Some(4)),
        (with(good.len() - 1, 3), Some(5)),
        (with(good.len() - 3, 252), Some(5)),
        (query("a.c", Some((1, 512))), Some(16)),
    ] {
        let refusal = Query::read(&bytes, Transport::Udp).err().unwrap();
        assert_eq!(refusal.map(|it| Message::from_octets(it).unwrap().opt_rcode().to_int()), code, "{bytes:?}");
    }
}

#[test]
fn only_the_reply_to_the_question_asked_is_relayed_and_within_the_clients_limit() {
    let read = |bytes: &[u8], transport| Query::read(bytes, transport).ok().unwrap();
    let asked = read(&query("db.c", None), Transport::Udp);
    let reply = |to: &Query, records| read(&to.onward(7), Transport::Tcp).reply(&many(records));
    assert_eq!(asked.relayed(7, &reply(&asked, 1)), Some(asked.reply(&many(1))));
    assert_eq!(asked.relayed(8, &reply(&asked, 1)), None);
    assert_eq!(asked.relayed(7, &reply(&asked.about("other.c").unwrap(), 1)), None);
    assert!(Message::from_octets(asked.relayed(7, &reply(&asked, 100)).unwrap()).unwrap().header().tc());
}

#[test]
fn the_address_is_link_local_and_no_clouds() {
    let read = |address| serde_json::from_value::<Dns>(json!({"address": address})).map_err(Invalid::of);
    assert!(read("169.254.20.10").is_ok());
    for (address, cause) in [("169.254.169.1", "metadata"), ("10.0.0.1", "link-local"), ("fe80::1", "IPv4")] {
        assert!(read(address).unwrap_err().to_string().contains(cause), "{address}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(53), ..ProptestConfig::default() })]

    #[test]
    fn a_mangled_message_causes_no_panic_and_no_long_reply(
        edits in prop::collection::vec((0_usize..200, any::<u8>()), 1..6),
    ) {
        let good = query("_sql._tcp.db.shop.svc.c", Some((0, 512)));
        let reply = Query::read(&good, Transport::Udp).ok().unwrap().reply(&many(3));
        for mut bytes in [good, reply] {
            let length = bytes.len();
            edits.iter().for_each(|(place, byte)| bytes[place % length] = *byte);
            let mut answer = many(1);
            extend(&mut answer, Some(&bytes));
            if let Ok(query) = Query::read(&bytes, Transport::Udp) {
                lookup(Some(&zone()), "c", &query.name, query.kind);
                prop_assert!(query.reply(&answer).len() <= 512);
            }
        }
    }
}

#[test]
fn a_confined_service_names_its_sites_pods_and_a_grids_pods_go_without_their_unit() {
    let key = "shop.test/unit";
    let mut live = Zone::default();
    let metadata = |name| {
        let keys = json!([key]).to_string();
        let labels = json!({"superedge.io/grid-uniq-key": key});
        json!({"namespace": "shop", "name": name, "annotations": {"topologyKeys": keys}, "labels": labels})
    };
    let service = |(name, spec)| read_service(json!({"metadata": metadata(name), "spec": spec}));
    live.list_services(
        [("db", json!({"clusterIP": "None"})), ("web", json!({"clusterIPs": ["10.0.0.1"]}))].map(service).into(),
        &|_| true,
    );
    let endpoints = json!([
        {"addresses": ["10.1.0.1"], "hostname": "db-east-0", "nodeName": "here"},
        {"addresses": ["10.1.0.2"], "hostname": "db-east-1", "nodeName": "here", "conditions": {"ready": false}},
        {"addresses": ["10.2.0.1"], "hostname": "db-west-0", "nodeName": "there"},
    ]);
    live.list_slices(vec![slice("a", "db", endpoints.clone()), slice("b", "web", endpoints)], &|_| true);
    let stored = live.services().keys().map(|name| serde_json::to_string(&live.stored(name)).unwrap());
    let restored = Zone::restore(stored.map(|text| serde_json::from_str(&text).unwrap()));
    for mut zone in [restored, live] {
        zone.mates.want("here", &[(key.into(), "east".into())].into());
        for (name, expected) in [
            ("db", "10.1.0.1"),
            ("db-east-0.db", "10.1.0.1"),
            ("db-west-0.db", "NXDOMAIN"),
            ("db-0.db", "10.1.0.1"),
            ("db-1.db", "10.1.0.2"),
            ("db-2.db", "NXDOMAIN"),
            ("db-0.web", "10.1.0.1"),
            ("web", "10.0.0.1"),
        ] {
            assert_eq!(told(lookup(Some(&zone), "c", &format!("{name}.shop.svc.c"), Rtype::A)), expected, "{name}");
        }
    }
}
