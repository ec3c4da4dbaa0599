//! `holdfast apply`, and what `delete` shares with it.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use holdfast_core::local::item::Id;
use holdfast_daemon::control::MAX_BODY;
use holdfast_daemon::control::apply::{Order, Receipt};
use holdfast_formats::document;
use holdfast_host::layout::file_name;
use holdfast_host::text::safe;
use holdfast_sys::file::{children, read_bounded};
use http::Method;
use serde_json::Value;

use super::client::{self, Client};
use super::exit::{Exit, Outcome};
use super::logs::flag;
use super::output::{self, Table, Tone};

pub fn shared_args() -> [Arg; 5] {
    let files = Arg::new("filename").short('f').long("filename").value_name("FILE").action(ArgAction::Append);
    [
        files.value_parser(value_parser!(PathBuf)).help("A manifest, a folder of them, or - for the standard input"),
        flag("dry-run", "Check, and change nothing"),
        client::namespace_arg().help("The namespace of objects that name none"),
        output::format_arg(),
        client::root_arg(),
    ]
}

pub fn command() -> Command {
    Command::new("apply")
        .about("Run local pods, with their ConfigMaps, Secrets and claims")
        .args(shared_args())
        .arg(flag("list", "List what has been applied").conflicts_with_all(["filename", "dry-run", "namespace"]))
        .mut_arg("filename", |it| it.required_unless_present("list"))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    if !matches.get_flag("list") {
        return send(matches, "/v1/local/apply", Order::default());
    }
    let all: Vec<Id> = client::block_on(Client::new(matches).get("/v1/local"))?;
    let mut table = Table::new(&["KIND", "NAMESPACE", "NAME"]);
    all.iter().for_each(|it| table.row(&[&it.kind.word(), &it.namespace, &it.name].map(|it| (Tone::Plain, &**it))));
    if output::wants_json(matches) { output::print_json(&all) } else { output::print(&table.render()) }?;
    Ok(Exit::Well)
}

/// Completes the order from [`shared_args`], and prints what came of it.
pub fn send(matches: &ArgMatches, path: &str, mut order: Order) -> Outcome {
    (order.namespace, order.dry_run) = (matches.get_one::<String>("namespace").cloned(), matches.get_flag("dry-run"));
    let mut room = MAX_BODY;
    for given in matches.get_many::<PathBuf>("filename").into_iter().flatten() {
        for file in files(given)? {
            order.manifests.extend(manifests(&file, &mut room)?);
        }
    }
    let body = serde_json::to_vec(&order).ok().filter(|it| it.len() <= MAX_BODY).ok_or_else(too_much)?;
    let receipt: Receipt = client::block_on(Client::new(matches).call(Method::POST, path, body))?;
    receipt.warnings.iter().for_each(|it| output::remark(&format!("holdfast: warning: {it}")));
    let dry = if order.dry_run { " (dry run)" } else { "" };
    let lines = receipt.objects.iter().map(|it| safe(&format!("{} {}{dry}", it.id, it.result)) + "\n");
    if output::wants_json(matches) { output::print_json(&receipt) } else { output::print(&lines.collect::<String>()) }?;
    Ok(Exit::Well)
}

fn too_much() -> String {
    format!("one command takes at most {} MiB of manifests", MAX_BODY >> 20)
}

/// Of a folder, those that kubectl would take, but for the hidden ones that some systems leave on a USB stick.
pub fn files(given: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !given.is_dir() {
        return Ok(vec![given.into()]);
    }
    let mut all = children(given)?;
    let is_manifest =
        |name: &str| !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|it| name.ends_with(it));
    all.retain(|it| is_manifest(&file_name(it).to_lowercase()) && !it.is_dir());
    all.sort();
    if all.is_empty() { Err(anyhow!("{}: holds no .yaml, .yml or .json file", given.display())) } else { Ok(all) }
}

/// A file, or the standard input for `-`.
pub fn read(file: &Path) -> std::io::Result<Vec<u8>> {
    if file != "-" {
        return read_bounded(file, document::MAX_BYTES);
    }
    let mut bytes = Vec::new();
    std::io::stdin().take(document::MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Each with where it was read. The file's size comes off `room`.
fn manifests(file: &Path, room: &mut usize) -> anyhow::Result<Vec<(String, Value)>> {
    let name = if file == "-" { "the standard input".into() } else { file.display().to_string() };
    let bytes = read(file)?;
    *room = room.checked_sub(bytes.len()).ok_or_else(too_much).map_err(anyhow::Error::msg)?;
    let documents = document::read(&bytes).map_err(|error| anyhow!("{name}: {error}"))?;
    let several = documents.len() > 1;
    let place = |index: usize| if several { format!("{name}: document {}", index + 1) } else { name.clone() };
    match documents.is_empty() {
        true => Err(anyhow!("{name}: it holds no document")),
        false => Ok(documents.into_iter().enumerate().map(|(index, it)| (place(index), it)).collect()),
    }
}
