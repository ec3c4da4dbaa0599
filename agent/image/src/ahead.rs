//! Pulls the pinned images while there is a link, for pods that may come to need them when there is none.

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_host::task::Retry;
use holdfast_proto::cri;

use super::Fetch;
use super::Images;

pub fn pull_ahead(images: &Arc<Images>, pinned: &[String], node: &str) {
    for name in pinned {
        tokio::spawn(pull_until_present(images.clone(), name.clone(), Subject::node(node)));
    }
}

async fn pull_until_present(images: Arc<Images>, name: String, about: Subject) {
    let spec = cri::ImageSpec { image: name.clone(), user_specified_image: name, ..Default::default() };
    let mut retry = Retry::new(Duration::from_secs(2), Duration::from_secs(300));
    loop {
        let _ = images.runtime.state.subscribe().wait_for(|it| it.health.is_ok()).await;
        if let Ok(Some(image)) = images.find(&spec).await
            && images.sync(&spec.image, &image.id).await.is_ok()
        {
            return;
        }
        let (sandbox, logins) = Default::default();
        let fetch = Fetch {
            images: images.clone(),
            about: about.clone(),
            spec: spec.clone(),
            sandbox,
            logins,
            always: false,
            pod: None,
        };
        let Err(why) = Box::pin(fetch.run()).await else { return };
        images.events.warning(about.clone(), "FailedPinnedImage", why);
        retry.pause().await;
    }
}
