//! What keeps a part from being turned on: a rival that is there already, or a missing program.

use holdfast_core::host::setup::{Obstacles, Part};
use holdfast_core::settings::Settings;
use holdfast_edge::storage;
use holdfast_host::process;

use super::runtime::Containerd;
use crate::doctor::network::foreign_files;

/// By the names of their processes, in the host's network. Services need none, as the agent itself steps aside.
const RIVALS: [(Part, &str); 3] =
    [(Part::Dns, "node-cache"), (Part::LocalApi, "yurthub"), (Part::LocalApi, "lite-apiserver")];

pub async fn find(settings: &Settings, containerd: Option<&Containerd>) -> Obstacles {
    let mut found = Obstacles::new();
    let mut layout = holdfast_network::layout_from(&settings.own.cni, None);
    if let Some(folder) = containerd.and_then(Containerd::network_folder) {
        layout.conf_dir = folder.into();
    }
    found.extend(foreign_files(&layout).first().map(|it| (Part::Network, format!("left to {}", it.display()))));
    let program = storage::program();
    found.extend((!program.exists()).then(|| (Part::Storage, format!("there is no {}", program.display()))));
    let against_shim = match containerd {
        Some(containerd) => super::shim::obstacle().or(containerd.against_shim().await),
        None => Some("it needs the host's containerd".into()),
    };
    found.extend(against_shim.map(|it| (Part::Shim, it)));
    for (name, folder) in process::all() {
        let rival = RIVALS.iter().find(|it| it.1 == name && process::shares(&folder, "net"));
        found.extend(rival.map(|it| (it.0, format!("left to {name}"))));
        let line = || std::fs::read_to_string(folder.join("cmdline")).unwrap_or_default();
        if name == storage::PROGRAM && is_rival_driver(&line()) {
            found.insert(Part::Storage, format!("left to the {name} that runs already"));
        }
    }
    found
}

/// The same program may be another driver's registrar, or the agent's own child.
fn is_rival_driver(command_line: &str) -> bool {
    let has = |word| command_line.split('\0').any(|it| it == word);
    has("driver") && !has(storage::ATTENDED)
}
