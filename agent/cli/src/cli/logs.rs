//! `holdfast logs`.

use std::io::{ErrorKind, IsTerminal, Write};
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use holdfast_daemon::control::containers::Chosen;
use holdfast_formats::duration::parse as parse_duration;
use holdfast_host::http_client::explain;
use holdfast_host::text::safe;
use holdfast_server::reply::Body;
use http::Request;
use http_body_util::BodyExt;

use super::client::{self, Client};
use super::exit::{Exit, Failure, Outcome};
use super::output::{self};

/// A longer line is printed in pieces.
const MAX_LINE: usize = 1 << 20;

pub fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}

pub fn container_arg(help: &'static str) -> Arg {
    Arg::new("container").short('c').long("container").value_name("CONTAINER").help(help)
}

pub fn command() -> Command {
    let option = |name: &'static str, value, help| Arg::new(name).long(name).value_name(value).help(help);
    Command::new("logs").about("Print a container's log").args([
        client::pod_arg(),
        Arg::new("CONTAINER").conflicts_with("container").help("The same as -c"),
        container_arg("The container, if not the pod's default or first"),
        flag("all-containers", "Print each container's log").conflicts_with_all(["container", "CONTAINER"]),
        flag("follow", "Go on until the container ends").short('f'),
        flag("previous", "Print the log of the run before this one").short('p'),
        flag("timestamps", "Begin each line with its time"),
        flag("prefix", "Begin each line with its pod and container"),
        flag("raw", "Let control characters through to a terminal"),
        option("tail", "LINES", "Only the last lines; -1 is all")
            .allow_negative_numbers(true)
            .value_parser(value_parser!(i64).range(-1..)),
        option("since", "DURATION", "Only lines newer than this, such as 5m").value_parser(parse_duration),
        option("since-time", "TIME", "Only lines from this RFC 3339 time on").conflicts_with("since"),
        option("limit-bytes", "BYTES", "At most this much").value_parser(value_parser!(i64).range(0..)),
        client::namespace_arg(),
        client::root_arg(),
    ])
}

/// Settles which pod and container are meant. `announce` is whether to tell of a choice among several.
pub async fn choose(client: &Client, matches: &ArgMatches, announce: bool) -> Result<Chosen, Failure> {
    let named = ["container", "CONTAINER"].into_iter().find_map(|id| matches.try_get_one::<String>(id).ok()?);
    let container = client::query(named.map(|it| ("container", it.as_str())));
    let chosen: Chosen = client.get(&format!("/v1/containers?{}&{container}", client::pod_query(matches))).await?;
    if let [first, _, ..] = &chosen.containers[..]
        && announce
        && named.is_none()
    {
        output::remark(&format!("Defaulted container {first:?} out of: {}", chosen.containers.join(", ")));
    }
    Ok(chosen)
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let client = Client::new(matches);
    let wants_all = matches.get_flag("all-containers");
    let number = |id, least| matches.get_one::<i64>(id).filter(|it| **it >= least).map(ToString::to_string);
    let since = matches.get_one::<Duration>("since").filter(|it| !it.is_zero());
    let flags = ["follow", "previous", "timestamps"].map(|it| (it, matches.get_flag(it).then(|| "true".into())));
    let options = [
        ("tailLines", number("tail", 0)),
        ("limitBytes", number("limit-bytes", 1)),
        ("sinceSeconds", since.map(|it| it.as_secs_f64().ceil().to_string())),
        ("sinceTime", matches.get_one::<String>("since-time").cloned()),
    ];
    let options = client::query(flags.iter().chain(&options).filter_map(|(key, it)| Some((*key, it.as_deref()?))));
    client::block_on(async {
        let Chosen { pod, mut containers } = choose(&client, matches, !wants_all).await?;
        containers.truncate(if wants_all { usize::MAX } else { 1 });
        let copy_one = async |container: &String| {
            let path = format!("/v1/logs?{}&{options}", client::query([("pod", &*pod), ("container", container)]));
            let prefix = if matches.get_flag("prefix") { format!("[pod/{pod}/{container}] ") } else { String::new() };
            let is_guarded = std::io::stdout().is_terminal() && !matches.get_flag("raw");
            copy(&client, &path, Lines { prefix: safe(&prefix), is_guarded }).await
        };
        let mut outcomes = Vec::new();
        // Logs that do not end are read side by side, and others in turn.
        for group in containers.chunks(if matches.get_flag("follow") { usize::MAX } else { 1 }) {
            outcomes.extend(futures_util::future::join_all(group.iter().map(copy_one)).await);
        }
        outcomes.into_iter().collect::<Result<(), _>>().map(|()| Exit::Well)
    })
}

struct Lines {
    prefix: String,
    /// Whether control characters are shown, and not sent.
    is_guarded: bool,
}

impl Lines {
    fn render(&self, bytes: &[u8]) -> Vec<u8> {
        let mut page = Vec::new();
        for line in bytes.split_inclusive(|it| *it == b'\n') {
            page.extend(self.prefix.bytes());
            if self.is_guarded {
                let text = String::from_utf8_lossy(line);
                let cells: Vec<_> = text.trim_end_matches(['\r', '\n']).split('\t').map(safe).collect();
                page.extend(cells.join("\t").bytes().chain([b'\n']));
            } else {
                page.extend(line);
            }
        }
        page
    }
}

async fn copy(client: &Client, path: &str, lines: Lines) -> Result<(), Failure> {
    let request = Request::get(path).body(Body::default()).map_err(|error| explain(&error))?;
    let mut body = client.send(request).await?.into_body();
    let mut pending = Vec::new();
    loop {
        let frame = body.frame().await.transpose().map_err(client::lost)?;
        pending.extend(frame.iter().filter_map(|it| it.data_ref()).flatten());
        let whole = match frame {
            Some(_) if pending.len() < MAX_LINE => pending.iter().rposition(|it| *it == b'\n').map_or(0, |at| at + 1),
            _ => pending.len(),
        };
        let page = lines.render(pending.drain(..whole).as_slice());
        let mut out = std::io::stdout();
        match out.write_all(&page).and_then(|()| out.flush()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                return Err(format!("cannot write the output: {error}").into());
            }
            Ok(()) if frame.is_some() => {}
            _ => return Ok(()),
        }
    }
}
