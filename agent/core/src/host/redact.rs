//! Takes secrets out of text that is to leave the node: those that the node holds, and whatever has the shape of one.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use holdfast_formats::names::{is_subdomain, is_uid};
use serde_json::Value;

use super::token::Token;

pub const MARK: &str = "[redacted]";
/// Anything shorter is found all over an innocent text, and so counts only as a whole word.
const SHORTEST: usize = 5;
/// Taking out a word of fewer bytes would only tell what it was.
const SHORTEST_WORD: usize = 3;
const LONG: usize = 200;
/// What follows one of these was written by a pod, which may have changed a secret past knowing.
const QUOTES: [&str; 2] = ["command exited with ", "PRIVATE KEY-----"];
/// As in a mount's options, or a connection string.
const LABELS: [&str; 4] = ["password=", "passwd=", "secret=", "token="];
/// The fields of a CNI configuration whose text is kept. Plugins keep tokens and passwords in others.
const NETWORK_FIELDS: &str = "address bridge cniVersion cniVersions dataDir dst gateway gw ipMasqBackend backend master \
                              mode name rangeEnd rangeStart subnet type";

#[derive(Default)]
pub struct Redactor {
    secrets: BTreeSet<String>,
    /// The pods whose secrets have been learned, each by `namespace/name` and by UID.
    pods: BTreeSet<String>,
}

impl Redactor {
    /// Takes in a secret, with the parts and spellings of it that a message might quote.
    pub fn learn(&mut self, secret: &[u8]) {
        let text = String::from_utf8_lossy(secret);
        if text.len() >= SHORTEST {
            self.add(&BASE64_STANDARD_NO_PAD.encode(secret));
        }
        if let Ok(document @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(&text) {
            return self.learn_leaves(&document);
        }
        for line in text.lines() {
            self.add(line);
            if let Some((_, value)) = line.split_once(['=', ':']).filter(|(_, value)| !value.starts_with("//")) {
                self.add(value.trim().trim_matches(['"', '\'']));
            }
            if let Some((_, password)) = login_in(line).and_then(|login| line[login].split_once(':')) {
                self.add(password);
            }
        }
    }

    fn learn_leaves(&mut self, document: &Value) {
        match document {
            Value::String(text) => self.learn(text.as_bytes()),
            Value::Number(number) => self.add(&number.to_string()),
            Value::Array(all) => all.iter().for_each(|it| self.learn_leaves(it)),
            Value::Object(all) => {
                // A registry's login, as `NAME:PASSWORD`.
                let login = all.get("auth").and_then(|it| holdfast_formats::base64::decode(it.as_str()?).ok());
                login.inspect(|it| self.learn(it));
                all.values().for_each(|it| self.learn_leaves(it));
            }
            _ => {}
        }
    }

    /// Nothing tells which variables are secret, so all are taken to be, but for those that every container is given.
    pub fn learn_variable(&mut self, name: &str, value: &str) {
        let is_port = name.contains("_PORT") && (value.parse::<u16>().is_ok() || matches!(value, "tcp" | "udp"));
        if !is_port && !matches!(name, "PATH" | "HOME" | "HOSTNAME") {
            self.learn(value.as_bytes());
        }
    }

    /// Takes in the plain variables of each pod's spec that is somewhere in a document.
    pub fn learn_specs(&mut self, document: &Value) {
        for variable in document["env"].as_array().into_iter().flatten() {
            let [name, value] = ["name", "value"].map(|it| variable[it].as_str().unwrap_or_default());
            self.learn_variable(name, value);
        }
        match document {
            Value::Array(all) => all.iter().for_each(|it| self.learn_specs(it)),
            Value::Object(all) => all.values().for_each(|it| self.learn_specs(it)),
            _ => {}
        }
    }

    fn add(&mut self, text: &str) {
        // Each container is given the addresses of Services, and a report without addresses is of little use.
        let place = text.split_once("://").map_or(text, |it| it.1);
        let text = text.trim();
        let counts = text.len() >= SHORTEST || (text.len() >= SHORTEST_WORD && text.contains(char::is_alphanumeric));
        if counts && place.parse::<IpAddr>().is_err() && place.parse::<SocketAddr>().is_err() {
            self.secrets.extend([text.into(), text.escape_debug().to_string()]);
        }
    }

    /// For a name that a variable may hold, and that is no secret: a pod's own, say.
    pub fn spare(&mut self, name: &str) {
        self.secrets.remove(name);
    }

    /// For a pod that is on the node, once all secrets are learned. Of any other, no message's text is kept.
    pub fn vouch_for(&mut self, namespace: &str, name: &str, uid: &str) {
        [namespace, name, uid].into_iter().for_each(|it| self.spare(it));
        self.pods.extend([format!("{namespace}/{name}"), uid.into()]);
    }

    /// Where the message starts in `pod NAME: Reason: message`, if that pod has left with its secrets.
    fn about_stranger(&self, text: &str) -> Option<usize> {
        text.match_indices("pod ").find_map(|(at, word)| {
            let (pod, rest) = text[at + word.len()..].split_once(": ")?;
            let is_pod = pod.split_once('/').map_or(pod.len() >= 32 && is_uid(pod), |it| is_subdomain(it.1));
            let is_reason = |it: &str| it.starts_with(char::is_uppercase) && it.chars().all(char::is_alphabetic);
            let message = rest.split_once(": ").filter(|it| is_reason(it.0)).map_or(rest, |it| it.1);
            (is_pod && !self.pods.contains(pod)).then_some(text.len() - message.len())
        })
    }

    /// One message, or one line of a log.
    pub fn text(&self, text: &str) -> String {
        let quoted = QUOTES.iter().filter_map(|it| Some(text.find(it)? + it.len())).min();
        let code = |at: usize| at + text[at..].find(": ").filter(|length| *length <= 3).map_or(0, |it| it + 2);
        let mut spans: Vec<_> = quoted.map(|at| code(at)..text.len()).into_iter().collect();
        spans.extend(self.about_stranger(text).map(|at| at..text.len()));
        let is_word = |it: &Range<usize>| {
            !text[..it.start].ends_with(char::is_alphanumeric) && !text[it.end..].starts_with(char::is_alphanumeric)
        };
        for secret in self.secrets.iter().filter(|it| it.len() <= text.len()) {
            let found = text.match_indices(secret.as_str()).map(|(at, it)| at..at + it.len());
            spans.extend(found.filter(|it| it.len() >= SHORTEST || is_word(it)));
        }
        // Long messages are cut short, perhaps in the middle of a secret.
        let cut = text.trim_end_matches('…');
        for secret in self.secrets.iter().filter(|it| text.len() >= LONG && it.len() >= SHORTEST) {
            let mut starts = cut.match_indices(&secret[..secret.ceil_char_boundary(SHORTEST)]).map(|it| it.0);
            spans.extend(starts.find(|at| secret.starts_with(&cut[*at..])).map(|at| at..text.len()));
        }
        let mut at = 0;
        for word in text.split(|it: char| it.is_ascii_whitespace() || it == '"') {
            spans.extend(shapes(word).map(|it| at + it.start..at + it.end));
            at += word.len() + 1;
        }
        spans.sort_by_key(|it| it.start);
        let mut clean = String::new();
        let mut done = None;
        for span in spans.into_iter().filter(|it| !it.is_empty()) {
            if done.is_none_or(|done| done < span.start) {
                clean.extend([&text[done.unwrap_or(0)..span.start], MARK]);
            }
            done = done.max(Some(span.end));
        }
        clean + &text[done.unwrap_or(0)..]
    }

    /// One of the agent's reports, or any other JSON.
    pub fn document(&self, document: &mut Value) {
        for item in document.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten() {
            let is_strangers = item["pod"].as_str().is_some_and(|it| !self.pods.contains(it));
            if let Some(message) = item.get_mut("message").filter(|_| is_strangers) {
                *message = MARK.into();
            }
        }
        each_text(document, "", &|_, text| *text = self.text(text));
    }
}

fn each_text(document: &mut Value, field: &str, change: &dyn Fn(&str, &mut String)) {
    match document {
        Value::String(text) => change(field, text),
        Value::Array(all) => all.iter_mut().for_each(|it| each_text(it, field, change)),
        Value::Object(all) => all.iter_mut().for_each(|(field, it)| each_text(it, field, change)),
        _ => {}
    }
}

/// Leaves of a CNI configuration its shape, its numbers and switches, and the text that is known to be harmless.
pub fn network(configuration: &mut Value) {
    each_text(configuration, "", &|field, text| {
        if !NETWORK_FIELDS.split(' ').any(|it| it == field) {
            *text = MARK.into();
        }
    });
}

/// Where a URL has `NAME:PASSWORD`.
fn login_in(word: &str) -> Option<Range<usize>> {
    let start = word.find("://")? + 3;
    Some(start..start + word[start..].split('/').next()?.rfind('@')?)
}

/// The parts of a word that look like a URL's login or query, a JSON web token, a bootstrap token, or are labelled so.
fn shapes(word: &str) -> impl Iterator<Item = Range<usize>> {
    let query = word.find("://").and(word.find('?')).map(|at| at + 1..word.len());
    let web_token = word.find("eyJ").filter(|at| word[*at..].contains('.')).map(|at| at..word.len());
    let around = |(dot, _)| Some(usize::checked_sub(dot, 6)?..dot + 17);
    let tokens = word.match_indices('.').filter_map(around);
    let tokens = tokens.filter(|it| word.get(it.clone()).is_some_and(|it| Token::parse(it).is_ok()));
    let small = word.to_ascii_lowercase();
    let labelled = LABELS.iter().filter_map(|it| Some(small.find(it)? + it.len())).min().map(|at| at..word.len());
    [login_in(word), query, web_token, labelled].into_iter().flatten().chain(tokens)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secret_goes_in_each_spelling_and_the_rest_stays() {
        let mut redactor = Redactor::default();
        let login = json!({"auths": {"registry.test": {"auth": holdfast_formats::base64::encode(b"clerk:beaver")}}})
            .to_string();
        let secrets = ["otter\n", "terrier", "a\"bc\"d", "[db]\npass = 'marten'", "pg://me:weasel@db/x", &login, "on"];
        secrets.iter().chain(&["tcp://10.0.0.1:443", "till-1"]).for_each(|it| redactor.learn(it.as_bytes()));
        redactor.spare("till-1");
        let cases = [
            ("é otter, otterrier é", "é #, # é"),
            (r#"refused "a\"bc\"d" and dGVycmllcg=="#, "refused \"#\" and #=="),
            ("marten weasel beaver", "# # #"),
            ("pod till-1 on registry.test at 10.0.0.1:443", "pod till-1 on registry.test at 10.0.0.1:443"),
            ("probe failed: command exited with 1: retto\nmore", "probe failed: command exited with 1: #"),
            ("-----BEGIN EC PRIVATE KEY-----\\nMHcC", "-----BEGIN EC PRIVATE KEY-----#"),
            ("GET \"https://me:p@ss@shop.test/a?sig=1\": 403", "GET \"https://#@shop.test/a?#\": 403"),
            ("Bearer eyJhbGc.eyJzdWI.c2ln, (abcdef.0123456789abcdef)", "Bearer # (#)"),
            ("mount -o user=me,Password=lynx,ro failed", "mount -o user=me,Password=# failed"),
        ];
        for (text, expected) in cases {
            assert_eq!(redactor.text(text), expected.replace('#', MARK));
        }
        assert_eq!(redactor.text(&format!("{:>LONG$}", "terrie…")).trim(), MARK);
    }

    #[test]
    fn a_short_secret_goes_where_it_is_a_whole_word() {
        let mut redactor = Redactor::default();
        ["elk", r#"{"pin": 4711}"#, "---"].iter().for_each(|it| redactor.learn(it.as_bytes()));
        let variables = json!([{"name": "CODE", "value": "0815"}, {"name": "KUBERNETES_SERVICE_PORT", "value": "443"}]);
        redactor.learn_specs(&json!({"documents": [{"spec": {"initContainers": [{"env": variables}]}}]}));
        let clean = redactor.text("elk: whelks, pin=4711 \"0815\" 47110 --- :443");
        assert_eq!(clean, "#: whelks, pin=# \"#\" 47110 --- :443".replace('#', MARK));
    }

    #[test]
    fn of_a_pod_that_has_left_only_the_reasons_stay() {
        let mut redactor = Redactor::default();
        let here = "1".repeat(32);
        let gone = "2".repeat(32);
        redactor.vouch_for("shop", "till", &here);
        for (start, is_kept) in [
            ("WARN pod shop/till: Failed: ", true),
            ("WARN pod shop/old: Failed: ", false),
            ("repeated 2 times in 30 s: pod shop/old: ", false),
            (&format!("volume \"v\" of pod {here}: "), true),
            (&format!("volume \"v\" of pod {gone}: "), false),
            ("cannot give the runtime the pod range: ", true),
        ] {
            let message = "no lynx: here";
            assert_eq!(
                redactor.text(&format!("{start}{message}")),
                start.to_owned() + if is_kept { message } else { MARK }
            );
        }
        let events = |old| {
            let pods = [(json!("shop/till"), "lynx"), (Value::Null, "lynx"), (json!("shop/old"), old)];
            json!({"items": pods.map(|(pod, message)| json!({"pod": pod, "reason": "Failed", "message": message}))})
        };
        let mut report = events("lynx");
        redactor.document(&mut report);
        assert_eq!(report, events(MARK));
    }

    #[test]
    fn a_network_keeps_only_the_text_that_is_known_to_be_harmless() {
        let with = |token| json!({"plugins": [{"type": "calico", "mtu": 1400, "policy": {"k8s_auth_token": token}}]});
        let mut list = with("otter");
        network(&mut list);
        assert_eq!(list, with(MARK));
    }

    proptest::proptest! {
        #[test]
        fn no_text_is_a_panic(text in "(://|[@?.é\" :]|eyJ|abcdef|pod a/b|token=|command exited with ){0,24}") {
            let mut redactor = Redactor::default();
            redactor.learn(text.as_bytes());
            redactor.text(&text);
        }
    }
}
