//! The kernel's view of iSCSI sessions and their disks, which needs no udev. All of it blocks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use holdfast_core::volume::id::Lun;
use holdfast_host::layout::file_name;
use holdfast_sys::file::{At, children};

/// A LUN, and the ways to it. Two servers may call their targets the same.
#[derive(Clone)]
pub struct Unit {
    pub lun: Lun,
    pub portals: Vec<String>,
}

pub struct Session {
    /// `host:port`.
    pub portal: String,
    /// Its SCSI host's number.
    host: String,
    folder: PathBuf,
}

fn word(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// The sessions with a LUN's target through its interface and portals.
pub fn sessions(Unit { lun, portals }: &Unit) -> Vec<Session> {
    let session = |class: PathBuf| {
        (word(class.join("targetname")) == lun.target && word(class.join("ifacename")) == lun.interface)
            .then_some(())?;
        let number = file_name(&class).strip_prefix("session")?;
        let connection = PathBuf::from(format!("/sys/class/iscsi_connection/connection{number}:0"));
        let [address, port] = ["persistent_address", "persistent_port"].map(|it| word(connection.join(it)));
        let portal = if address.contains(':') { format!("[{address}]:{port}") } else { format!("{address}:{port}") };
        let portal = portals.iter().find(|it| it.eq_ignore_ascii_case(&portal))?.clone();
        let folder = class.join("device").canonicalize().ok()?;
        Some(Session { portal, host: file_name(folder.parent()?).strip_prefix("host")?.into(), folder })
    };
    children("/sys/class/iscsi_session".as_ref()).into_iter().flatten().filter_map(session).collect()
}

impl Session {
    /// Has the kernel look for this LUN alone.
    pub fn scan(&self, lun: &Lun) -> io::Result<()> {
        let file = PathBuf::from(format!("/sys/class/scsi_host/host{}/scan", self.host));
        fs::write(&file, format!("- - {}", lun.number)).at(&file)
    }

    /// The folder of each disk, under `/sys`, with its LUN's number.
    fn disks(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let below = |folder: &Path| children(folder).unwrap_or_default();
        let targets = below(&self.folder).into_iter().filter(|it| file_name(it).starts_with("target"));
        targets.flat_map(move |it| below(&it)).flat_map(move |unit| {
            let number = file_name(&unit).rsplit(':').next().unwrap_or_default().to_owned();
            below(&unit.join("block")).into_iter().map(move |disk| (number.clone(), disk))
        })
    }
}

/// One for each path to the LUN.
pub fn disks(unit: &Unit) -> Vec<PathBuf> {
    let all = sessions(unit);
    let lun = &unit.lun;
    all.iter().flat_map(Session::disks).filter(|(it, _)| *it == lun.number.to_string()).map(|(_, disk)| disk).collect()
}

pub fn node_of(disk: &Path) -> PathBuf {
    Path::new("/dev").join(file_name(disk))
}

/// The multipath device over these disks.
pub fn joined(disks: &[PathBuf]) -> Option<PathBuf> {
    let mut holders = disks.iter().flat_map(|disk| children(&disk.join("holders")).unwrap_or_default());
    holders.find(|it| word(it.join("dm/uuid")).starts_with("mpath-")).map(|it| node_of(&it))
}

pub fn has_multipath() -> bool {
    Path::new("/sys/module/dm_multipath").exists()
}

/// A disk opens alone only where no filesystem or mapping has it, in any namespace.
fn open_alone(disk: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_EXCL).open(node_of(disk))
}

fn is_busy(opened: &io::Result<File>) -> bool {
    opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
}

/// Whether the host itself, or anything else, uses a disk of these sessions.
pub fn is_target_in_use(unit: &Unit) -> bool {
    sessions(unit).iter().flat_map(Session::disks).any(|(_, disk)| is_busy(&open_alone(&disk)))
}

/// Writes a disk's cache out, and takes it from the kernel. One whose target has gone just goes.
pub fn delete(disk: &Path) -> io::Result<()> {
    let opened = open_alone(disk);
    if is_busy(&opened) {
        return opened.map(drop).at(&node_of(disk));
    }
    let _ = opened.and_then(|it| it.sync_all());
    let file = disk.join("device/delete");
    fs::write(&file, "1").at(&file)
}
