//! The two calls to a DRA driver, each for one claim.

use std::time::Duration;

use holdfast_core::blocker::{Blocker, Symptom};
use holdfast_core::dra::{Claim, Device};
use holdfast_host::grpc::ask;
use holdfast_proto::dra::dra_plugin_client::DraPluginClient;
use holdfast_proto::dra::{self, NodePrepareResourcesRequest, NodeUnprepareResourcesRequest};

use crate::registration::{DraDriver, Versioned};

fn client(driver: &DraDriver) -> DraPluginClient<Versioned> {
    DraPluginClient::new(Versioned::new(driver.channel.clone(), driver.version))
}

fn named(claim: &Claim) -> Vec<dra::Claim> {
    vec![dra::Claim { namespace: claim.namespace.clone(), uid: claim.uid.clone(), name: claim.claim_name.clone() }]
}

fn verdict(method: &str, error: Option<&String>) -> Result<(), Blocker> {
    match error {
        Some(why) if why.is_empty() => Ok(()),
        Some(why) => Err(Blocker::Failed(Symptom::of_words(why), format!("{method} failed: {why}"))),
        None => Err(Blocker::failed(format!("{method} said nothing of the claim"))),
    }
}

pub async fn prepare(driver: &DraDriver, claim: &Claim, limit: Duration) -> Result<Vec<Device>, Blocker> {
    let method = "NodePrepareResources";
    let request = NodePrepareResourcesRequest { claims: named(claim) };
    let answer = ask(method, limit, client(driver).node_prepare_resources(request)).await?.claims.remove(&claim.uid);
    verdict(method, answer.as_ref().map(|it| &it.error))?;
    let device = |it: dra::Device| Device {
        pool_name: it.pool_name,
        device_name: it.device_name,
        request_names: Some(it.request_names),
        cdi: Some(it.cdi_device_ids),
    };
    Ok(answer.into_iter().flat_map(|it| it.devices).map(device).collect())
}

pub async fn unprepare(driver: &DraDriver, claim: &Claim, limit: Duration) -> Result<(), Blocker> {
    let method = "NodeUnprepareResources";
    let request = NodeUnprepareResourcesRequest { claims: named(claim) };
    let answer = ask(method, limit, client(driver).node_unprepare_resources(request)).await?;
    verdict(method, answer.claims.get(&claim.uid).map(|it| &it.error))
}
