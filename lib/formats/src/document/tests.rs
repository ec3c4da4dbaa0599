use serde_json::{Value, json};

use super::*;

fn objects(text: &str) -> Value {
    read(text.as_bytes()).unwrap_or_else(|error| panic!("{text:?}: {error}")).into()
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let yaml = "# café\nname: é\nrun: |\n  a\n  b\nports: [80]\n";
    let json = "{\n\t\"name\": \"\\u00e9\",\n\t\"run\": \"a\\nb\\n\",\n\t\"ports\": [80.0]\n}\n";
    for text in [yaml, json] {
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), text.trim_end().as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(read(bytes).unwrap(), [json!({"name": "é", "run": "a\nb\n", "ports": [80]})]);
        }
    }
}

#[test]
fn documents_and_lists_flatten_in_order() {
    for text in [
        "a: 1\n---\na: 2",
        "---\n# none\n---\na: 1\n...\n---\n\n--- # two\na: 2\n---\n",
        "\u{feff}a: 1\n\u{feff}---\n\u{feff}a: 2",
        "{\"a\": 1}{\"a\": 2}\n",
        "{\"a\": 1}\n---\n{\"a\": 2}",
        "[{\"a\": 1}, {\"a\": 2},] # comment",
        "[{a: 1}, {a: 2}]",
        "- a: 1\n- a: 2",
        "kind: List\napiVersion: v1\nitems:\n- a: 1\n- kind: List\n  items: [{a: 2}]",
    ] {
        assert_eq!(objects(text), json!([{"a": 1}, {"a": 2}]), "{text}");
    }
    for text in ["", " \n", "# none", "---\n---\n", "[]", "kind: PodList\nitems: null"] {
        assert_eq!(objects(text), json!([]), "{text}");
    }
}

#[test]
fn items_of_a_typed_list_get_its_kind_and_version() {
    let read = objects("{kind: PodList, apiVersion: v1, items: [{}, {kind: Job}]}");
    assert_eq!(read, json!([{"kind": "Pod", "apiVersion": "v1"}, {"kind": "Job", "apiVersion": "v1"}]));
}

#[test]
fn scalars_have_the_types_that_kubernetes_gives_them() {
    for (text, value) in [
        ("0644", json!(420)),
        ("0o17", json!(15)),
        ("-0x1F", json!(-31)),
        ("0b11", json!(3)),
        ("089", json!(89)),
        ("1_000", json!(1000)),
        ("1e3", json!(1000)),
        (".5", json!(0.5)),
        ("18446744073709551615", json!(u64::MAX)),
        ("yes", json!(true)),
        ("Off", json!(false)),
        ("n", json!(false)),
        ("~", json!(null)),
        ("", json!(null)),
        ("'0644'", json!("0644")),
        ("\"no\"", json!("no")),
        ("!!str 12", json!("12")),
        ("!!int '12'", json!(12)),
        ("!!binary aGk=", json!("hi")),
        ("{80: a, on: b, '<<': c}", json!({"80": "a", "true": "b", "<<": "c"})),
        ("[\n  a,\n  b\n]", json!(["a", "b"])),
        ("\"a\nb\"", json!("a b")),
    ] {
        assert_eq!(objects(&format!("v: {text}")), json!([{"v": value}]), "{text}");
    }
    for text in ["2024-01-02", "2024-01-02T03:04:05Z", "12:30", "1.2.3", "500m", "yEs", "-inf", "1e999", "0x", "<<"] {
        assert_eq!(objects(&format!("v: {text}")), json!([{"v": text}]));
    }
}

#[test]
fn own_keys_beat_merged_ones_and_earlier_merges_beat_later() {
    let read = objects("a: &a {p: 1, q: 1}\nb: &b {q: 2, r: &r 2}\nc: {p: 3, <<: [*a, *b]}\nd: {<<: *a, q: *r}");
    assert_eq!(read[0]["c"], json!({"p": 3, "q": 1, "r": 2}));
    assert_eq!(read[0]["d"], json!({"p": 1, "q": 2}));
}

#[test]
fn an_error_gives_the_place_and_cause() {
    let cases: [(&[u8], &str); 15] = [
        (b"a: 1\nb: 2\na: 3", "line 3: duplicate key \"a\""),
        (b"{\"a\": 1,\n\"a\": 2}", "line 2: duplicate key \"a\""),
        (b"{\"a\": 1,\n\"b\": [", "line 2: EOF while parsing"),
        (b"{\"a\": 1}\n{\"b\"", "line 2: EOF while parsing"),
        (b"a:\n\tb: 1", "line 2: tab"),
        (b"a: 1\nb: caf\xe9", "line 2: not UTF-8"),
        (b"a: 1\n\0\0\0", "line 2: holds a zero byte"),
        (b"\xff\xfea\0:", "line 1: not UTF-16LE; save the file as UTF-8"),
        (b"a: &a [*a]", "line 1: an alias refers to a value that contains it"),
        (b"a: {{ name }}", "line 1: a key is a list or map"),
        (b"a: {<<: 1}", "line 1: << takes a map"),
        (b"a: .inf", "line 1: .inf has no JSON form"),
        (b"a: 1\n---\nwords", "document 2: expected a map of fields, found text"),
        (b"kind: List\nitems: [{}, 1]", "document 1, item 2: expected a map of fields, found a number"),
        (b"kind: PodList\nitem: []", "document 1, items: expected a list, found nothing"),
    ];
    for (bytes, start) in cases {
        let error = read(bytes).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}, not {start}");
    }
}

#[test]
fn an_error_points_out_a_slip_that_is_hard_to_see() {
    for (text, hint) in [("a:\u{a0}1\nb: 2", "line 1 has a no-break space"), ("// a\n{\n\"b\": 2}", "// on line 1")] {
        let error = read(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let nested = |key: &str, depth: usize| format!("{{{key}: {}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
    for key in ["a", "\"a\""] {
        assert!(read(nested(key, MAX_DEPTH).as_bytes()).is_ok());
    }
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let tower = |n: usize| format!("a{n}: &a{n} [*a{}]\n", n - 1);
    for (text, cause) in [
        ("#".repeat(MAX_BYTES + 1), "limit of 3 MiB"),
        (nested("a", MAX_DEPTH + 1), "limit of 64 levels"),
        (nested("\"a\"", MAX_DEPTH + 1), "limit of 64 levels"),
        ("[".repeat(1_000_000), "limit of 64 levels"),
        ("- ".repeat(1_000_000), "limit of 64 levels"),
        (format!("a0: &a0 x\n{}", (1..99).map(tower).collect::<String>()), "limit of 64 levels"),
        (format!("a0: &a0 x\n{}", (1..20).map(level).collect::<String>()), "aliases expand to more than"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(9000), "*a,".repeat(400)), "limit of 3 MiB of text"),
        ("{}".repeat(MAX_VALUES + 1), "limit of 100000 values"),
        ("- 1\n".repeat(MAX_VALUES), "limit of 100000 values"),
    ] {
        let error = read(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}, not {cause}");
    }
}
