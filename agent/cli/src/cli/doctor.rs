//! `holdfast doctor`.

use std::path::PathBuf;

use anyhow::anyhow;
use clap::{Arg, ArgMatches, Command, value_parser};
use holdfast_core::host::findings::Verdict;
use holdfast_host::text::safe;
use serde_json::{Value, json};

use super::client::{Client, block_on, root_arg};
use super::exit::{Exit, Failure, Outcome};
use super::host::{flags_arg, given_flags, need_root, service_flags};
use super::output::{Table, Tone, format_arg, print, print_json, wants_json};
use crate::doctor::{Check, Host, bundle, flags_of_agent};

pub fn command() -> Command {
    let bundle = Arg::new("bundle").long("bundle").value_name("FILE").num_args(0..=1).default_missing_value(".");
    Command::new("doctor")
        .about("Check the kernel, cgroups, runtime, network, disk, clock, certificates and readiness for an outage, and say how to fix each")
        .arg(
            bundle
                .value_parser(value_parser!(PathBuf))
                .help("Also write a support archive with no secrets, as this file or in this folder"),
        )
        .args([format_arg(), root_arg()])
        .arg(flags_arg().help("The agent's flags [default: the running agent's, or those in /etc/default/holdfast]"))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    need_root()?;
    let archive = matches.get_one::<PathBuf>("bundle").map(std::path::absolute).transpose();
    let archive =
        archive.map_err(|error| Failure(Exit::Usage, format!("--bundle: {error}")))?.map(|it| match it.is_dir() {
            true => it.join(format!("holdfast-support-{}.tar.gz", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"))),
            false => it,
        });
    block_on(async {
        let root = std::path::absolute(Client::new(matches).root).map_err(|error| error.to_string())?;
        let mut flags = service_flags();
        if let Some((flags, _)) = flags.as_mut().ok().filter(|_| matches.contains_id("root-dir")) {
            flags.push(format!("--root-dir={}", root.display()));
        }
        let flags = match given_flags(matches) {
            Some(given) => Ok(given),
            None => flags_of_agent(&root).await.map(|it| (it, "the running agent")).map_or(flags, Ok),
        };
        let subject = Host::inspect(flags, &root).await;
        let client = Client { root: subject.settings.root_dir.clone() };
        let status = client.get::<Value>("/v1/status").await.map_err(|it| anyhow!(it.1));
        let checks = subject.examine(&status).await;
        let mut report = json!({"checks": checks});
        if !wants_json(matches) {
            print(&render(&checks))?;
        }
        if let Some(path) = archive {
            let mut reports = Vec::new();
            for name in bundle::REPORTS.into_iter().filter(|_| status.is_ok()) {
                reports.extend(client.get::<Value>(&format!("/v1/{name}")).await.ok().map(|it| (name, it)));
            }
            let notes = bundle::write(&path, &subject, &checks, reports).await?;
            report["bundle"] = json!({"path": path.to_string_lossy(), "notes": notes});
            if !wants_json(matches) {
                let lines = notes.into_iter().chain([format!("Wrote {}", path.display())]);
                print(&lines.map(|it| safe(&it) + "\n").collect::<String>())?;
            }
        }
        if wants_json(matches) {
            print_json(&report)?;
        }
        Ok(Exit::well_if(checks.iter().all(|it| it.found.verdict != Verdict::Failure)))
    })
}

fn render(checks: &[Check]) -> String {
    let mut table = Table::default();
    for Check { area, found } in checks {
        let verdict = match found.verdict {
            Verdict::Ok => (Tone::Good, "ok"),
            Verdict::Warning => (Tone::Doubtful, "warn"),
            Verdict::Failure => (Tone::Bad, "FAIL"),
        };
        table.row(&[verdict, (Tone::Plain, area), (Tone::Plain, &found.finding)]);
        if !found.fix.is_empty() {
            table.row(&[(Tone::Plain, ""), (Tone::Plain, ""), (Tone::Strong, &format!("fix: {}", found.fix))]);
        }
    }
    table.render()
}
