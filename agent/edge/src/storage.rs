//! Runs the bundled storage driver beside the agent, with the node's own credentials. See `docs/tasks/bundled-driver.md`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::report::status::Part;
use holdfast_core::settings::Settings;
use holdfast_formats::pool::DRIVER;
use holdfast_host::layout::Layout;
use holdfast_host::program::Command;
use holdfast_host::task::{Complaint, Retry};
use holdfast_node::certificate::pair::Purpose;
use holdfast_state::node::NodeState;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use tokio::sync::watch;
use tokio::time::Instant;

pub const PROGRAM: &str = "holdfast-csi";
/// The flag with which it ends when its input closes.
pub const ATTENDED: &str = "--attended";
/// A driver that has run for this long is started again at once.
const STEADY: Duration = Duration::from_secs(60);

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub layout: Layout,
    /// Its line in `status`.
    pub storage: watch::Sender<Option<Part>>,
}

/// It is installed beside the agent.
pub fn program() -> PathBuf {
    std::env::current_exe().unwrap_or_default().with_file_name(PROGRAM)
}

/// The driver with no provisioning. It ends in good order when its input closes, so it never outlives its caller for long.
pub fn command(settings: &Settings, layout: &Layout, node: &str) -> Command {
    let storage = &settings.own.storage;
    let mut flags: Vec<(&str, OsString)> = vec![
        ("--node", node.into()),
        ("--pool", storage.pool.clone().into()),
        ("--reserve", storage.reserve_percent.to_string().into()),
        ("--endpoint", layout.root.join("plugins").join(DRIVER).join("csi.sock").into()),
        ("--register", layout.registry().into()),
    ];
    flags.extend(storage.capacity.as_ref().map(|it| ("--capacity", it.value().to_string().into())));
    let mut command = Command::new(program());
    command.args(["driver", ATTENDED]).args(flags.into_iter().flat_map(|(name, value)| [name.into(), value]));
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    command
}

pub fn start(handles: Arc<Handles>) {
    if !handles.settings.own.storage.enabled {
        return;
    }
    tokio::spawn(async move {
        let mut retry = Retry::new(Duration::from_millis(200), Duration::from_secs(30));
        let mut complaint = Complaint::default();
        loop {
            let began = Instant::now();
            let why = match spawn(&handles) {
                Ok(driver) => attend(&handles, driver).await,
                Err(error) => format!("cannot run {}: {error}", program().display()),
            };
            if began.elapsed() > STEADY {
                (_, _) = (retry.reset(), complaint.clear());
            }
            complaint.raise(format!("storage: {why}"));
            handles.storage.send_replace(Some(Part::new(String::new(), Some(why))));
            retry.pause().await;
        }
    });
}

fn spawn(Handles { settings, node, layout, .. }: &Handles) -> io::Result<Child> {
    let mut command = command(settings, layout, &node.name);
    if let Some(kubeconfig) = &settings.kubeconfig {
        command.args(["--provision", "--kubeconfig"]).arg(kubeconfig);
        if settings.certificates.rotate_client {
            command.arg("--client-certificate").arg(Purpose::Client.current(&settings.certificates.folder));
        }
    }
    command.stderr(Stdio::piped()).spawn()
}

/// Passes its log on, and returns why it has ended.
async fn attend(handles: &Handles, mut driver: Child) -> String {
    let pool = handles.settings.own.storage.pool.display();
    handles.storage.send_replace(Some(Part::new(format!("the bundled driver, with its pool in {pool}"), None)));
    // Waiting would close it.
    let _input = driver.stdin.take();
    let mut last_words = None;
    if let Some(mut lines) = driver.stderr.take().map(|it| BufReader::new(it).lines()) {
        while let Ok(Some(line)) = lines.next_line().await {
            match line.trim_start().split_once(' ') {
                Some(("INFO", text)) => tracing::info!("storage: {text}"),
                Some(("WARN" | "ERROR", text)) => tracing::warn!("storage: {text}"),
                _ => last_words = Some(line),
            }
        }
    }
    let status = driver.wait().await.map_or_else(|error| error.to_string(), |it| it.to_string());
    last_words.unwrap_or(format!("{PROGRAM} has ended ({status})"))
}
