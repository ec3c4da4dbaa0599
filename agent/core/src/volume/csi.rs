//! What a CSI driver is told of a volume.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use holdfast_formats::{invalid, sha256_hex};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::backing::Backing;
use super::driven::{Attach, Detail, Driven, Secrets, Use};
use super::growth::Growth;
use super::id::{CsiId, Form, VolumeId};
use crate::blocker::{Blocker, Flaw};
use crate::model::{AccessMode, Bytes, CsiDriverSpec, CsiSource, FsGroupPolicy, InlineCsi, Key, Name, Object, Strings};
use crate::pod::needs::token_for;

#[derive(Clone, Debug, PartialEq)]
pub struct Csi {
    pub attributes: Strings,
    /// Added to the attributes when publishing: the pod's identity and its tokens.
    pub pod_info: Secrets,
    pub stage_secrets: Secrets,
    pub publish_secrets: Secrets,
    /// Its lack holds up no mount.
    pub expand_secrets: Result<Secrets, Blocker>,
    /// For a driver that sets the group itself.
    pub group: Option<u32>,
    pub republish: bool,
    pub growth: Option<Growth>,
}

fn id(it: &Use<'_>, source: &CsiSource) -> CsiId {
    let form = if it.is_device() { Form::Device(it.name().into()) } else { Form::Files };
    CsiId { driver: source.driver.clone(), handle: source.volume_handle.clone(), form }
}

fn driver<'a>(it: &Use<'a>, name: &str) -> Result<Option<&'a CsiDriverSpec>, Blocker> {
    let key = Key::CsiDriver(it.pod.scoped(name));
    match it.objects.optional(&key)? {
        Some(Object::CsiDriver(driver)) => Ok(Some(&driver.spec)),
        Some(_) => Err(Blocker::object(&key, Flaw::Damaged)),
        None => Ok(None),
    }
}

pub(super) fn is_driver_marked(it: &Use<'_>) -> bool {
    let Backing::Csi(source) = it.backing else { return false };
    let found = it.objects.optional(&Key::CsiDriver(it.pod.scoped(&source.driver)));
    matches!(found, Ok(Some(Object::CsiDriver(driver))) if super::custody::is_marked(&driver.metadata))
}

pub(super) fn takes_label(it: &Use<'_>) -> bool {
    matches!(it.backing, Backing::Csi(source) if matches!(driver(it, &source.driver), Ok(Some(it)) if it.se_linux_mount))
}

/// A driver with no CSIDriver object is attached.
fn attachment(it: &Use<'_>, source: &CsiSource) -> Result<Option<Key>, Blocker> {
    let attaches = driver(it, &source.driver)?.is_none_or(|it| it.attach_required != Some(false));
    Ok(attaches.then(|| Key::Attachment(it.pod.scoped(&id(it, source).attachment_name(&it.pod.spec.node_name)))))
}

/// Only where the driver's limit is read again can the scheduler do better with the pod's successor.
fn past_limit(it: &Use<'_>, driver: &CsiDriverSpec, key: &Key) -> Option<Blocker> {
    const RESOURCE_EXHAUSTED: i32 = 8;
    driver.node_allocatable_update_period_seconds?;
    let Ok(Some(Object::Attachment(attachment))) = it.objects.optional(key) else { return None };
    let error = &attachment.status.attach_error;
    let is_past = !attachment.status.attached && error.error_code == Some(RESOURCE_EXHAUSTED);
    is_past.then(|| Blocker::object(key, Flaw::AttachLimit(error.message.clone())))
}

fn inline_secret(it: &Use<'_>, source: &InlineCsi) -> Option<Key> {
    source
        .node_publish_secret_ref
        .as_ref()
        .map(|secret| Key::Secret(Name::new(&it.pod.metadata.namespace, &secret.name)))
}

pub(super) fn keys(it: &Use<'_>) -> Vec<Key> {
    let (name, mut keys) = match it.backing {
        Backing::Inline(source) => (&source.driver, Vec::from_iter(inline_secret(it, source))),
        Backing::Csi(source) => {
            let secrets =
                [&source.node_stage_secret_ref, &source.node_publish_secret_ref, &source.node_expand_secret_ref];
            let secrets = secrets.into_iter().flatten().cloned().map(Key::Secret);
            (&source.driver, secrets.chain(attachment(it, source).ok().flatten()).collect())
        }
        _ => return Vec::new(),
    };
    let requests = driver(it, name).ok().flatten().into_iter().flat_map(|it| &it.token_requests);
    keys.extend(requests.map(|request| token_for(it.pod, &request.audience, request.expiration_seconds)));
    keys.push(Key::CsiDriver(it.pod.scoped(name)));
    keys
}

/// When a token ends, by its own claim.
fn expiry(token: &str) -> Option<Timestamp> {
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    Timestamp::from_second(claims["exp"].as_i64()?).ok()
}

/// Fields of the node's own that a driver is given, under the prefix that drivers know.
fn prefixed<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> Secrets {
    fields.into_iter().map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), Bytes::from(value))).collect()
}

fn tokens(it: &Use<'_>, driver: &CsiDriverSpec) -> Result<Secrets, Blocker> {
    let mut tokens = serde_json::Map::new();
    for request in &driver.token_requests {
        let key = token_for(it.pod, &request.audience, request.expiration_seconds);
        let Object::Token(token) = it.objects.required(&key)? else { return Err(Blocker::object(&key, Flaw::Damaged)) };
        let token = token.text().unwrap_or_default();
        tokens.insert(request.audience.clone(), json!({"expirationTimestamp": expiry(token), "token": token}));
    }
    let tokens = (!tokens.is_empty()).then(|| Value::Object(tokens).to_string());
    Ok(prefixed(tokens.as_deref().map(|text| ("serviceAccount.tokens", text))))
}

fn identity(it: &Use<'_>) -> Secrets {
    let meta = &it.pod.metadata;
    prefixed([
        ("pod.name", meta.name.as_str()),
        ("pod.namespace", &meta.namespace),
        ("pod.uid", meta.uid.as_str()),
        ("serviceAccount.name", &it.pod.spec.service_account_name),
        ("ephemeral", if it.bound.is_some() { "false" } else { "true" }),
    ])
}

/// What persistent and inline volumes have alike.
fn detail(it: &Use<'_>, driver: &CsiDriverSpec, attributes: &Strings, secret: Option<Key>) -> Result<Csi, Blocker> {
    let tokens = tokens(it, driver)?;
    let mut pod_info = if driver.pod_info_on_mount { identity(it) } else { Secrets::new() };
    let mut publish_secrets = it.secrets(secret)?;
    // Drivers log the attributes, and keep secrets out of their logs.
    let carrier = if driver.service_account_token_in_secrets { &mut publish_secrets } else { &mut pod_info };
    carrier.extend(tokens);
    Ok(Csi {
        attributes: attributes.clone(),
        pod_info,
        stage_secrets: Secrets::new(),
        publish_secrets,
        expand_secrets: Ok(Secrets::new()),
        group: it.pod.spec.security_context.fs_group,
        republish: driver.requires_republish,
        growth: None,
    })
}

fn driven(it: &Use<'_>, driver: &CsiDriverSpec, id: CsiId, fs_type: &str, detail: Csi) -> Driven {
    let is_single = |mode: &AccessMode| matches!(mode, AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod);
    let one_writer = it.bound.as_ref().is_none_or(|it| it.volume.spec.access_modes.iter().any(is_single));
    let may_change = match driver.fs_group_policy {
        FsGroupPolicy::File => true,
        FsGroupPolicy::None => false,
        FsGroupPolicy::ReadWriteOnceWithFSType => one_writer && !fs_type.is_empty(),
    };
    let driven = it.driven(VolumeId::Csi(id), fs_type, Detail::Csi(detail.into()));
    Driven { ownership: driven.ownership.filter(|_| may_change), ..driven }
}

pub(super) fn persistent(it: &Use<'_>, source: &CsiSource) -> Result<Driven, Blocker> {
    let driver = driver(it, &source.driver)?.cloned().unwrap_or_default();
    let id = id(it, source);
    let modes = &driver.volume_lifecycle_modes;
    if !modes.is_empty() && !modes.iter().any(|it| it == "Persistent") {
        return Err(invalid!("the CSIDriver {} lacks Persistent in its volumeLifecycleModes", id.driver).into());
    }
    let attacher = format!("driver {}", id.driver);
    let attach = attachment(it, source)?.map_or(Attach::Never, |key| match past_limit(it, &driver, &key) {
        Some(why) => Attach::ByController(id.unique_name(), Err(why)),
        None => it.attach(id.unique_name(), &key, &attacher),
    });
    if attach == Attach::ByNode && source.controller_publish_secret_ref.is_some() {
        return Err(Blocker::NeedsAttacher);
    }
    let secret = |name: &Option<Name>| name.clone().map(Key::Secret);
    let detail = Csi {
        stage_secrets: it.secrets(secret(&source.node_stage_secret_ref))?,
        expand_secrets: it.secrets(secret(&source.node_expand_secret_ref)),
        growth: it
            .bound
            .as_ref()
            .filter(|_| !it.is_read_only())
            .and_then(|it| Growth::of(&it.name, it.claim, it.volume)),
        ..detail(it, &driver, &source.volume_attributes, secret(&source.node_publish_secret_ref))?
    };
    Ok(Driven { attach, ..driven(it, &driver, id, &source.fs_type, detail) })
}

pub(super) fn inline(it: &Use<'_>, source: &InlineCsi) -> Result<Driven, Blocker> {
    let driver = match driver(it, &source.driver)? {
        Some(driver) if driver.volume_lifecycle_modes.iter().any(|it| it == "Ephemeral") => driver.clone(),
        // The object keeps a driver from a cluster's users. Whoever writes a manifest is root already.
        None if it.pod.is_static() => CsiDriverSpec { pod_info_on_mount: true, ..CsiDriverSpec::default() },
        _ => {
            return Err(invalid!(
                "driver {} has no CSIDriver with Ephemeral in its volumeLifecycleModes",
                source.driver
            )
            .into());
        }
    };
    let handle = format!("csi-{}", sha256_hex(format!("{}{}", it.pod.uid(), it.name()).as_bytes()));
    let id = CsiId { driver: source.driver.clone(), handle, form: Form::Inline };
    let detail = detail(it, &driver, &source.volume_attributes, inline_secret(it, source))?;
    Ok(driven(it, &driver, id, &source.fs_type, detail))
}
