//! `holdfast-ingress checksum`: the publisher's side.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context as _, anyhow, bail};
use clap::{Arg, ArgMatches, Command, value_parser};
use holdfast_controller::api::{Api, items, name, namespace, title};
use holdfast_controller::flags::{file, flag, value};
use holdfast_controller::{part, program};
use holdfast_formats::document;
use holdfast_formats::names::{is_label, is_subdomain};
use holdfast_sys::file::read_bounded;
use serde_json::{Value, json};

use super::Secret;
use super::checksum::digest;
use crate::objects::crds::{CHECKSUM, SECRET};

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

fn in_files<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> anyhow::Result<Vec<Value>> {
    let mut all = Vec::new();
    let mut titles = BTreeSet::new();
    for path in paths {
        let bytes = read_bounded(path, document::MAX_BYTES)?;
        let objects = document::read(&bytes).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        let secrets = Vec::from_iter(objects.into_iter().filter(|it| it["kind"] == SECRET.name));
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

async fn in_namespace(matches: &ArgMatches) -> anyhow::Result<Vec<Value>> {
    let api = Api::new(part::config(matches.get_one::<PathBuf>("kubeconfig").map(PathBuf::as_path)).await?)?;
    let list = api.get(&SECRET.path(&value::<String>(matches, "namespace")?, "")).await?;
    Ok(items(&list.unwrap_or_default()["items"]).into())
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
    let mut metadata = json!({"name": value::<String>(matches, "name")?});
    let own = matches.get_one::<String>("namespace").map(String::as_str).or(secrets.first().map(namespace));
    if let Some(own) = own.filter(|it| !it.is_empty()) {
        metadata["namespace"] = own.into();
    }
    let checksum = digest(ids.iter().map(String::as_str).collect());
    let now = format!("{:.0}", jiff::Timestamp::now());
    program::print(
        CHECKSUM.object(json!({"metadata": metadata, "spec": {"timestamp": now, "checksum": checksum, "ids": ids}})),
    )
}
