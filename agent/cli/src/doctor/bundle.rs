//! The support archive. It holds only what is named here, and all of that passes through the redactor.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::anyhow;
use flate2::Compression;
use flate2::write::GzEncoder;
use holdfast_core::host::{defaults, redact};
use holdfast_host::layout::file_name;
use holdfast_host::program::{self, Command};
use holdfast_sys::file::At;
use holdfast_sys::mount::Table;
use serde_json::{Value, json};

use super::{Check, Host, PATIENCE, network, secrets};

/// The agent's reports that go in, each the name of a route.
pub const REPORTS: [&str; 5] = ["status", "pods", "volumes", "plugins", "events"];
const HOST_FILES: [&str; 7] = [
    "/etc/os-release",
    "/proc/version",
    "/proc/uptime",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/swaps",
    "/proc/cgroups",
];
/// The newest line comes first, so that the bound on a program's output costs the oldest.
const PROGRAMS: [(&str, &str); 4] = [
    ("journal.txt", "journalctl --unit=holdfast.service --lines=5000 --reverse --output=short-iso --no-pager"),
    ("addresses.txt", "ip address"),
    ("routes.txt", "ip route show table all"),
    ("disks.txt", "df --local --print-type"),
];

/// Returns what is missing from the archive, or could not be searched for. A file that is there is never replaced.
pub async fn write(
    path: &Path,
    subject: &Host,
    checks: &[Check],
    reports: Vec<(&str, Value)>,
) -> anyhow::Result<Vec<String>> {
    let pods = reports.iter().find(|it| it.0 == "pods").map(|it| &it.1);
    let (redactor, mut notes) = secrets::gather(subject, pods).await;
    let flags = defaults::without_flag(&subject.flags, "--manifest-url-header");
    let mut documents = vec![
        ("doctor.json".to_owned(), json!(checks)),
        (
            "settings.json".into(),
            json!({"version": env!("CARGO_PKG_VERSION"), "flags": flags, "configuration": subject.settings.effective}),
        ),
    ];
    let absent: Vec<&str> = REPORTS.into_iter().filter(|name| reports.iter().all(|it| it.0 != *name)).collect();
    if !absent.is_empty() {
        notes.push(format!("The agent gave no report of: {}.", absent.join(", ")));
    }
    documents.extend(reports.into_iter().map(|(name, report)| (format!("{name}.json"), report)));
    for file in network::files(&network::layout(&subject.settings, subject.runtime_info.as_ref().ok())) {
        let mut content = network::content(&file);
        redact::network(&mut content);
        documents.push((format!("cni/{}", file_name(&file)), content));
    }

    let host = HOST_FILES.map(|it| format!("== {it}\n{}", std::fs::read_to_string(it).unwrap_or_default()));
    // A mount's source and options may hold a password.
    let mounts =
        Table::read().unwrap_or_default().0.into_iter().map(|it| format!("{} {}\n", it.filesystem, it.point.display()));
    let mut texts = vec![("host.txt", host.concat()), ("mounts.txt", mounts.collect())];
    for (name, line) in PROGRAMS {
        let (program, arguments) = line.split_once(' ').unwrap_or_default();
        match program::check(Command::new(program).args(arguments.split(' ')), PATIENCE * 3, &[]).await {
            // A line that the bound has cut may end in the middle of a secret.
            Ok((_, text)) => texts.push((name, text.trim_end_matches(|it| it != '\n').into())),
            Err(why) => notes.push(format!("There is no {name}: {}", redactor.text(&why.to_string()))),
        }
    }
    texts.push(("notes.txt", notes.join("\n")));

    let documents = documents.into_iter().map(|(name, mut document)| {
        redactor.document(&mut document);
        (name, format!("{document:#}\n"))
    });
    let texts =
        texts.into_iter().map(|(name, text)| (name.into(), text.lines().map(|it| redactor.text(it) + "\n").collect()));
    pack(path, documents.chain(texts).collect()).map_err(|error| anyhow!("cannot write the archive {error}"))?;
    Ok(notes)
}

fn pack(path: &Path, files: Vec<(String, String)>) -> io::Result<()> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().try_into().unwrap_or(0));
        archive.append_data(&mut header, format!("holdfast-support/{name}"), text.as_bytes()).at(path)?;
    }
    let mut zipped = GzEncoder::new(Vec::new(), Compression::default());
    zipped.write_all(&archive.into_inner()?)?;
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path).at(path)?;
    // The next step may be to pull out the stick that it is on.
    let written = zipped.finish().and_then(|bytes| file.write_all(&bytes)).and_then(|()| file.sync_all());
    written.inspect_err(|_| drop(std::fs::remove_file(path))).at(path)
}
