//! What a container gets: its volumes and raw devices, its hosts file and its termination message file.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Container, PodUid, Propagation, RecursiveReadOnly, Strings, VolumeDevice, VolumeMount};
use holdfast_core::pod::{dns, env};
use holdfast_core::volume::want::{At as Lies, Spot};
use holdfast_formats::invalid;
use holdfast_formats::names::is_inside;
use holdfast_host::layout::Layout;
use holdfast_host::task::blocking;
use holdfast_proto::cri;
use holdfast_sys::file::{At, make_folder};
use holdfast_sys::mount::Table;
use holdfast_volume::sub_path;

use super::config::Context;

const HOSTS: &str = "/etc/hosts";

/// The file that one run of a container may leave its termination message in.
pub fn message_file(layout: &Layout, pod: &PodUid, container: &str, attempt: u32) -> PathBuf {
    layout.pod(pod).join("containers").join(container).join(attempt.to_string())
}

fn plain(host_path: &Path, container_path: &str) -> cri::Mount {
    let container_path =
        if container_path.starts_with('/') { container_path.into() } else { format!("/{container_path}") };
    cri::Mount {
        host_path: host_path.to_string_lossy().into_owned(),
        container_path,
        selinux_relabel: true,
        ..Default::default()
    }
}

pub async fn prepare(
    context: &Context<'_>,
    container: &Container,
    attempt: u32,
    images: &BTreeMap<&str, cri::ImageSpec>,
    variables: &Strings,
) -> Result<Vec<cri::Mount>, Blocker> {
    let Context { handles, pod, place, .. } = *context;
    let mut mounts = Vec::new();
    for (index, it) in container.volume_mounts.iter().enumerate() {
        let mount = volume(context, container, (index, it), images.get(it.name.as_str()), variables).await;
        mounts.push(mount.map_err(|why| why.within(format!("volume {:?}", it.name)))?);
    }
    // The runtime cannot make a mount point inside a read-only mount, so those in our own volumes are made here.
    let mut nested = Vec::new();
    for (outer, it) in mounts.iter().zip(&container.volume_mounts) {
        let whole = it.sub_path.is_empty() && it.sub_path_expr.is_empty();
        let slot = context.spots.by_name.get(&it.name).and_then(Spot::slot);
        for inner in mounts.iter().filter(|_| whole && slot.is_some_and(|slot| slot.kind.is_projected())) {
            let below = Path::new(&inner.container_path).strip_prefix(&outer.container_path).ok();
            let below = below.filter(|below| below.to_str().is_some_and(is_inside));
            nested
                .extend(below.map(|below| (Path::new(&outer.host_path).join(below), PathBuf::from(&inner.host_path))));
        }
    }
    let hosts = handles.layout.pod(pod.uid()).join("etc-hosts");
    let managed = !mounts.iter().any(|it| it.container_path == HOSTS);
    mounts.extend(managed.then(|| plain(&hosts, HOSTS)));
    let message = message_file(&handles.layout, pod.uid(), &container.name, attempt);
    mounts.extend(Some(container.message_path()).filter(|it| !it.is_empty()).map(|path| plain(&message, path)));

    let node_file = match pod.spec.host_network {
        true => blocking(|| holdfast_sys::file::if_present(fs::read(HOSTS))).await?.unwrap_or_default(),
        false => Vec::new(),
    };
    let text =
        dns::hosts_file(pod, &place.pod_ips, &handles.settings.cluster_domain, &String::from_utf8_lossy(&node_file));
    let logs = handles.layout.pod_logs(&pod.metadata).join(&container.name);
    blocking(move || -> io::Result<()> {
        for (point, source) in nested.iter().filter(|(point, _)| !point.exists()) {
            make_folder(if source.is_file() { point.parent().unwrap_or(point) } else { point }, 0o755)?;
            if !point.exists() {
                fs::write(point, "").at(point)?;
            }
        }
        make_folder(message.parent().unwrap_or(&message), 0o750)?;
        fs::write(&message, "")
            .and_then(|()| fs::set_permissions(&message, Permissions::from_mode(0o666)))
            .at(&message)?;
        // In place, since running containers have this very file mounted.
        if holdfast_sys::file::read_bounded(&hosts, text.len()).ok().as_deref() != Some(text.as_bytes()) {
            fs::write(&hosts, text).at(&hosts)?;
        }
        make_folder(&logs, 0o755)
    })
    .await?;
    mounts
        .iter_mut()
        .filter(|it| it.image.is_none())
        .for_each(|it| (it.uid_mappings, it.gid_mappings) = (context.id_mappings(), context.id_mappings()));
    Ok(mounts)
}

fn spot<'a>(context: &Context<'a>, volume: &str) -> Result<&'a Spot, Blocker> {
    context.spots.by_name.get(volume).ok_or_else(|| Blocker::failed("its claim is not known yet"))
}

fn path(context: &Context<'_>, spot: &Spot) -> PathBuf {
    match &spot.at {
        Lies::Host(host) => PathBuf::from(&host.path),
        Lies::Slot(slot) => context.handles.layout.content(slot),
    }
}

pub fn devices(context: &Context<'_>, container: &Container) -> Result<Vec<cri::Device>, Blocker> {
    let device = |it: &VolumeDevice| {
        let spot = spot(context, &it.name).map_err(|why| why.within(format!("volume {:?}", it.name)))?;
        Ok(cri::Device {
            container_path: it.device_path.clone(),
            host_path: path(context, spot).to_string_lossy().into_owned(),
            permissions: if spot.read_only { "r" } else { "mrw" }.into(),
        })
    };
    container.volume_devices.iter().map(device).collect()
}

async fn volume(
    context: &Context<'_>,
    container: &Container,
    (index, mount): (usize, &VolumeMount),
    image: Option<&cri::ImageSpec>,
    variables: &Strings,
) -> Result<cri::Mount, Blocker> {
    let Context { handles, pod, .. } = *context;
    let relative = match mount.sub_path_expr.as_str() {
        "" => mount.sub_path.clone(),
        expression => env::expand_sub_path(expression, variables)?,
    };
    if !is_inside(&relative) {
        return Err(invalid!("subPath {relative:?} must be a relative path with no '..'").into());
    }
    if let Some(image) = image {
        let image = Some(image.clone());
        let image_sub_path = relative;
        return Ok(cri::Mount {
            image,
            image_sub_path,
            readonly: true,
            selinux_relabel: false,
            ..plain("".as_ref(), &mount.mount_path)
        });
    }
    let spot = spot(context, &mount.name)?;
    let slot = spot.slot();
    let mut path = path(context, spot);
    if !relative.is_empty() {
        let name = slot.map_or(&mount.name, |slot| &slot.name);
        let target = handles.layout.sub_paths(pod.uid()).join(name).join(&container.name).join(index.to_string());
        let within = std::mem::replace(&mut path, target.clone());
        let shown = relative.clone();
        blocking(move || sub_path::prepare(&within, &relative, &target))
            .await
            .map_err(|why| Blocker::from(why).within(format!("subPath {shown:?}")))?;
    }
    let readonly = mount.read_only || spot.read_only;
    let recursive = mount.recursive_read_only.is_some_and(|it| it != RecursiveReadOnly::Disabled);
    let propagation = match mount.mount_propagation {
        Propagation::None => cri::MountPropagation::PropagationPrivate,
        Propagation::HostToContainer => cri::MountPropagation::PropagationHostToContainer,
        Propagation::Bidirectional => cri::MountPropagation::PropagationBidirectional,
    };
    let selinux_relabel = match slot {
        // A network filesystem may have one label for all, and so has one that was mounted with a label.
        Some(slot) if slot.kind.is_driven() => {
            let point = handles.layout.content(slot);
            spot.relabel
                && super::selinux::is_on()
                && blocking(move || Table::read().map(|it| it.is_labelled(&point))).await?
        }
        _ => spot.relabel,
    };
    Ok(cri::Mount {
        readonly,
        recursive_read_only: readonly
            && recursive
            && context.runtime.offer.handler(context.handler).recursive_read_only,
        propagation: propagation.into(),
        selinux_relabel,
        ..plain(&path, &mount.mount_path)
    })
}
