//! `containerd-shim-holdfast-v2`: one process for many pods, under containerd. See `docs/reference/shim.md`.

mod aside;
mod bundle;
mod cgroup;
mod container;
mod error;
mod events;
mod flags;
mod group;
mod holder;
mod metrics;
mod oom;
mod process;
mod pump;
mod reaper;
mod rootfs;
mod runtime;
mod server;
mod service;
mod stock;
mod streams;

use std::io::Write;
use std::process::ExitCode;

use containerd_shim_protos::api::DeleteResponse;
use containerd_shim_protos::protobuf::Message;
use holdfast_formats::shim::PROGRAM;

use self::bundle::Bundle;
use self::error::Result;
use self::flags::{Action, Flags};
use self::reaper::Exit;

/// containerd takes both streams for the answer, so nothing else is printed on success.
fn answer(bytes: &[u8]) -> Result<()> {
    Ok(std::io::stdout().write_all(bytes).and_then(|()| std::io::stdout().flush())?)
}

/// containerd calls this after each task, and for each task of a shim that has died.
fn clean_up(flags: &Flags, bundle: &Bundle) -> Result<()> {
    let pid = bundle.pid().unwrap_or_default();
    if let Some(runtime) = runtime::Runtime::recorded_in(bundle, &flags.namespace) {
        let _ = runtime.forced_removal(&flags.id).status();
    }
    rootfs::unmount(&bundle.rootfs())?;
    let Exit { status, at } = Exit::killed();
    let response = DeleteResponse { pid, exit_status: status, exited_at: Some(at.into()).into(), ..Default::default() };
    answer(&response.write_to_bytes()?)
}

/// Answers with the address of the task's shim. A pod's containers all go where their sandbox has gone.
fn start(flags: &Flags, bundle: &Bundle) -> Result<()> {
    let spec = bundle.spec()?;
    let address = match spec.sandbox() {
        Some(sandbox) if sandbox != flags.id => bundle.beside(sandbox).address().ok(),
        Some(_) if stock::is_spared(&spec) => Some(group::admit(flags, bundle, spec.is_apart())?),
        _ => None,
    };
    let address = address.ok_or_else(stock::hand_over)?;
    bundle.note_address(&address)?;
    answer(address.as_bytes())
}

fn run(flags: &Flags) -> Result<()> {
    let bundle = || Ok::<_, error::Error>(Bundle(flags.bundle.clone().map_or_else(std::env::current_dir, Ok)?));
    match flags.action {
        Action::Serve => server::run(flags),
        Action::Version => answer(format!("{PROGRAM} {}\n", env!("CARGO_PKG_VERSION")).as_bytes()),
        Action::Start => start(flags, &bundle()?),
        Action::Delete if bundle()?.address().is_ok() => clean_up(flags, &bundle()?),
        Action::Delete | Action::Other => Err(stock::hand_over()),
    }
}

fn main() -> ExitCode {
    match run(&Flags::read(std::env::args_os().skip(1))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            let _ = writeln!(std::io::stderr(), "{PROGRAM}: {why}");
            ExitCode::FAILURE
        }
    }
}
