//! Follows what a DRA driver says of its devices' health.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::device::health::Health;
use holdfast_host::task::{Retry, until};
use holdfast_proto::dra_health::dra_resource_health_client::DraResourceHealthClient;
use holdfast_proto::dra_health::{DeviceHealth, HealthStatus, NodeWatchResourcesRequest};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::list::Listing;
use super::{DraDriver, Versioned};

/// Newest first.
const VERSIONS: [&str; 2] = ["v1", "v1alpha1"];
/// How long a report holds, where the driver does not say.
const USUAL_LIFE: Duration = Duration::from_secs(30);

/// Keeps the listing up to date, if the driver has the service among its `services`.
pub async fn follow(driver: &DraDriver, services: &[String], listing: &Listing<DraDriver>) -> Infallible {
    let version = VERSIONS.into_iter().find(|it| services.contains(&format!("{it}.DRAResourceHealth")));
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
    while let Some(version) = version {
        let mut shown = driver.health.clone();
        let mut show = |health: BTreeMap<_, _>| {
            if *shown != health {
                shown = Arc::new(health);
                listing.replace(DraDriver { health: shown.clone(), ..driver.clone() });
                retry.reset();
            }
        };
        let outcome = watch(Versioned::new(driver.channel.clone(), version), &mut show).await;
        show(BTreeMap::new());
        if outcome.is_err_and(|status| status.code() == Code::Unimplemented) {
            break;
        }
        sleep(retry.next_pause()).await;
    }
    std::future::pending().await
}

async fn watch(channel: Versioned, show: &mut impl FnMut(BTreeMap<(String, String), Health>)) -> Result<(), Status> {
    let mut client = DraResourceHealthClient::new(channel);
    let mut reports = client.node_watch_resources(NodeWatchResourcesRequest {}).await?.into_inner();
    let mut known = BTreeMap::<_, (Health, Instant)>::new();
    loop {
        tokio::select! {
            report = reports.message() => match report? {
                Some(report) => known.extend(report.devices.into_iter().filter_map(entry)),
                None => return Ok(()),
            },
            () = until(known.values().map(|(_, end)| *end).min()) => known.retain(|_, (_, end)| *end > Instant::now()),
        }
        show(known.iter().map(|(key, (health, _))| (key.clone(), health.clone())).collect());
    }
}

/// With the time at which it goes stale.
fn entry(report: DeviceHealth) -> Option<((String, String), (Health, Instant))> {
    let is_healthy = (report.health() != HealthStatus::Unknown).then(|| report.health() == HealthStatus::Healthy);
    let life = match report.health_check_timeout_seconds {
        ..=0 => USUAL_LIFE,
        seconds => Duration::from_secs(seconds.min(i32::MAX.into()).unsigned_abs()),
    };
    let device = report.device?;
    let health = Health { is_healthy, message: report.message };
    Some(((device.pool_name, device.device_name), (health, Instant::now() + life)))
}
