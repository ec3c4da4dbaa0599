//! One pull, from its turn in the queue to its sync.

use std::sync::Arc;

use holdfast_core::pod::image::Login;
use holdfast_proto::cri;
use tokio::time::Instant;

use crate::agent::Agent;
use crate::api::events::Subject;

const DAMAGED: &str = "the copy on this node may be damaged, as the power went while it was being unpacked";

pub struct Fetch {
    pub agent: Arc<Agent>,
    pub about: Subject,
    pub spec: cri::ImageSpec,
    pub sandbox: cri::PodSandboxConfig,
    pub logins: Vec<Login>,
    /// Whether to ask the registry though the image is here.
    pub always: bool,
}

impl Fetch {
    pub async fn run(mut self) -> Result<(), String> {
        let (agent, name) = (self.agent.clone(), self.spec.user_specified_image.clone());
        agent.events.normal(self.about.clone(), "Pulling", format!("Pulling image {name:?}"));
        let _turn = agent.runtime.pulls.acquire().await.map_err(|error| error.to_string())?;
        // Another pod may have pulled it while this one queued.
        if agent.images.find(&agent, &self.spec).await?.is_some() && !self.always {
            return Ok(());
        }
        self.logins.extend(agent.runtime.logins.find(&self.spec.image).await);
        let began = Instant::now();
        self.pull_and_sync().await.map_err(|why| format!("Failed to pull image {name:?}: {why}"))?;
        let message = format!("Successfully pulled image {name:?} in {:.3?}", began.elapsed());
        agent.events.normal(self.about, "Pulled", message);
        Ok(())
    }

    async fn pull_and_sync(&self) -> Result<(), String> {
        let (agent, name) = (&*self.agent, &self.spec.image);
        let Agent { runtime, images, events, .. } = agent;
        if let Some(damaged) = runtime.image(&self.spec).await?
            && images.may_be_damaged(agent, &damaged.id).await?
        {
            events.warning(self.about.clone(), "ImageDamaged", format!("Image {name:?} is fetched again: {DAMAGED}"));
            // This pull finds every layer in place and mends nothing, but shows that the image can be had again.
            self.pull().await.map_err(|why| format!("{DAMAGED}; {why}"))?;
            for image in [damaged.id, name.clone()] {
                let request = cri::RemoveImageRequest { image: Some(cri::ImageSpec { image, ..Default::default() }) };
                runtime.ask("RemoveImage", runtime.image_client().remove_image(request)).await?;
            }
        }
        images.begin(agent, name, runtime.images().await?.into_iter().map(|it| it.id).collect()).await?;
        let outcome = self.pull().await;
        // A pull that failed may have left whole layers, which the next one takes as they are.
        let synced = images.sync(agent, name, outcome.as_deref().unwrap_or_default()).await;
        outcome.and(synced)
    }

    /// Returns the image's id.
    async fn pull(&self) -> Result<String, String> {
        let (runtime, mut failures) = (&self.agent.runtime, Vec::new());
        let anonymous = self.logins.is_empty().then_some(None);
        for login in self.logins.iter().cloned().map(Some).chain(anonymous) {
            match runtime.pull(&self.spec, login, &self.sandbox).await {
                Ok(()) => match runtime.image(&self.spec).await? {
                    Some(image) => return Ok(image.id),
                    None => failures.push("the runtime does not have the image that it pulled".into()),
                },
                Err(why) => failures.push(why),
            }
        }
        failures.dedup();
        Err(failures.join("; "))
    }
}
