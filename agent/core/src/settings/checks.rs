//! Whether the merged values make sense. This comes after merging, as a flag may replace a file's bad value.

use std::net::IpAddr;
use std::time::Duration;

use holdfast_formats::names::is_subdomain;
use holdfast_formats::names::{is_label_key, is_label_value};
use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, duration, invalid};
use serde::Deserialize;
use serde_json::Value;

use super::kind::Kind;
use super::layers::Values;
use super::table::FIELDS;
use super::{Error, Taint};

type Verdict = Result<(), Invalid>;

/// Besides those under `kubelet.kubernetes.io` and `node.kubernetes.io`, the reserved labels that a node may set.
const NODE_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "kubernetes.io/arch",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];

pub(super) fn all(values: &Values) -> Result<(), Error> {
    let at = |key: &str, verdict: Verdict| verdict.map_err(|cause| Error::new(values.place(key), cause));
    for field in FIELDS.iter().filter(|field| !values.get(field.key).is_null()) {
        at(field.key, of_kind(field.kind, values.get(field.key)))?;
    }
    for (key, least, most) in [
        ("cpuCFSQuotaPeriod", Duration::from_millis(1), Duration::from_secs(1)),
        ("crashLoopBackOff.maxContainerRestartPeriod", Duration::from_secs(1), Duration::from_secs(300)),
    ] {
        let fits = duration::parse(values.text(key)).ok().is_none_or(|period| (least..=most).contains(&period));
        at(key, require(fits, format!("must be from {least:?} to {most:?}")))?;
    }
    super::resources::check(values)?;
    super::policies::read(values)?;
    let number = |key| values.get(key).as_i64();
    let is_contrary = values.get("serializeImagePulls") == true && number("maxParallelImagePulls") > Some(1);
    at("maxParallelImagePulls", require(!is_contrary, "above 1 needs serializeImagePulls: false"))?;
    super::housekeeping::read(values)?;
    at("containerRuntimeEndpoint", not_empty(values.text("containerRuntimeEndpoint")))?;
    for (key, other) in [("tlsCertFile", "tlsPrivateKeyFile"), ("tlsPrivateKeyFile", "tlsCertFile")] {
        at(key, require(values.text(key).is_empty() || !values.text(other).is_empty(), format!("needs {other}")))?;
    }
    at("podLogsDir", require(values.text("podLogsDir").starts_with('/'), "must be an absolute path"))?;
    at("runOnce", require(values.get("runOnce") != true, "the kubelet no longer has this mode"))
}

fn of_kind(kind: Kind, value: &Value) -> Verdict {
    let text = value.as_str().unwrap_or_default();
    let mut items = value.as_array().into_iter().flatten();
    let mut entries = value.as_object().into_iter().flatten();
    let mut each_entry = |check: fn(&str, &Value) -> Verdict| {
        entries.try_for_each(|(name, entry)| check(name, entry).map_err(|cause| invalid!("{name:?}: {cause}")))
    };
    match kind {
        Kind::Int(least, most) => require(
            value.as_i64().is_some_and(|number| (least..=most).contains(&number)),
            format!("{value} is not from {least} to {most}"),
        ),
        Kind::Fraction => {
            require(value.as_f64().is_some_and(|part| part > 0.0 && part <= 1.0), "must be above 0 and at most 1")
        }
        Kind::Period => require(!kind.is_zero(value), "must be longer than zero"),
        Kind::OneOf(choices) => require(choices.contains(&text), format!("{text:?} is not one of {choices:?}")),
        Kind::Checked(check) => check(text),
        Kind::List(check) => items.filter_map(Value::as_str).try_for_each(check),
        Kind::Labels => each_entry(node_label),
        Kind::Reserved => each_entry(reservation),
        Kind::Headers => each_entry(header),
        Kind::Taints => items.try_for_each(taint).and_then(|()| distinct_taints(value)),
        _ => Ok(()),
    }
}

fn require(holds: bool, cause: impl Into<String>) -> Verdict {
    if holds { Ok(()) } else { Err(cause.into().into()) }
}

pub(super) fn not_empty(text: &str) -> Verdict {
    require(!text.is_empty(), "must not be empty")
}

/// For text that goes into a line of resolv.conf or a request.
pub(super) fn one_word(text: &str) -> Verdict {
    require(!text.contains(|c: char| c.is_whitespace() || c.is_control()), "must not hold spaces or line breaks")
}

pub(super) fn ip(text: &str) -> Verdict {
    require(text.parse::<IpAddr>().is_ok(), format!("{text:?} is not an IP address"))
}

pub(super) fn node_ips(text: &str) -> Verdict {
    let parts = || text.split(',').map(str::trim).filter(|part| !part.is_empty());
    parts().try_for_each(ip)?;
    match parts().filter_map(|part| part.parse().ok()).collect::<Vec<IpAddr>>()[..] {
        [] | [_] => Ok(()),
        [one, other] if one.is_ipv4() != other.is_ipv4() => {
            require(!one.is_unspecified() && !other.is_unspecified(), "a pair cannot include 0.0.0.0 or ::")
        }
        _ => Err("expected one address, or one IPv4 and one IPv6 address".into()),
    }
}

pub(super) fn cidrs(text: &str) -> Verdict {
    let is_cidr = |part: &str| {
        let (address, bits) = part.split_once('/')?;
        let most = if address.parse::<IpAddr>().ok()?.is_ipv4() { 32 } else { 128 };
        (bits.parse::<u8>().ok()? <= most).then_some(())
    };
    let fits = text.is_empty() || text.split(',').all(|part| is_cidr(part).is_some());
    require(fits, format!("{text:?} is not a range such as 10.244.1.0/24"))
}

pub(super) fn url(text: &str) -> Verdict {
    let is_web = |scheme: &str| scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https");
    let fits =
        text.is_empty() || text.split_once("://").is_some_and(|(scheme, rest)| is_web(scheme) && !rest.is_empty());
    require(fits, "expected an http:// or https:// URL").and_then(|()| one_word(text))
}

pub(super) fn socket(text: &str) -> Verdict {
    let fits = text.is_empty() || text.strip_prefix("unix://").unwrap_or(text).starts_with('/');
    require(fits, format!("{text:?} is not a Unix socket such as unix:///run/containerd/containerd.sock"))
}

pub(super) fn node_name(text: &str) -> Verdict {
    require(text.is_empty() || is_subdomain(&text.trim().to_ascii_lowercase()), format!("{text:?} is not a DNS name"))
}

/// Only what the kernel keeps per namespace may be allowed; any other sysctl would reach the host.
pub(super) fn sysctl(text: &str) -> Verdict {
    let name = text.replace('/', ".");
    let stem = name.strip_suffix('*').unwrap_or(&name);
    // A star stands for at least the end of a word.
    let example = name.strip_suffix('*').map_or(name.clone(), |stem| format!("{stem}x"));
    let is_plain = !text.contains(char::is_uppercase) && example.split('.').all(|word| is_word(word, "-_"));
    require(is_plain && text.len() <= 253, format!("{text:?} is not a sysctl, or a prefix and *"))?;
    let is_namespaced = ["net.", "fs.mqueue."].iter().any(|prefix| stem.starts_with(prefix))
        || stem.strip_prefix("kernel.").is_some_and(|rest| {
            let exact =
                ["sem", "shm", "shmall", "shmmax", "shmmni", "shm_rmid_forced", "msg", "msgmax", "msgmnb", "msgmni"];
            exact.contains(&rest)
        });
    require(is_namespaced, format!("{text:?} is not known to be namespaced"))
}

/// Letters and digits, with `inner` allowed between them.
fn is_word(text: &str, inner: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.chars().all(|c| is_plain(c) || inner.contains(c))
}

fn label(key: &str, value: &str) -> Verdict {
    let rule = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    require(is_label_key(key), format!("the key must be {rule}, after an optional DNS name and '/'"))?;
    require(is_label_value(value), format!("the value must be {rule}"))
}

fn node_label(key: &str, value: &Value) -> Verdict {
    label(key, value.as_str().unwrap_or_default())?;
    let prefix = format!(".{}", key.split_once('/').map_or("", |(prefix, _)| prefix));
    let under = |domains: [&str; 2]| domains.iter().any(|domain| prefix.ends_with(domain));
    let is_allowed = NODE_LABELS.contains(&key) || under([".kubelet.kubernetes.io", ".node.kubernetes.io"]);
    require(
        is_allowed || !under([".kubernetes.io", ".k8s.io"]),
        "a node may not give itself this label; set it with kubectl, or use node.kubernetes.io/ or your own prefix",
    )
}

fn taint(value: &Value) -> Verdict {
    let Taint { key, value, effect } = Taint::deserialize(value).map_err(Invalid::of)?;
    let effects = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
    label(&key, &value)
        .and_then(|()| require(effects.contains(&&*effect), format!("the effect {effect:?} is not one of {effects:?}")))
        .map_err(|cause| invalid!("{key:?}: {cause}"))
}

fn distinct_taints(taints: &Value) -> Verdict {
    let mut seen = std::collections::BTreeSet::new();
    taints.as_array().into_iter().flatten().try_for_each(|taint| {
        let is_new = seen.insert((taint["key"].as_str(), taint["effect"].as_str()));
        require(is_new, format!("{} has the effect {} twice", taint["key"], taint["effect"]))
    })
}

fn reservation(resource: &str, amount: &Value) -> Verdict {
    let resources = ["cpu", "memory", "ephemeral-storage", "pid"];
    require(resources.contains(&resource), format!("only {} can be reserved", resources.join(", ")))?;
    let amount = Quantity::deserialize(amount).map_err(Invalid::of)?;
    require(amount >= Quantity::default(), "must not be negative")
}

fn header(name: &str, values: &Value) -> Verdict {
    let is_token = name.bytes().all(|c| c.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&c));
    require(is_token && !name.is_empty(), "not a header name")?;
    let mut values = values.as_array().into_iter().flatten().filter_map(Value::as_str);
    require(values.all(|value| !value.contains(|c: char| c.is_control() && c != '\t')), "holds a control character")
}

/// A name with no tag or digest, or the start of one that ends in `/*`.
pub(super) fn image_pattern(text: &str) -> Result<(), Invalid> {
    let name = text.strip_suffix("/*").map_or(text.into(), |start| format!("{start}/any"));
    let is_sound = crate::pod::image::with_default_tag(&name).is_ok() && crate::pod::image::untagged(&name) == name;
    if is_sound {
        Ok(())
    } else {
        Err(invalid!("{text:?} is not an image's name with no tag, or a path that ends in /*"))
    }
}
