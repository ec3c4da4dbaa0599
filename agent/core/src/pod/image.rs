//! Image references, pull policy, and the credentials that fit an image.

use holdfast_formats::{Invalid, invalid};
use serde_json::Value;

use super::entitlement::{self, Holder, Source};
use crate::model::{Key, Name, Objects, Pod, PullPolicy};

const HUB: &str = "docker.io";

/// Splits a reference into its name, tag and digest.
fn parts(image: &str) -> (&str, Option<&str>, Option<&str>) {
    let (rest, digest) = image.split_once('@').map_or((image, None), |(rest, digest)| (rest, Some(digest)));
    match rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((name, tag)) => (name, Some(tag), digest),
        None => (rest, None, digest),
    }
}

pub fn untagged(image: &str) -> &str {
    parts(image).0
}

/// Splits a name into its registry and its path there.
fn registry(name: &str) -> (&str, &str) {
    name.split_once('/').filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost").unwrap_or((HUB, name))
}

/// The image's name with its registry spelled out, and with no tag or digest.
pub fn repository(image: &str) -> String {
    let (host, path) = registry(parts(image).0);
    format!("{host}/{}{path}", if host == HUB && !path.contains('/') { "library/" } else { "" })
}

/// The reference to give the runtime: with `:latest` where it has no tag and no digest.
pub fn with_default_tag(image: &str) -> Result<String, Invalid> {
    let (name, tag, digest) = parts(image);
    let made_of = |text: &str, more: &str| {
        !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || more.contains(it))
    };
    let (host, path) = registry(name);
    let sound = made_of(host, ".-:[]")
        && path.split('/').all(|part| made_of(part, "._-") && part == part.to_lowercase())
        && tag.is_none_or(|tag| made_of(tag, "._-") && tag.len() <= 128)
        && digest
            .is_none_or(|digest| digest.split_once(':').is_some_and(|(_, hex)| hex.len() >= 32 && made_of(hex, "")));
    match (sound, tag, digest) {
        (false, ..) => Err(invalid!("{image:?} is not an image reference")),
        (true, None, None) => Ok(format!("{image}:latest")),
        (true, ..) => Ok(image.to_owned()),
    }
}

/// The reference as a runtime lists it.
pub fn in_full(image: &str) -> Result<String, Invalid> {
    let tagged = with_default_tag(image)?;
    Ok(repository(image) + tagged.strip_prefix(parts(image).0).unwrap_or_default())
}

pub fn pull_policy(image: &str, stated: Option<PullPolicy>) -> PullPolicy {
    stated.unwrap_or(match parts(image) {
        (_, Some("latest"), _) | (_, None, None) => PullPolicy::Always,
        _ => PullPolicy::IfNotPresent,
    })
}

/// A login for a registry. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq)]
pub struct Login {
    pub username: String,
    pub password: String,
    pub source: Source,
}

/// The logins in the pod's pull secrets that fit this image, the most specific first.
pub fn logins(pod: &Pod, image: &str, objects: &Objects) -> Vec<Login> {
    let files = pod.spec.image_pull_secrets.iter().filter_map(|it| {
        let namespace = pod.metadata.namespace.clone();
        let data = objects.data(&Key::Secret(Name::new(&namespace, &it.name)), true).ok()??;
        let file = data.values.get(".dockerconfigjson").or(data.values.get(".dockercfg"))?;
        let holder = Holder { uid: data.uid.clone(), namespace, name: it.name.clone(), ..Holder::default() };
        Some((&*file.0, Source::Secret(holder)))
    });
    logins_in(files, image)
}

/// The logins in Docker configuration files, of either format, that fit this image.
pub fn logins_in<'a>(files: impl Iterator<Item = (&'a [u8], Source)>, image: &str) -> Vec<Login> {
    let mut found = Vec::new();
    for (file, source) in files.filter_map(|(file, source)| Some((serde_json::from_slice::<Value>(file).ok()?, source)))
    {
        for (pattern, entry) in file.get("auths").unwrap_or(&file).as_object().into_iter().flatten() {
            // Go matches the names of fields whatever their case, and credential helpers print `Username`.
            let field = |name: &str| entry.as_object()?.iter().find(|it| it.0.eq_ignore_ascii_case(name))?.1.as_str();
            let packed =
                field("auth").and_then(|auth| String::from_utf8(holdfast_formats::base64::decode(auth).ok()?).ok());
            let pair = packed.as_deref().and_then(|auth| auth.split_once(':'));
            let pair = pair.or(field("username").zip(field("password")));
            if let Some((username, password)) = pair.filter(|_| fits(pattern, image)) {
                let mut source = source.clone();
                if let Source::Secret(it) = &mut source {
                    it.credential_hash =
                        entitlement::credential_hash(username, password, field("email").unwrap_or_default());
                }
                found.push((pattern.len(), Login { username: username.into(), password: password.into(), source }));
            }
        }
    }
    found.sort_by_key(|(length, _)| std::cmp::Reverse(*length));
    found.into_iter().map(|(_, login)| login).collect()
}

/// Whether a registry pattern covers an image: the same port, each part of the host by glob, and a path prefix.
pub fn fits(pattern: &str, image: &str) -> bool {
    let pattern = pattern.split_once("://").map_or(pattern, |(_, rest)| rest);
    let (host, path) = pattern.split_once('/').unwrap_or((pattern, ""));
    let path = ["v1/", "v2/"].iter().find_map(|api| path.strip_prefix(api)).unwrap_or(path);
    let (image_host, image_path) = registry(parts(image).0);
    let pieces = |host: &str| {
        let (name, port) = host.split_once(':').unwrap_or((host, ""));
        let name = if name == "index.docker.io" { HUB } else { name };
        (name.split('.').map(str::to_owned).collect::<Vec<_>>(), port.to_owned())
    };
    let (globs, port) = pieces(host);
    let (names, image_port) = pieces(image_host);
    let glob = |(glob, name): (&String, &String)| match glob.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => glob == name,
    };
    port == image_port
        && globs.len() == names.len()
        && globs.iter().zip(&names).all(glob)
        && image_path.starts_with(path)
}

#[cfg(test)]
mod tests {
    use crate::blocker::Symptom;
    #[test]
    fn only_the_registrys_own_no_is_a_refusal() {
        for (error, expected) in [
            (r#"failed to resolve reference "r.test/a:1": r.test/a:1: not found"#, true),
            (r#"unexpected status from HEAD request to https://r.test/v2/a/manifests/1: 401 Unauthorized"#, true),
            ("pull access denied, repository does not exist or may require authorization", true),
            (r#"resolve "r.test/denied:1": Head "https://r.test/v2/": dial tcp: lookup r.test: no such host"#, false),
            ("tls: failed to verify certificate: x509: certificate has expired or is not yet valid", false),
            ("unexpected status from HEAD request to https://r.test/v2/a/manifests/1: 503 Service Unavailable", false),
        ] {
            assert_eq!(Symptom::of_pull(error) == Symptom::RegistryRefusal, expected, "{error}");
        }
    }

    use super::*;

    #[test]
    fn only_a_bare_name_gets_the_latest_tag() {
        let digest = format!("app:1@sha256:{}", "a".repeat(64));
        for (image, expected) in [("app", "app:latest"), ("host:5000/app", "host:5000/app:latest"), (&digest, &digest)]
        {
            assert_eq!(with_default_tag(image).unwrap(), expected);
        }
        for image in ["", "App", "a b", "app:", "app@sha256:1", "a//b"] {
            assert!(with_default_tag(image).is_err(), "{image}");
        }
    }

    #[test]
    fn a_login_is_read_in_each_spelling() {
        for entry in [
            r#"{"auth": "dGlsbDpvdHRlcg=="}"#,
            r#"{"auth": "dGlsbDpvdHRlcg"}"#,
            r#"{"auth": "dGlsbDpv\ndHRlcg==\n"}"#,
            r#"{"Username": "till", "Password": "otter"}"#,
        ] {
            let file = format!(r#"{{"auths": {{"r.test": {entry}}}}}"#);
            let expected = Login { username: "till".into(), password: "otter".into(), source: Source::Node };
            assert!(logins_in([(file.as_bytes(), Source::Node)].into_iter(), "r.test/app") == [expected], "{entry}");
        }
    }

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let cases = [
            ("https://index.docker.io/v1/", "nginx", true),
            ("*.example.com", "eu.example.com/app:1", true),
            ("example.com/team", "example.com/team/app", true),
            ("example.com/team", "example.com/other/app", false),
            ("example.com", "example.com:5000/app", false),
            ("example.com", "example.com.evil.test/app", false),
            ("*.example.com", "example.com/app", false),
        ];
        for (pattern, image, expected) in cases {
            assert_eq!(fits(pattern, image), expected, "{pattern} {image}");
        }
    }
}
