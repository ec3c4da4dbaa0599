//! What the host must be, and have, before anything starts.

use std::fs::File;
use std::path::Path;

use holdfast_core::settings::Settings;
use holdfast_host::layout::{CONTAINER_LOGS, Layout};
use holdfast_sys::file::{At, make_folder, make_folder_durably};
use nix::fcntl::{Flock, FlockArg};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};

use crate::Error;

/// What `protectKernelDefaults` holds the kernel to. The agent never sets them itself.
const KERNEL_DEFAULTS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

pub fn name(settings: &Settings) -> Result<String, Error> {
    let own = || nix::unistd::gethostname().map(|name| name.to_string_lossy().trim().to_lowercase());
    let name = settings.hostname_override.clone().map_or_else(own, Ok).map_err(Error::NoHostName)?;
    match holdfast_formats::names::is_subdomain(&name) {
        true => Ok(name),
        false => Err(Error::BadName(name)),
    }
}

/// What about the kernel keeps the agent from starting, each with its fix.
pub fn objections(settings: &Settings) -> Vec<(String, String)> {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let mut all = Vec::new();
    if settings.fail_swap_on && read("/proc/swaps").lines().count() > 1 {
        all.push(("swap is on".into(), "turn it off, or set failSwapOn to false".into()));
    }
    for (name, expected) in KERNEL_DEFAULTS.into_iter().filter(|_| settings.protect_kernel_defaults) {
        let found = read(&format!("/proc/sys/{name}"));
        if found.trim() != expected {
            let why = format!("protectKernelDefaults: sysctl {name} is {:?}, and must be {expected}", found.trim());
            all.push((why, format!("run `sysctl {name}={expected}`, and put that under /etc/sysctl.d")));
        }
    }
    all
}

/// Checks the host and makes the agent's folders. The lock that it returns keeps a second agent out.
pub fn prepare(settings: &Settings, layout: &Layout) -> Result<Flock<File>, Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    if let Some((why, fix)) = objections(settings).first() {
        return Err(Error::UnfitHost(why.to_string(), fix.to_string()));
    }
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", settings.oom_score_adj.to_string()) {
        tracing::warn!("oomScoreAdj: cannot set it to {}: {error}", settings.oom_score_adj);
    }
    // A service starts with 1,024, which callers of the server could use up.
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let wanted = settings.max_open_files.max(soft);
        let _ = setrlimit(Resource::RLIMIT_NOFILE, wanted, wanted.max(hard))
            .or_else(|_| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    }
    // Pods must be able to enter the folders made for their volumes, whatever the service's umask.
    umask(Mode::from_bits_truncate(0o022));
    folders(layout).map_err(Error::from)
}

fn folders(layout: &Layout) -> std::io::Result<Flock<File>> {
    make_folder_durably(&layout.root, 0o750)?;
    holdfast_sys::mount::share(&layout.root)?;
    let held = Flock::lock(File::open(&layout.root).at(&layout.root)?, FlockArg::LockExclusiveNonblock)
        .map_err(|_| std::io::Error::other("another holdfast is running on this folder"))
        .at(&layout.root)?;
    // Running pods are adopted without these, and whatever writes to one makes it again.
    let shared =
        [layout.pods(), layout.plugin("csi"), layout.registry()].map(|folder| make_folder_durably(&folder, 0o750));
    let logs = [&layout.logs, Path::new(CONTAINER_LOGS)].map(|folder| make_folder(folder, 0o755));
    let all = [make_folder_durably(&layout.own(), 0o700)].into_iter().chain(shared).chain(logs);
    all.filter_map(Result::err).for_each(|error| tracing::warn!("cannot make a folder: {error}"));
    Ok(held)
}
