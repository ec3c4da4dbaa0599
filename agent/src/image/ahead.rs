//! Pulls the pinned images while there is a link, for pods that may come to need them when there is none.

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::cri;

use super::Fetch;
use crate::agent::Agent;
use crate::api::events::Subject;
use crate::task::Retry;

pub fn pull_ahead(agent: &Arc<Agent>) {
    for name in &agent.settings.own.images.pinned {
        tokio::spawn(keep_trying(agent.clone(), name.clone()));
    }
}

async fn keep_trying(agent: Arc<Agent>, name: String) {
    let spec = cri::ImageSpec { image: name.clone(), user_specified_image: name, ..Default::default() };
    let (mut retry, about) = (Retry::new(Duration::from_secs(2), Duration::from_secs(300)), Subject::node(&agent.name));
    loop {
        let _ = agent.runtime.state.subscribe().wait_for(|it| it.health.is_ok()).await;
        if let Ok(Some(image)) = agent.images.find(&agent, &spec).await
            && agent.images.sync(&agent, &spec.image, &image.id).await.is_ok()
        {
            return;
        }
        let (sandbox, logins) = Default::default();
        let fetch =
            Fetch { agent: agent.clone(), about: about.clone(), spec: spec.clone(), sandbox, logins, always: false };
        let Err(why) = Box::pin(fetch.run()).await else { return };
        agent.events.warning(about.clone(), "FailedPinnedImage", why);
        retry.pause().await;
    }
}
