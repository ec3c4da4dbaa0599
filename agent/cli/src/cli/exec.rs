//! `holdfast exec`. The agent relays the connection to the runtime, with which this speaks as kubectl does.

use std::io::{self, IsTerminal, Read, Write};

use clap::{Arg, ArgMatches, Command};
use holdfast_core::server::route::Channels;
use holdfast_cri::spdy::{self, Frame, Stream};
use holdfast_host::http_client::explain;
use holdfast_server::reply::Body;
use holdfast_sys::terminal::{self, Raw};
use http::Request;
use http::header::{CONNECTION, UPGRADE};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::client::{self, Client};
use super::exit::{Exit, Outcome};
use super::logs::{choose, container_arg, flag};
use super::output::remark;

/// What fits in a request's address, once encoded.
const MAX_QUERY: usize = 60_000;

pub fn command() -> Command {
    Command::new("exec").about("Run a command in a container, and exit with its code").args([
        client::pod_arg(),
        Arg::new("COMMAND").required(true).num_args(1..).last(true).help("The program and its arguments"),
        container_arg("The container, if not the pod's default or first"),
        flag("stdin", "Pass the standard input on").short('i'),
        flag("tty", "Give the command a terminal").short('t'),
        flag("quiet", "Print only what the command does").short('q'),
        client::namespace_arg(),
        client::root_arg(),
    ])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let client = Client::new(matches);
    let is_quiet = matches.get_flag("quiet");
    let stdin = matches.get_flag("stdin");
    let tty = matches.get_flag("tty") && stdin && io::stdin().is_terminal();
    if matches.get_flag("tty") && !tty && !is_quiet {
        remark("holdfast: going on without a terminal: -t needs -i, and a terminal as the standard input");
    }
    let streams = Stream::all_for(Channels { stdin, stdout: true, stderr: !tty, tty });
    client::block_on(async {
        let chosen = choose(&client, matches, !is_quiet).await?;
        let channels = [("input", stdin), ("output", true), ("error", !tty), ("tty", tty)];
        let channels = channels.into_iter().filter(|it| it.1).map(|it| (it.0, "1"));
        let words = matches.get_many::<String>("COMMAND").into_iter().flatten().map(|it| ("command", it.as_str()));
        let target =
            [("pod", &*chosen.pod)].into_iter().chain(chosen.containers.first().map(|it| ("container", &**it)));
        let query = client::query(target.chain(channels).chain(words));
        if query.len() > MAX_QUERY {
            return Err("the command is too long; pass a script on the standard input, with -i".to_owned().into());
        }
        let request = Request::post(format!("/v1/exec?{query}"))
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, spdy::UPGRADE)
            .header("X-Stream-Protocol-Version", spdy::PROTOCOL);
        let response = client.send(request.body(Body::default()).map_err(|error| explain(&error))?).await?;
        let connection = hyper::upgrade::on(response).await.map_err(client::lost)?;
        let (from, to) = tokio::io::split(TokioIo::new(connection));
        match converse(from, to, &streams).await {
            Ok(Ok(outcome)) => Ok(Exit::Passed(spdy::exit_code(&outcome).map_err(anyhow::Error::from)?)),
            Ok(Err(signal)) => Ok(Exit::Passed(128 + signal as u8)),
            Err(error) => Err(format!("the command's streams broke: {error}").into()),
        }
    })
}

/// Returns what the runtime says of the command's end, or the signal that ended this first.
async fn converse(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    streams: &[Stream],
) -> io::Result<Result<Vec<u8>, i32>> {
    spdy::open(&mut from, &mut to, streams).await?;
    let (frames, mut queue) = mpsc::channel(4);
    let is_tty = streams.contains(&Stream::Resize);
    let _raw = is_tty.then(Raw::enter).transpose()?;
    if is_tty {
        let mut resized = signal(SignalKind::window_change())?;
        let frames = frames.clone();
        tokio::spawn(async move {
            while let Ok((width, height)) = terminal::size() {
                let _ = frames
                    .send(Stream::Resize.data(format!(r#"{{"Width":{width},"Height":{height}}}"#).as_bytes()))
                    .await;
                resized.recv().await;
            }
        });
    }
    if streams.contains(&Stream::Stdin) {
        std::thread::Builder::new().spawn(move || pass_input(&frames))?;
    }
    // A command may end without reading its input, so only the other direction decides the outcome.
    let send = async {
        while let Some(frame) = queue.recv().await
            && to.write_all(&frame).await.is_ok()
        {}
        std::future::pending().await
    };
    tokio::select! {
        outcome = pass_output(from) => outcome,
        never = send => never,
        // The terminal must get its modes back.
        signal = ending(), if is_tty => signal.map(Err),
    }
}

async fn ending() -> io::Result<i32> {
    let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()];
    let mut terminate = signal(kinds[0])?;
    let mut interrupt = signal(kinds[1])?;
    let mut hangup = signal(kinds[2])?;
    let kind = tokio::select! {
        _ = terminate.recv() => kinds[0],
        _ = interrupt.recv() => kinds[1],
        _ = hangup.recv() => kinds[2],
    };
    Ok(kind.as_raw_value())
}

fn pass_input(frames: &mpsc::Sender<Vec<u8>>) {
    let mut buffer = vec![0; 32 << 10];
    loop {
        match io::stdin().read(&mut buffer) {
            Ok(count @ 1..) if frames.blocking_send(Stream::Stdin.data(&buffer[..count])).is_ok() => {}
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            _ => return drop(frames.blocking_send(Stream::Stdin.close())),
        }
    }
}

async fn pass_output(mut from: impl AsyncRead + Unpin) -> io::Result<Result<Vec<u8>, i32>> {
    let mut outcome = Vec::new();
    while let Ok((frame, bytes)) = spdy::read(&mut from).await {
        let written = match frame {
            Frame::Data(Stream::Stdout) => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
            Frame::Data(Stream::Stderr) => io::stderr().write_all(&bytes),
            // The runtime writes the outcome last, in one piece.
            Frame::Data(Stream::Error) if !bytes.is_empty() => {
                outcome = bytes;
                break;
            }
            _ => Ok(()),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(Err(nix::libc::SIGPIPE)),
            other => other?,
        }
    }
    Ok(Ok(outcome))
}
