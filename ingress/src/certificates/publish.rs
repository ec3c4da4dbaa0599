//! `holdfast-ingress checksum`: the publisher's side.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context as _, anyhow, bail};
use clap::{Arg, ArgMatches, Command, value_parser};
use holdfast_controller::flags::{file, flag, value};
use holdfast_controller::program;
use holdfast_formats::names::{is_label, is_subdomain};
use holdfast_formats::{base64, document};
use holdfast_kube::{Api, Selection, Strings, kind, metadata, name, namespace, title};
use holdfast_sys::file::read_bounded;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::Secret;
use super::checksum::digest;
use crate::objects::crds::{ChecksumSpec, SecretCheckSum};

pub fn command() -> Command {
    let checked = |is_good: fn(&str) -> bool| {
        move |text: &str| is_good(text).then(|| text.to_owned()).ok_or("not a name that Kubernetes takes")
    };
    Command::new("checksum").about("Print the SecretCheckSum of a set of Secrets").args([
        Arg::new("files")
            .value_name("FILE")
            .num_args(1..)
            .value_parser(value_parser!(PathBuf))
            .help("Manifests of Secrets"),
        flag("namespace", "The object's namespace. With no files, its Secrets are the set")
            .short('n')
            .required_unless_present("files")
            .value_parser(checked(is_label)),
        flag("name", "The object's name").default_value("secret-checksum").value_parser(checked(is_subdomain)),
        file("kubeconfig", "The credentials [default: the pod's service account]").conflicts_with("files"),
    ])
}

/// What counts of a Secret that people have written. Its base64 may be wrapped, and YAML makes a number of a bare version.
fn written(manifest: &Value) -> v1::Secret {
    let word = |value: &Value| value.as_str().map(String::from).or(value.as_i64().map(|it| it.to_string()));
    let words = |map: &Value| {
        let all = map.as_object().into_iter().flatten();
        Strings::from_iter(all.filter_map(|(key, it)| Some((key.clone(), word(it)?))))
    };
    let [namespace, name] = ["namespace", "name"].map(|it| word(&manifest["metadata"][it]).unwrap_or_default());
    let decoded = |(key, it): (String, String)| (key, ByteString(base64::decode(&it).unwrap_or_default()));
    v1::Secret {
        metadata: ObjectMeta {
            annotations: Some(words(&manifest["metadata"]["annotations"])),
            ..metadata(&namespace, &name)
        },
        data: Some(words(&manifest["data"]).into_iter().map(decoded).collect()),
        string_data: Some(words(&manifest["stringData"])),
        ..v1::Secret::default()
    }
}

fn in_files<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> anyhow::Result<Vec<v1::Secret>> {
    let mut all = Vec::new();
    let mut titles = BTreeSet::new();
    for path in paths {
        let bytes = read_bounded(path, document::MAX_BYTES)?;
        let objects = document::read(&bytes).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        let secrets = Vec::from_iter(objects.iter().filter(|it| it["kind"] == kind::<v1::Secret>()).map(written));
        if secrets.is_empty() {
            let _ = writeln!(std::io::stderr(), "skipping {}: it has no object of kind Secret", path.display());
        }
        for secret in secrets {
            if !titles.insert(title(&secret)) {
                bail!("{}: Secret {:?} is there twice", path.display(), title(&secret));
            }
            all.push(secret);
        }
    }
    Ok(all)
}

async fn in_namespace(matches: &ArgMatches) -> anyhow::Result<Vec<v1::Secret>> {
    let api = Api::new(holdfast_kube::config(matches.get_one::<PathBuf>("kubeconfig").map(PathBuf::as_path)).await?)?;
    Ok(api.list(&Selection { namespace: value(matches, "namespace")?, ..Selection::default() }).await?)
}

pub async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    let secrets = match matches.get_many("files") {
        Some(paths) => in_files(paths)?,
        None => in_namespace(matches).await?,
    };
    let mut ids = Vec::new();
    for secret in &secrets {
        match Secret::read(secret.clone()).id() {
            Ok((id, _)) => ids.push(id),
            Err(why) => _ = writeln!(std::io::stderr(), "skipping Secret {:?}: {why}", name(secret)),
        }
    }
    ids.sort();
    ids.first().context("there is no Secret that counts")?;
    let own = matches.get_one::<String>("namespace").map(String::as_str).or(secrets.first().map(namespace));
    let spec = ChecksumSpec {
        timestamp: Some(format!("{:.0}", jiff::Timestamp::now())),
        checksum: Some(digest(ids.iter().map(String::as_str).collect())),
        ids: Some(ids),
    };
    let metadata = metadata(own.unwrap_or_default(), &value::<String>(matches, "name")?);
    program::print(json!(SecretCheckSum { metadata, spec, status: None }))
}
