//! iSCSI volumes, through open-iscsi. The folders and `iscsi.json` are the kubelet's.

mod sysfs;

use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_core::model::not_text;
use holdfast_core::volume::driven::{Driven, Iscsi};
use holdfast_core::volume::id::{Lun, VolumeId};
use holdfast_core::volume::slot::Slot;
use holdfast_formats::invalid;
use holdfast_host::layout::{Layout, file_name};
use holdfast_host::program::{self, Command};
use holdfast_host::task::blocking;
use holdfast_sys::file::{children, make_folder_durably, read_bounded, remove_durably, write_durably};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use self::sysfs::Unit;
use super::{disk, points};
use crate::Error;

/// It lies under the mount, so it is read only after that has gone.
const RECORD: &str = "iscsi.json";
const CHAP_KEYS: [&str; 4] = ["username", "password", "username_in", "password_in"];
const DISK_WAIT: Duration = Duration::from_secs(30);
const MULTIPATH_WAIT: Duration = Duration::from_secs(10);
/// iscsiadm's exit codes.
const NO_SESSION: i32 = 2;
const EXISTS: i32 = 15;
const NO_RECORD: i32 = 21;

fn stages(layout: &Layout, devices: bool) -> PathBuf {
    if devices { layout.plugin("iscsi").join("volumeDevices") } else { layout.plugin("iscsi") }
}

fn stage_of(layout: &Layout, lun: &Lun) -> PathBuf {
    stages(layout, lun.is_device).join(PathBuf::from_iter(lun.folders()))
}

/// Says which LUN a slot has. The kubelet keeps none, and reads the mount table.
fn note_of(layout: &Layout, slot: &Slot) -> PathBuf {
    layout.pod(&slot.pod).join("plugins").join(&*slot.kind.folder()).join(&slot.name)
}

/// Blocks.
pub fn lun_of(layout: &Layout, slot: &Slot) -> Option<VolumeId> {
    serde_json::from_slice(&read_bounded(&note_of(layout, slot), 1 << 16).ok()?).ok().map(VolumeId::Iscsi)
}

/// Blocks.
pub fn staged(layout: &Layout) -> Vec<Lun> {
    let mut all = Vec::new();
    for is_device in [false, true] {
        for outer in children(&stages(layout, is_device)).unwrap_or_default() {
            let inner = children(&outer).unwrap_or_default();
            all.extend(inner.iter().filter_map(|it| Lun::of_folders([file_name(&outer), file_name(it)], is_device)));
        }
    }
    all
}

async fn iscsiadm(subject: &[&str], action: &[&str], tolerated: &[i32]) -> Result<String, Error> {
    Ok(program::check(Command::new("iscsiadm").args(subject).args(action), points::PATIENCE, tolerated).await?.1)
}

async fn set(subject: &[&str], name: &str, value: &str) -> Result<(), Error> {
    let outcome = iscsiadm(subject, &["-o", "update", "-n", name, &format!("--value={value}")], &[]).await;
    outcome.map(drop).map_err(|why| match name.contains("password") {
        true => invalid!("iscsiadm does not take the Secret's {name}").into(),
        false => why,
    })
}

fn record<'a>(lun: &'a Lun, portal: &'a str) -> [&'a str; 8] {
    ["-m", "node", "-T", &lun.target, "-p", portal, "-I", &lun.interface]
}

/// A volume with an initiator name of its own has its own copy of the interface.
async fn make_interface(lun: &Lun, initiator: &str, shown: &str) -> Result<(), Error> {
    let own = ["-m", "iface", "-I", &lun.interface];
    iscsiadm(&own, &["-o", "new"], &[EXISTS]).await?;
    let settings = shown.lines().filter_map(|line| line.split_once(" = "));
    let is_copied = |(name, value): &(&str, &str)| {
        name.starts_with("iface.") && *name != "iface.iscsi_ifacename" && !["<empty>", "0"].contains(value)
    };
    for (name, value) in settings.filter(is_copied).chain([("iface.initiatorname", initiator)]) {
        set(&own, name, value).await?;
    }
    Ok(())
}

async fn log_in(lun: &Lun, portal: &str, detail: &Iscsi) -> Result<(), Error> {
    let record = record(lun, portal);
    iscsiadm(&record, &["-o", "new"], &[EXISTS]).await?;
    // The agent logs in at boot, looks for its own LUNs alone, and retries at its own pace.
    for (name, value) in [("startup", "manual"), ("session.scan", "manual"), ("session.initial_login_retry_max", "1")] {
        set(&record, &format!("node.{name}"), value).await?;
    }
    if let Some(secret) = &detail.chap {
        set(&record, "node.session.auth.authmethod", "CHAP").await?;
        for name in CHAP_KEYS.map(|key| format!("node.session.auth.{key}")) {
            if let Some(value) = secret.get(&name).filter(|it| !it.0.is_empty()) {
                set(&record, &name, value.text().ok_or_else(|| not_text(&name))?).await?;
            }
        }
    }
    iscsiadm(&record, &["--login"], &[EXISTS]).await.map(drop)
}

async fn look<T: Send + 'static>(unit: &Unit, at: fn(&Unit) -> T) -> T {
    let unit = unit.clone();
    blocking(move || at(&unit)).await
}

/// The multipath device where there is one, and else the first path's disk.
async fn device(unit: &Unit) -> Result<PathBuf, Error> {
    let began = Instant::now();
    loop {
        let (joined, disks) = look(unit, |unit| (sysfs::joined(&sysfs::disks(unit)), sysfs::disks(unit))).await;
        let may_join =
            joined.is_none() && unit.portals.len() > 1 && sysfs::has_multipath() && began.elapsed() < MULTIPATH_WAIT;
        match joined.or(disks.first().map(|it| sysfs::node_of(it))).filter(|it| it.exists()) {
            Some(device) if !may_join => return Ok(device),
            None if began.elapsed() > DISK_WAIT => {
                return Err(invalid!("the target offers no disk as LUN {}", unit.lun.number).into());
            }
            _ => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Logs in, and returns the device, or the folder at which it is mounted.
async fn stage(layout: &Layout, lun: &Lun, volume: &Driven, detail: &Iscsi) -> Result<PathBuf, Error> {
    let folder = stage_of(layout, lun);
    let unit = &Unit { lun: lun.clone(), portals: detail.portals.clone() };
    if !points::make(&folder).await? {
        return Ok(folder);
    }
    let (initiator, model) = detail.initiator.clone().unwrap_or((String::new(), lun.interface.clone()));
    let shown = iscsiadm(&["-m", "iface", "-I", &model], &["-o", "show"], &[]).await?;
    let fields = json!({"VolName": detail.name, "Portals": detail.portals, "Iqn": lun.target, "Lun": lun.number.to_string(),
        "InitIface": model, "Iface": lun.interface, "InitiatorName": initiator});
    let file = folder.join(RECORD);
    blocking(move || write_durably(&file, fields.to_string().as_bytes(), 0o640)).await?;
    let known = look(unit, sysfs::sessions).await;
    let mut failure = None;
    if known.is_empty() && !initiator.is_empty() {
        make_interface(lun, &initiator, &shown).await?;
    }
    for portal in detail.portals.iter().filter(|portal| known.iter().all(|it| it.portal != **portal)) {
        if let Err(why) = log_in(lun, portal, detail).await {
            tracing::debug!("portal {portal} of {}: {why}", lun.target);
            failure.get_or_insert(why.within(format!("portal {portal}")));
        }
    }
    let scan = |unit: &Unit| sysfs::sessions(unit).iter().map(|it| it.scan(&unit.lun)).collect::<Result<Vec<()>, _>>();
    match (look(unit, scan).await?.len(), failure) {
        (0, why) => return Err(why.unwrap_or_else(|| invalid!("iscsiadm made no session").into())),
        (_, Some(why)) => tracing::warn!("{} is used without one of its paths: {why}", volume.id),
        _ => {}
    }
    let device = device(unit).await?;
    if lun.is_device { Ok(device) } else { disk::mount(&device, &folder, volume).await.map(|()| folder) }
}

pub async fn publish(layout: &Layout, slot: &Slot, lun: &Lun, volume: &Driven, detail: &Iscsi) -> Result<(), Error> {
    let note = note_of(layout, slot);
    let text = json!(lun).to_string();
    let source = stage(layout, lun, volume, detail).await?;
    blocking(move || {
        make_folder_durably(note.parent().unwrap_or(&note), 0o750)?;
        write_durably(&note, text.as_bytes(), 0o640)
    })
    .await?;
    match slot.is_device {
        true => points::link(source, layout.slot(slot)).await,
        false => points::bind(&source, &layout.slot(slot), &[], volume.read_only).await,
    }
}

pub async fn unpublish(layout: &Layout, slot: &Slot) -> Result<(), Error> {
    points::clear(&layout.slot(slot)).await?;
    let note = note_of(layout, slot);
    Ok(blocking(move || remove_durably(&note)).await?)
}

/// `None` where there is no record, and so was no login.
async fn recorded(lun: &Lun, stage: &Path) -> Option<Unit> {
    let file = stage.join(RECORD);
    let fields: Value =
        serde_json::from_slice(&blocking(move || read_bounded(&file, 1 << 16)).await.ok()?).unwrap_or_default();
    let portals = serde_json::from_value(fields["Portals"].clone()).unwrap_or_else(|_| vec![lun.portal.clone()]);
    Some(Unit { lun: lun.clone(), portals })
}

async fn log_out(Unit { lun, portals }: &Unit) -> Result<(), Error> {
    for portal in portals {
        iscsiadm(&record(lun, portal), &["--logout"], &[NO_SESSION, NO_RECORD]).await?;
        iscsiadm(&record(lun, portal), &["-o", "delete"], &[NO_SESSION, NO_RECORD]).await?;
    }
    if lun.interface.starts_with(&format!("{}:", lun.portal)) {
        let _ = iscsiadm(&["-m", "iface", "-I", &lun.interface], &["-o", "delete"], &[]).await;
    }
    Ok(())
}

pub async fn unstage(layout: &Layout, lun: &Lun) -> Result<(), Error> {
    let stage = stage_of(layout, lun);
    let own = layout.clone();
    disk::unmount(&stage).await?;
    let folder = stage.clone();
    let holds = move || {
        children(&folder).map(|all| all.into_iter().filter(|it| holdfast_formats::names::is_uid(file_name(it))))
    };
    blocking(move || holds()?.try_for_each(|it| points::release_kubelets_hold(&it))).await?;
    let mut others = blocking(move || staged(&own)).await;
    others.retain(|it| it != lun && (&it.target, &it.interface) == (&lun.target, &lun.interface));
    if let Some(unit) = &recorded(lun, &stage).await {
        if others.iter().all(|it| it.number != lun.number) {
            if let Some(joined) = look(unit, |unit| sysfs::joined(&sysfs::disks(unit))).await {
                program::check(Command::new("multipath").arg("-f").arg(joined), points::PATIENCE, &[]).await?;
            }
            let deleted = look(unit, |unit| sysfs::disks(unit).iter().try_for_each(|it| sysfs::delete(it))).await;
            deleted?;
        }
        if others.is_empty() && !look(unit, sysfs::is_target_in_use).await {
            log_out(unit).await?;
        }
    }
    Ok(blocking(move || remove_durably(&stage.join(RECORD)).and_then(|()| points::remove(&stage))).await?)
}
