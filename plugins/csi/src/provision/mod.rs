//! Makes, enlarges and deletes this node's PersistentVolumes, in place of upstream's provisioner and resizer.
//!
//! A watch only wakes the loop, which lists again before it plans. Mounting never waits for any of this.

mod act;
mod plan;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use holdfast_formats::doubled;
use holdfast_kube::{Api, Selection};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::config::AuthInfo;
use tokio::time::sleep;

use self::act::Actor;
use self::plan::Site;
use crate::driver::Driver;

/// Lets a burst of changes cost one list.
const SETTLE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub struct Credentials<'a> {
    pub kubeconfig: Option<&'a Path>,
    /// Where a node's agent keeps the certificate that it has renewed.
    pub certificate: Option<&'a Path>,
}

impl Credentials<'_> {
    async fn open(self) -> anyhow::Result<Api> {
        let mut config = holdfast_kube::config(self.kubeconfig).await?;
        if let Some(file) = self.certificate.filter(|it| it.exists()).map(|it| Some(it.display().to_string())) {
            config.auth_info = AuthInfo { client_certificate: file.clone(), client_key: file, ..AuthInfo::default() };
        }
        Api::new(config)
    }
}

/// The failures of one pass. Each is logged when it first appears, and the pauses double while there are any.
#[derive(Default)]
struct Troubles {
    known: BTreeSet<String>,
    passes: u32,
}

impl Troubles {
    fn replace(&mut self, now: BTreeSet<String>) {
        now.difference(&self.known).for_each(|why| tracing::warn!("provisioning: {why}"));
        self.passes = if now.is_empty() { 0 } else { self.passes.saturating_add(1) };
        self.known = now;
    }

    fn pause(&self) -> Duration {
        doubled(Duration::from_millis(500), self.passes, Duration::from_secs(60)).mul_f32(1.0 + fastrand::f32() / 5.0)
    }
}

pub async fn run(driver: Arc<Driver>, credentials: Credentials<'_>) -> Infallible {
    let mut troubles = Troubles::default();
    loop {
        // The credentials are read again after each failure, as they may have been renewed.
        let Err(why) = follow(&driver, credentials, &mut troubles).await;
        troubles.replace([format!("{why:#}")].into());
        sleep(troubles.pause()).await;
    }
}

async fn follow(
    driver: &Arc<Driver>,
    credentials: Credentials<'_>,
    troubles: &mut Troubles,
) -> anyhow::Result<Infallible> {
    let api = credentials.open().await?;
    let site = Site { driver: &driver.name, node: &driver.node };
    let own_volumes = Selection { labels: format!("{}={}", site.key(), site.node), ..Selection::default() };
    let all_claims = Selection::default();
    loop {
        let (volumes, volumes_version) =
            api.list_where(&own_volumes, |_| true).await.context("cannot list the PersistentVolumes")?;
        let (claims, claims_version) =
            api.list_where(&all_claims, |it| site.concerns(it, &volumes)).await.context("cannot list the claims")?;
        let provisional =
            driver.run(Driver::provisional).await.map_err(|error| error.message).map_err(anyhow::Error::msg)?;
        let actor = Actor { api: &api, driver, site: &site, volumes: &volumes };
        let mut failures = BTreeSet::new();
        for step in site.plan(&claims, &volumes, &provisional) {
            failures.extend(actor.take(step).await.err().map(|it| it.to_string()));
        }
        troubles.replace(failures);
        tokio::select! {
            outcome = api.await_change::<PersistentVolume>(&own_volumes, &volumes_version, |_| true) => outcome?,
            outcome = api.await_change(&all_claims, &claims_version, |it| site.concerns(it, &volumes)) => outcome?,
            () = sleep(troubles.pause()), if troubles.passes > 0 => {}
        }
        sleep(SETTLE).await;
    }
}
