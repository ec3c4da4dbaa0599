//! `holdfast check`: judges files by the code that the agent runs, with no runtime, cluster or plugin.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use holdfast_core::local::item::{Content, Id};
use holdfast_core::model::Origin;
use holdfast_core::pod::manifest::{self, Host};
use holdfast_core::settings;
use holdfast_core::volume::declared::Declaration;
use holdfast_formats::document;
use serde_json::Value;

use super::apply;

#[derive(Default)]
struct Findings {
    errors: Vec<String>,
    warnings: Vec<String>,
}

pub fn command() -> Command {
    let switch = |name: &'static str, help| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
    let files = Arg::new("FILE").required(true).num_args(1..).value_parser(value_parser!(PathBuf));
    Command::new("check").about("Read manifests, CNI configurations and settings files as the agent would").args([
        switch("static", "Judge pods as static pods"),
        switch("standalone", "The same, for a node with no cluster"),
        files.help("A file, a folder of manifests, or - for the standard input"),
    ])
}

pub fn run(matches: &ArgMatches) -> ExitCode {
    let standalone = matches.get_flag("standalone");
    let as_static = (standalone || matches.get_flag("static")).then_some(Host { node: "node", standalone });
    let given = matches.get_many::<PathBuf>("FILE").into_iter().flatten();
    let judged = given.flat_map(|path| match apply::files(path) {
        Ok(files) => Vec::from_iter(files.into_iter().map(|file| (judge(&file, as_static), file))),
        Err(why) => vec![(Findings { errors: vec![why.to_string()], ..Findings::default() }, path.clone())],
    });
    let mut code = ExitCode::SUCCESS;
    for (Findings { errors, warnings }, file) in judged {
        let name = file.display();
        for (kind, message) in warnings.iter().map(|it| ("warning", it)).chain(errors.iter().map(|it| ("error", it))) {
            let message = message.strip_prefix(&format!("{name}: ")).unwrap_or(message).replace(char::is_control, " ");
            let _ = writeln!(std::io::stderr(), "{name}: {kind}: {message}");
        }
        match errors.is_empty() {
            true => drop(writeln!(std::io::stdout(), "{name}: ok")),
            false => code = ExitCode::FAILURE,
        }
    }
    code
}

impl Findings {
    fn add(&mut self, place: &str, outcome: Result<Vec<String>, impl ToString>) {
        match outcome {
            Ok(warnings) => self.warnings.extend(warnings.iter().map(|it| format!("{place}{it}"))),
            Err(error) => self.errors.push(format!("{place}{}", error.to_string())),
        }
    }
}

/// With `as_static`, pods are judged as that node's static pods.
fn judge(file: &Path, as_static: Option<Host<'_>>) -> Findings {
    let mut findings = Findings::default();
    let bytes = match apply::read(file) {
        Ok(bytes) => bytes,
        Err(error) => return Findings { errors: vec![error.to_string()], ..findings },
    };
    let documents = document::read(&bytes);
    if is_network(file, documents.as_deref().ok()) {
        findings.add("", holdfast_cni::judge(file, &bytes));
        return findings;
    }
    if is_own_settings(file, documents.as_deref().ok()) {
        let own = Some(settings::File { path: file.into(), bytes });
        findings.add("", settings::resolve(&settings::Sources { own, ..Default::default() }).map(|_| Vec::new()));
        return findings;
    }
    let documents = match documents {
        Ok(documents) if documents.is_empty() => Err("it holds no document".to_owned()),
        other => other.map_err(|error| error.to_string()),
    };
    let documents = documents.inspect_err(|why| findings.errors.push(why.clone())).unwrap_or_default();
    let several = documents.len() > 1;
    for (index, document) in documents.into_iter().enumerate() {
        let place = if several { format!("document {}: ", index + 1) } else { String::new() };
        if document["kind"] == "KubeletConfiguration" {
            findings.add(&place, settings::judge(&document));
            continue;
        }
        if let Some(declaration) = Declaration::read(&document).filter(|_| as_static.is_some_and(|it| it.standalone)) {
            findings.add(&place, declaration.map(|_| Vec::new()));
            continue;
        }
        if as_static.is_none() && document["kind"].as_str().is_some_and(|kind| kind != "Pod") {
            let item = Id::of(&document, None).and_then(|id| Content::read(&id, id.tidy(document), "", ""));
            findings.add(&place, item.map(|_| Vec::new()));
            continue;
        }
        let refusals = match as_static {
            Some(host) => manifest::as_static(document, Origin::File, host).map(|it| it.pod.refusals.clone()),
            None => manifest::as_from_api(document).map(|pod| pod.refusals),
        };
        findings
            .errors
            .extend(refusals.unwrap_or_else(|why| vec![why.to_string()]).iter().map(|it| format!("{place}{it}")));
    }
    findings
}

/// It has no `kind`, so it is known by its usual name, or else by its sections.
fn is_own_settings(file: &Path, documents: Option<&[Value]>) -> bool {
    let keys = || documents.into_iter().flatten().filter_map(Value::as_object).flat_map(|it| it.keys());
    let has_section = keys().any(|key| settings::Own::SECTIONS.iter().any(|it| it.eq_ignore_ascii_case(key)));
    let is_named = file.file_name() == Path::new(settings::OWN_FILE).file_name();
    keys().all(|key| key != "kind" && key != "apiVersion") && (is_named || has_section)
}

/// By its content, since a kubelet drop-in ends in `.conf` too; by its name where that says nothing.
fn is_network(file: &Path, documents: Option<&[Value]>) -> bool {
    let has = |keys: &[&str]| documents.into_iter().flatten().any(|it| keys.iter().any(|key| it.get(key).is_some()));
    let named = file.extension().is_some_and(|it| it == "conf" || it == "conflist");
    !has(&["kind", "apiVersion"]) && (named || has(&["cniVersion", "cniVersions", "plugins", "type"]))
}
