//! `holdfast images import`. CRI has no call for this, so the archive goes through containerd's own `ctr`.

mod archive;

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use clap::{Arg, ArgMatches, Command, value_parser};
use holdfast_core::archive::Name;
use holdfast_core::pod::image::in_full;
use holdfast_daemon::control::images::{Destination, Imported};
use http::Method;
use serde::de::DeserializeOwned;

use super::client::{self, Client};
use super::exit::{Exit, Failure, Outcome};
use super::logs::flag;
use super::output::{self, Table, Tone};

/// The runtime then reports the image as pinned, which the kubelet and `crictl rmi --prune` respect too.
const PIN: &str = "io.cri-containerd.pinned=pinned";
const CALL_LIMIT: Duration = Duration::from_secs(120);
/// Enough for 20 GB from a stick that gives 1 MB a second.
const IMPORT_LIMIT: Duration = Duration::from_secs(6 * 3600);

pub fn command() -> Command {
    let import = Command::new("import").about("Load images from archives, and keep them from being collected").args([
        Arg::new("FILE")
            .required(true)
            .num_args(1..)
            .value_parser(value_parser!(PathBuf))
            .help("An OCI archive or one from `docker save`, plain or gzipped"),
        Arg::new("name")
            .long("name")
            .value_name("IMAGE")
            .value_parser(in_full)
            .help("For an archive that names no image"),
        flag("quiet", "Show no progress").short('q'),
        output::format_arg(),
        client::root_arg(),
    ]);
    Command::new("images").about("Load images with no registry").subcommand_required(true).subcommand(import)
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let Some((_, matches)) = matches.subcommand() else { return Ok(Exit::Usage) };
    let client = Client::new(matches);
    let mut all = Vec::new();
    let name = matches.get_one::<String>("name");
    let is_quiet = matches.get_flag("quiet");
    let outcome = matches.get_many::<PathBuf>("FILE").into_iter().flatten().try_for_each(|file| {
        let imported = import(&client, file, name, is_quiet);
        imported
            .map(|it| all.extend(it))
            .map_err(|Failure(exit, why)| Failure(exit, format!("{}: {why}", file.display())))
    });
    let mut table = Table::new(&["IMPORTED", "ID", "SIZE"]);
    for Imported { name, id, bytes } in &all {
        let id: String = id.trim_start_matches("sha256:").chars().take(12).collect();
        table.row(&[name, &id, &archive::mebibytes(*bytes)].map(|it| (Tone::Plain, &**it)));
    }
    if !all.is_empty() {
        if output::wants_json(matches) { output::print_json(&all) } else { output::print(&table.render()) }?;
    }
    outcome.map(|()| Exit::Well)
}

fn tell<T: DeserializeOwned>(client: &Client, step: &str, names: &[Name]) -> Result<T, Failure> {
    let body = serde_json::Value::from_iter(names.iter().map(|it| it.full.as_str())).to_string();
    client::block_on(client.call(Method::POST, &format!("/v1/images/{step}"), body.into()))
}

fn import(client: &Client, file: &Path, given: Option<&String>, is_quiet: bool) -> Result<Vec<Imported>, Failure> {
    let names = match (archive::names(file, is_quiet)?, given) {
        (names, None) if names.is_empty() => Err(anyhow!("it names no image; give it a name with --name")),
        (names, None) => Ok(names),
        (names, Some(name)) => match names.first() {
            Some(own) => Err(anyhow!("it names its image {}, so it takes no --name", own.full)),
            None => Ok(vec![Name { stored: name.clone(), full: name.clone() }]),
        },
    }?;
    let place: Destination = tell(client, "begin", &names)?;
    if let Err(why) = load(&place, file, &names, given, is_quiet) {
        let _ = tell::<()>(client, "abandon", &names);
        return Err(why.into());
    }
    if !is_quiet {
        output::remark("syncing to the disk");
    }
    let imported = tell(client, "finish", &names)?;
    // Only now, since the runtime sets labels of its own on an image that it has just heard of.
    names.iter().try_for_each(|it| ctr(&place, &["images", "label", &it.full, PIN], None))?;
    Ok(imported)
}

fn load(
    place: &Destination,
    file: &Path,
    names: &[Name],
    given: Option<&String>,
    is_quiet: bool,
) -> anyhow::Result<()> {
    let options = [("--snapshotter", place.snapshotter.as_ref()), ("--index-name", given)];
    let options = options.into_iter().filter_map(|(flag, value)| Some([flag, value?.as_str()])).flatten();
    let words: Vec<&str> = ["images", "import"].into_iter().chain(options).chain(["-"]).collect();
    ctr(place, &words, Some(&mut archive::open(file, "loading", is_quiet)?))?;
    let mut short = names.iter().filter(|it| it.stored != it.full);
    short.try_for_each(|it| ctr(place, &["images", "tag", "--force", "--", &it.stored, &it.full], None))
}

fn ctr(place: &Destination, words: &[&str], input: Option<&mut dyn Read>) -> anyhow::Result<()> {
    let mut command = holdfast_cri::ctr(place.socket.as_ref());
    command.args(words);
    let limit = if input.is_some() { IMPORT_LIMIT } else { CALL_LIMIT };
    let done = holdfast_sys::program::run(&mut command, input, limit)
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => format!("{error}; it comes with containerd"),
            ErrorKind::TimedOut => error.to_string(),
            _ => format!("cannot read it: {error}"),
        })
        .map_err(anyhow::Error::msg)?;
    let said = String::from_utf8_lossy(&done.stderr);
    match done.status.success() {
        true => Ok(()),
        false => {
            Err(anyhow!("containerd did not take it: {}", said.lines().last().unwrap_or(&done.status.to_string())))
        }
    }
}
