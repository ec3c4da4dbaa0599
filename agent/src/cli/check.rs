//! `holdfast check`: judges files by the code that the agent runs, with no runtime, cluster or plugin.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use holdfast_core::model::Origin;
use holdfast_core::pod::manifest::{self, Host};
use holdfast_core::volume::declared::Declaration;
use holdfast_core::{document, settings};
use holdfast_sys::file::read_bounded;
use serde_json::Value;

#[derive(Default)]
struct Findings {
    errors: Vec<String>,
    warnings: Vec<String>,
}

/// With `as_static`, pods are judged as that node's static pods.
pub fn run<'a>(files: impl Iterator<Item = &'a PathBuf>, as_static: Option<Host<'_>>) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for file in files {
        let (Findings { errors, warnings }, name) = (judge(file, as_static), file.display());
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

fn judge(file: &Path, as_static: Option<Host<'_>>) -> Findings {
    let mut findings = Findings::default();
    let bytes = match read_bounded(file, document::MAX_BYTES) {
        Ok(bytes) => bytes,
        Err(error) => return Findings { errors: vec![error.to_string()], ..findings },
    };
    let documents = document::read(&bytes);
    if is_network(file, documents.as_deref().ok()) {
        findings.add("", holdfast_cni::judge(file, &bytes));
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
        let refusals = match as_static {
            Some(host) => manifest::as_static(document, Origin::File, host).map(|it| it.pod.refusals.clone()),
            None => manifest::as_from_api(document).map(|pod| pod.refusals),
        };
        findings.errors.extend(refusals.unwrap_or_else(|why| vec![why]).iter().map(|it| format!("{place}{it}")));
    }
    findings
}

/// By its content, since a kubelet drop-in ends in `.conf` too; by its name where that says nothing.
fn is_network(file: &Path, documents: Option<&[Value]>) -> bool {
    let has = |keys: &[&str]| documents.into_iter().flatten().any(|it| keys.iter().any(|key| it.get(key).is_some()));
    let named = file.extension().is_some_and(|it| it == "conf" || it == "conflist");
    !has(&["kind", "apiVersion"]) && (named || has(&["cniVersion", "cniVersions", "plugins", "type"]))
}
