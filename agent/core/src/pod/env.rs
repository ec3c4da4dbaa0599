//! A container's environment, and `$(VAR)` references to it.

use std::collections::BTreeMap;

use holdfast_formats::{Invalid, invalid};

use super::field::{self, Place};
use super::needs;
use crate::blocker::{Blocker, Flaw};
use crate::model::{
    Container, EnvSource, FileKeyRef, Key, Name, Object, Objects, Pod, Service, Strings, not_text, texts,
};

/// The most that an environment or a command line may grow to. References can double a value again and
/// again, and the kernel would refuse far less.
pub const MAX_BYTES: usize = 4 << 20;

/// The values that were found in files.
pub type FromFiles<'a> = BTreeMap<&'a FileKeyRef, String>;

/// Resolves every variable. Later sources win: Services, then `envFrom`, then `env`.
pub fn environment(
    pod: &Pod,
    container: &Container,
    place: &Place,
    objects: &Objects,
    files: &FromFiles<'_>,
) -> Result<Strings, Blocker> {
    let mut all = service_variables(pod, objects)?;
    let name = |name: &str| Name::new(&pod.metadata.namespace, name);
    for from in &container.env_from {
        let config_map = from.config_map_ref.as_ref().map(|it| (Key::ConfigMap(name(&it.name)), it.optional));
        let secret = from.secret_ref.as_ref().map(|it| (Key::Secret(name(&it.name)), it.optional));
        for (key, optional) in config_map.into_iter().chain(secret) {
            let Some(data) = objects.data(&key, optional)? else { continue };
            let values = texts(&data.values).map_err(|why| binary(&key, &why))?;
            all.extend(values.into_iter().map(|(key, value)| (format!("{}{key}", from.prefix), value)));
        }
    }
    let mut room = MAX_BYTES;
    for variable in &container.env {
        let value = match &variable.value_from {
            Some(source) if variable.value.is_empty() => match &source.file_key_ref {
                Some(file) => files.get(file).cloned(),
                None => sourced(pod, container, place, objects, source)?,
            },
            _ => Some(expand(&variable.value, &all, &mut room)?),
        };
        all.extend(value.map(|value| (variable.name.clone(), value)));
    }
    // The runtime would refuse this too, but with the value in its error, and the value may be a secret.
    match all.iter().find(|(_, value)| value.contains('\0')) {
        Some((name, _)) => Err(invalid!("variable {name} holds a NUL byte").into()),
        None => Ok(all),
    }
}

fn sourced(
    pod: &Pod,
    container: &Container,
    place: &Place,
    objects: &Objects,
    source: &EnvSource,
) -> Result<Option<String>, Blocker> {
    let name = |name: &str| Name::new(&pod.metadata.namespace, name);
    let (key, wanted) = match source {
        EnvSource { field_ref: Some(it), .. } => return Ok(Some(field::of_pod(pod, place, it)?)),
        EnvSource { resource_field_ref: Some(it), .. } => {
            return Ok(Some(field::of_resources(pod, Some(container), place, it)?));
        }
        EnvSource { config_map_key_ref: Some(it), .. } => (Key::ConfigMap(name(&it.name)), it),
        EnvSource { secret_key_ref: Some(it), .. } => (Key::Secret(name(&it.name)), it),
        _ => return Ok(Some(String::new())),
    };
    match objects.data(&key, wanted.optional)?.and_then(|data| data.values.get(&wanted.key)) {
        None if !wanted.optional => Err(Blocker::object(&key, Flaw::NoKeyForVariable(wanted.key.clone()))),
        None => Ok(None),
        Some(value) => value.text().map(|it| Some(it.into())).ok_or_else(|| binary(&key, &not_text(&wanted.key))),
    }
}

/// CRI carries a variable as UTF-8, and the runtime writes it into JSON.
fn binary(key: &Key, why: &Invalid) -> Blocker {
    invalid!("{key}: {why} as a variable; mount it as a file").into()
}

fn service_variables(pod: &Pod, objects: &Objects) -> Result<Strings, Blocker> {
    let mut services: BTreeMap<&String, &Service> = BTreeMap::new();
    for key in needs::service_keys(pod) {
        match objects.optional(&key) {
            Ok(Some(Object::Services(found))) => services.extend(found),
            // A static pod may be the API server itself, so it cannot wait for one.
            Err(lack) if !pod.is_static() => return Err(lack),
            _ => {}
        }
    }
    let shout = |name: &str| name.replace('-', "_").to_uppercase();
    let mut all = Strings::new();
    for (name, service) in services {
        let name = shout(name);
        let ip = &service.spec.cluster_ip;
        if ip.is_empty() || ip == "None" {
            continue;
        }
        let host = if ip.contains(':') { format!("[{ip}]") } else { ip.clone() };
        all.insert(format!("{name}_SERVICE_HOST"), ip.clone());
        for (index, port) in service.spec.ports.iter().enumerate() {
            let protocol = if port.protocol.is_empty() { "tcp".into() } else { port.protocol.to_lowercase() };
            let number = port.port.to_string();
            let url = format!("{protocol}://{host}:{}", port.port);
            if index == 0 {
                all.insert(format!("{name}_SERVICE_PORT"), number.clone());
                all.insert(format!("{name}_PORT"), url.clone());
            }
            if !port.name.is_empty() {
                all.insert(format!("{name}_SERVICE_PORT_{}", shout(&port.name)), number.clone());
            }
            let link = format!("{name}_PORT_{number}_{}", shout(&protocol));
            let parts = [("", url), ("_PROTO", protocol), ("_PORT", number), ("_ADDR", ip.clone())];
            all.extend(parts.map(|(suffix, value)| (format!("{link}{suffix}"), value)));
        }
    }
    Ok(all)
}

/// Replaces `$(NAME)`. An unknown name stays as written, and `$$` is one `$`. What is put in comes off `room`.
pub fn expand(text: &str, variables: &Strings, room: &mut usize) -> Result<String, Invalid> {
    let mut out = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        out.push_str(before);
        rest = if let Some((name, after)) = after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            let value = variables.get(name).cloned().unwrap_or_else(|| format!("$({name})"));
            *room = room.checked_sub(value.len()).ok_or(invalid!("$(VAR) references grow past {MAX_BYTES} bytes"))?;
            out.push_str(&value);
            after
        } else {
            out.push('$');
            after.strip_prefix('$').unwrap_or(after)
        };
    }
    Ok(out + rest)
}

/// Expands a `subPathExpr`, where a variable with no value would quietly name the wrong folder.
pub fn expand_sub_path(text: &str, variables: &Strings) -> Result<String, Invalid> {
    let set: Strings =
        variables.iter().filter(|(_, value)| !value.is_empty()).map(|(k, v)| (k.clone(), v.clone())).collect();
    let unescaped = text.replace("$$", "");
    let mut names = unescaped.split("$(").skip(1).filter_map(|part| Some(part.split_once(')')?.0));
    match names.find(|name| !set.contains_key(*name)) {
        Some(name) => Err(invalid!("missing value for {name}")),
        None => expand(text, &set, &mut { MAX_BYTES }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::fixture::{name, objects, pod_with};

    fn resolve(container: Value) -> Result<Strings, Blocker> {
        let pod = pod_with(container);
        let service = json!({"metadata": {"name": "kubernetes"},
            "spec": {"clusterIP": "fd00::1", "ports": [{"name": "https", "port": 443}]}});
        let objects = objects([
            (Key::ApiService, service),
            (Key::Services("shop".into()), Value::Null),
            (Key::ConfigMap(name("settings")), json!({"data": {"A": "map", "B": "map"}})),
            (Key::Secret(name("login")), json!({"data": {"word": "b3R0ZXI=", "nul": "YQBi"}})),
            (Key::Secret(name("store")), json!({"data": {"jks": "/u3+7Q=="}})),
            (Key::Secret(name("gone")), Value::Null),
        ]);
        environment(&pod, &pod.spec.containers[0], &Place::default(), &objects, &FromFiles::new())
    }

    #[test]
    fn references_follow_the_apis_rules() {
        let variables = Strings::from([("A".into(), "$(B)".into()), ("B".into(), "b".into())]);
        let cases = [
            ("$(A)-$(B)", "$(B)-b"),
            ("$(C) $B $", "$(C) $B $"),
            ("$$(B) $$$(B) $$", "$(B) $b $"),
            ("$(B", "$(B"),
            ("$()é$é", "$()é$é"),
        ];
        for (text, expected) in cases {
            assert_eq!(expand(text, &variables, &mut { MAX_BYTES }).unwrap(), expected);
        }
    }

    #[test]
    fn later_sources_win_and_see_earlier_ones() {
        let all = resolve(json!({"envFrom": [{"configMapRef": {"name": "settings"}}], "env": [
            {"name": "B", "valueFrom": {"secretKeyRef": {"name": "login", "key": "word"}}},
            {"name": "C", "value": "$(A) $(B) $(D) $(KUBERNETES_PORT)"},
            {"name": "D", "valueFrom": {"secretKeyRef": {"name": "gone", "key": "k", "optional": true}}},
        ]}))
        .unwrap();
        assert_eq!(all["C"], "map otter $(D) tcp://[fd00::1]:443");
        assert_eq!(all["KUBERNETES_SERVICE_PORT_HTTPS"], "443");
        assert!(!all.contains_key("D"));
    }

    #[test]
    fn what_is_missing_is_named() {
        let from = |name: &str, key: &str| {
            resolve(json!({"env": [{"name": "X", "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}]}))
        };
        for (name, key, is_awaited, message) in [
            ("gone", "k", false, "secret \"gone\" not found"),
            ("login", "k", false, "couldn't find key k in secret \"login\""),
            ("login", "nul", false, "variable X holds a NUL byte"),
            ("new", "k", true, "waiting for secret \"new\""),
        ] {
            let blocker = from(name, key).unwrap_err();
            assert_eq!((blocker.is_awaited(), blocker.to_string()), (is_awaited, message.into()));
        }
        assert_eq!(expand_sub_path("a/$(POD)", &Strings::new()), Err("missing value for POD".into()));
    }

    #[test]
    fn a_binary_value_is_refused_by_name_and_never_altered() {
        let one = json!({"env": [{"name": "X", "valueFrom": {"secretKeyRef": {"name": "store", "key": "jks"}}}]});
        for container in [one, json!({"envFrom": [{"secretRef": {"name": "store"}}]})] {
            let Err(Blocker::Spec(why)) = resolve(container) else { panic!("it was passed on") };
            assert!(why.to_string().starts_with("secret \"store\": key jks holds binary data"), "{why}");
        }
    }

    #[test]
    fn a_value_that_doubles_for_ever_is_refused() {
        let mut env = vec![json!({"name": "A", "value": "x"})];
        env.extend(vec![json!({"name": "A", "value": "$(A)$(A)"}); 64]);
        assert_eq!(
            resolve(json!({"env": env})),
            Err(Blocker::Spec("$(VAR) references grow past 4194304 bytes".into()))
        );
    }
}
