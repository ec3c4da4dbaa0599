//! Where UpstreamClusters come from: a file, or a cluster. A change that is refused leaves the last good one in force.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use holdfast_controller::custom::{self, Checked};
use holdfast_controller::mirror::{Mirror, Scope, values};
use holdfast_controller::part::{Complaints, Part, lock};
use holdfast_controller::status::{self, Fault};
use holdfast_formats::{Invalid, document, invalid};
use holdfast_kube::name;
use holdfast_sys::file::read_bounded;
use k8s_openapi::api::core::v1::Secret;
use kube::core::TypeMeta;
use tokio::sync::{Notify, oneshot};

use super::Gateway;
use super::config::{Config, Spec};
use super::object::{Essence, Shown, UpstreamCluster};
use super::secrets::{self, Find};

/// How long changes wait for the first list of Secrets.
const SECRETS_PATIENCE: Duration = Duration::from_secs(10);
const REREAD: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);

/// By name.
#[derive(Default)]
struct Accepted(BTreeMap<String, Version>);

struct Version {
    written: Essence,
    secrets: [secrets::Data; 2],
    config: Arc<Config>,
}

impl Accepted {
    fn offer(&mut self, object: &Essence, find: Find) -> Result<(), Invalid> {
        let own = object.name();
        let mut spec = Spec::read(object)?;
        let secrets = secrets::fill(&mut spec, find)?;
        if self.0.get(own).is_some_and(|it| it.written == *object && it.secrets == secrets) {
            return Ok(());
        }
        let config = Config::new(object, spec)?;
        for (other, Version { config: theirs, .. }) in self.0.iter().filter(|it| it.0 != own) {
            if let Some(at) = config.names.iter().position(|it| theirs.names.contains(it)) {
                let field = if at == 0 { "metadata.name" } else { "spec.secureServing.serverNames" };
                return Err(invalid!("{field}: {:?} is a name of UpstreamCluster {other}", config.names[at]));
            }
        }
        self.0.insert(own.into(), Version { written: object.clone(), secrets, config: Arc::new(config) });
        Ok(())
    }

    fn apply(&self, gateway: &Gateway) {
        *lock(&gateway.clusters) = Ok(Arc::new(gateway.clusters().after(self.0.values().map(|it| &it.config))));
    }

    /// All of a file, or none of it.
    fn of_file(bytes: &[u8]) -> Result<Self, Invalid> {
        let objects = document::read(bytes).map_err(Invalid::of)?;
        let mut new = Self::default();
        let kind = TypeMeta::resource::<UpstreamCluster>();
        for document in &objects {
            let object: Essence = custom::read("", document)?;
            let own = object.name();
            if custom::read("", document).ok().as_ref() != Some(&kind) {
                return Err(invalid!("{own:?}: expected apiVersion {} and kind {}", kind.api_version, kind.kind));
            }
            let outcome = if new.0.contains_key(own) {
                Err("metadata.name: it is there twice".into())
            } else {
                new.offer(&object, &|_| Err("only an object in a cluster can name a Secret".into()))
            };
            outcome.map_err(|why| invalid!("UpstreamCluster {own:?}: {why}"))?;
        }
        // An editor may empty a file before it writes it.
        if objects.is_empty() { Err("it holds no UpstreamCluster".into()) } else { Ok(new) }
    }
}

/// Fails unless the file is good now.
pub fn follow_file(gateway: &Arc<Gateway>, path: &Path) -> Result<(), Invalid> {
    let gateway = gateway.clone();
    let path = path.to_owned();
    let mut last = None;
    let own = gateway.clone();
    let mut load = move || {
        let bytes = read_bounded(&path, document::MAX_BYTES).map_err(Invalid::of)?;
        if last.as_ref() != Some(&bytes) {
            Accepted::of_file(&bytes).map_err(|why| invalid!("{}: {why}", path.display()))?.apply(&own);
            tracing::info!("{} is in force", path.display());
            last = Some(bytes);
        }
        Ok::<_, Invalid>(())
    };
    load()?;
    tokio::task::spawn_blocking(move || {
        let mut complaints = Complaints::default();
        loop {
            std::thread::sleep(REREAD);
            let refusal = load().err();
            gateway.refused.store(refusal.is_some().into(), Relaxed);
            complaints.set(refusal.map(|why| format!("the last good configuration stays: {why}")));
        }
    });
    Ok(())
}

/// Returns once the first list is in force. Each status holds the last good version, for a replica that starts later.
pub async fn follow_objects(gateway: &Arc<Gateway>, part: &Part) {
    let gateway = gateway.clone();
    let api = part.api.clone();
    let namespace = part.namespace.clone();
    let wake = Arc::<Notify>::default();
    let (began, has_begun) = oneshot::channel();
    let mirror = Mirror::<Checked<UpstreamCluster>>::follow(&api, Scope::default(), &wake);
    tokio::spawn(async move {
        let mut accepted = Accepted::default();
        let mut complaints = Complaints::default();
        let mut began = Some(began);
        // Followed from when an object first names one.
        let mut followed = None::<(Mirror<Secret>, Instant)>;
        loop {
            let _ = tokio::time::timeout(RETRY, wake.notified()).await;
            let Ok(objects) = mirror.objects() else { continue };
            let mut all = Vec::from_iter(values(&objects));
            all.sort_by_key(|it| &it.metadata.creation_timestamp);
            let wanted = Vec::from_iter(all.iter().map(|it| Essence::of(it)));
            let last_accepted = Vec::from_iter(all.iter().filter_map(|it| Essence::last_accepted(it)));
            if wanted.iter().chain(last_accepted.clone()).flat_map(Spec::read).any(|it| secrets::names_any(&it)) {
                let scope = Scope { namespace: &namespace, ..Scope::default() };
                let (secrets, since) =
                    followed.get_or_insert_with(|| (Mirror::follow(&api, scope, &wake), Instant::now()));
                if secrets.objects().is_err() && since.elapsed() < SECRETS_PATIENCE {
                    continue;
                }
            }
            let find = |secret: &str| {
                let all = followed.as_ref().map_or(Ok(Arc::default()), |it| it.0.objects()).map_err(Invalid::of)?;
                let found = all.get(&format!("{namespace}/{secret}"));
                found
                    .map(|it| it.object.data.clone().unwrap_or_default())
                    .ok_or_else(|| invalid!("Secret {namespace}/{secret} is missing"))
            };
            accepted.0.retain(|name, _| objects.contains_key(name));
            for object in last_accepted {
                (!accepted.0.contains_key(object.name())).then(|| accepted.offer(object, &find));
            }
            // A name may pass from a later cluster to an earlier one.
            wanted.iter().for_each(|it| _ = accepted.offer(it, &find));
            let faults = Vec::from_iter(wanted.iter().map(|it| accepted.offer(it, &find).err().map(Fault::invalid)));
            accepted.apply(&gateway);
            gateway.refused.store(faults.iter().flatten().count() as u32, Relaxed);
            began.take().map(|it| it.send(()));
            let mut problems = Vec::new();
            for (object, fault) in all.into_iter().zip(faults) {
                let shown = Shown { last_accepted: accepted.0.get(name(object)).map(|it| it.written.clone()) };
                let error = status::show(&api, &mirror, object, Some(shown), fault.as_ref())
                    .await
                    .err()
                    .filter(|it| !it.is_race());
                let said = fault
                    .map(|it| it.message)
                    .into_iter()
                    .chain(error.map(|it| format!("cannot write its status: {it}")));
                problems.extend(said.map(|why| format!("UpstreamCluster {}: {why}", name(object))));
            }
            complaints.set(problems);
        }
    });
    let _ = has_begun.await;
}
