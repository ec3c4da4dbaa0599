//! The manifest URL.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::settings::Settings;
use holdfast_formats::{document, invalid};
use holdfast_host::http_client::Error;
use holdfast_host::http_client::fetch::{self, Peer};
use http::{StatusCode, Uri};
use tokio::time::{sleep, timeout};

use super::manifests::{Manifests, Reading};

const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn follow(url: String, settings: Arc<Settings>, mut manifests: Manifests) {
    // The login and the query may be secret, and the name is logged.
    let parsed = url.parse::<Uri>().unwrap_or_default();
    let name = format!("{}{}", parsed.host().unwrap_or("URL"), parsed.path());
    loop {
        let fetched = timeout(TIMEOUT, get(&url, &settings)).await.unwrap_or_else(|_| Err(Error::NoAnswer(TIMEOUT)));
        manifests.update(
            [(name.clone(), fetched.map_or_else(|why| Reading::Failed(why.to_string()), Reading::Bytes))].into(),
        );
        sleep(settings.http_check_frequency).await;
    }
}

async fn get(url: &str, settings: &Settings) -> Result<Vec<u8>, Error> {
    let url: Uri = url.parse().map_err(|error| invalid!("it is not a URL: {error}"))?;
    let pairs =
        settings.static_pod_url_header.iter().flat_map(|(name, all)| all.iter().map(|it| (name.as_str(), it.as_str())));
    let page = fetch::get(url, &fetch::headers(pairs.collect::<Vec<_>>())?, Peer::Server, document::MAX_BYTES).await?;
    if page.status == StatusCode::OK {
        Ok(page.body)
    } else {
        Err(invalid!("the server answered {}", page.status).into())
    }
}
