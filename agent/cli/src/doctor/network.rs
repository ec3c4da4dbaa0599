//! The pods' network: its configuration and its plugins, read and not run.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use holdfast_cni::Layout;
use holdfast_cni::built_in::Standing;
use holdfast_core::host::findings::{Finding, Verdict, failure, ok, warning};
use holdfast_core::settings::Settings;
use holdfast_formats::document;
use holdfast_host::layout::file_name;
use holdfast_sys::file::{children, read_bounded};
use serde_json::Value;

use super::runtime::RuntimeInfo;

pub fn layout(settings: &Settings, runtime_info: Option<&RuntimeInfo>) -> Layout {
    runtime_info.map_or_else(|| holdfast_network::layout_from(&settings.own.cni, None), |it| it.networks.clone())
}

/// The files that the runtime would consider, in its order.
pub fn files(layout: &Layout) -> Vec<PathBuf> {
    let mut all = children(&layout.conf_dir).unwrap_or_default();
    all.retain(|it| it.is_file() && it.extension().is_some_and(|it| it == "conf" || it == "conflist" || it == "json"));
    all
}

/// Those that holdfast has not written.
pub fn foreign_files(layout: &Layout) -> Vec<PathBuf> {
    files(layout).into_iter().filter(|it| !holdfast_cni::OWN_LISTS.contains(&file_name(it))).collect()
}

/// Null where it cannot be read.
pub fn content(file: &Path) -> Value {
    let documents = read_bounded(file, document::MAX_BYTES).ok().and_then(|it| document::read(&it).ok());
    documents.and_then(|it| it.into_iter().next()).unwrap_or_default()
}

pub fn judge(settings: &Settings, runtime_info: Option<&RuntimeInfo>, status: Option<&Value>) -> Vec<Finding> {
    let layout = layout(settings, runtime_info);
    let cni = &settings.own.cni;
    let own = foreign_files(&layout);
    let chosen = own.iter().find(|it| layout.network.as_deref().is_none_or(|name| content(it)["name"] == name));
    let standing = Standing::of(cni.built_in, settings.kubeconfig.is_none()).filter(|_| cni.managed);
    let is_built_in = standing.is_some_and(|it| it == Standing::Always || (own.is_empty() && layout.network.is_none()));
    let mut found = match chosen {
        _ if is_built_in => vec![ok("the built-in network")],
        Some(file) => chain(file, &layout, cni.managed && status.is_none()),
        None => {
            let name = layout.network.as_ref().map_or(String::new(), |it| format!(" named {it}"));
            let fix = "install a network plugin, or run `holdfast setup`, which sets cni.builtIn";
            vec![failure(&format!("there is no network{name} in {}", layout.conf_dir.display()), fix)]
        }
    };
    // Only a running agent has run the plugins, and has given the runtime a list that it can read.
    if let Some(status) = status.filter(|_| found.iter().all(|it| it.verdict != Verdict::Failure)) {
        let trouble = status["network"]["problem"]
            .as_str()
            .map(String::from)
            .or_else(|| Some(runtime_info?.condition("NetworkReady").err()?.to_string()));
        found.extend(
            trouble.map(|why| failure(&why, "mend the file or the plugin that it names; the agent notices by itself")),
        );
    }
    found
}

/// `may_be_supplied` where an agent has yet to add the bundled plugins that the host lacks.
fn chain(file: &Path, layout: &Layout, may_be_supplied: bool) -> Vec<Finding> {
    let bytes = read_bounded(file, document::MAX_BYTES).map_err(|error| error.to_string());
    let warnings = match bytes
        .and_then(|it| holdfast_cni::judge(file, &it).map_err(|error| format!("{}: {error}", file.display())))
    {
        Ok(warnings) => warnings,
        Err(why) => {
            return vec![failure(&why, "mend or remove the file; `holdfast check FILE` judges it")];
        }
    };
    let list = content(file);
    let plugins = list["plugins"].as_array().map_or(std::slice::from_ref(&list), Vec::as_slice);
    let programs: Vec<&str> =
        plugins.iter().flat_map(|it| [&it["type"], &it["ipam"]["type"]]).filter_map(Value::as_str).collect();
    let runs = |it: PathBuf| it.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let folders = layout.bin_dirs.iter().map(|it| it.display().to_string()).collect::<Vec<_>>().join(" or ");
    let mut found = Vec::new();
    for program in programs.iter().filter(|name| !layout.bin_dirs.iter().any(|it| runs(it.join(name)))) {
        let finding = format!("{} needs the plugin {program}, which is not in {folders}", file.display());
        found.push(match may_be_supplied {
            true => warning(&finding, "start the agent, which supplies it if it is bundled; if not, install it there"),
            false => failure(&finding, "install it there, and make it executable"),
        });
    }
    if found.is_empty() {
        found.push(ok(&format!("{}, with {}", file.display(), programs.join(", "))));
    }
    found.extend(warnings.iter().map(|it| warning(it, &format!("edit {}", file.display()))));
    found
}
