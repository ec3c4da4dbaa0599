//! One pull, from its turn in the queue to its sync.

use std::sync::Arc;

use holdfast_apiserver::events::Subject;
use holdfast_core::pod::image::Login;
use holdfast_proto::cri;
use tokio::time::Instant;

use super::Images;
use crate::Error;
use crate::error::DAMAGED;

pub struct Fetch {
    pub images: Arc<Images>,
    pub about: Subject,
    pub spec: cri::ImageSpec,
    pub sandbox: cri::PodSandboxConfig,
    pub logins: Vec<Login>,
    /// Whether to ask the registry though the image is here.
    pub always: bool,
}

impl Fetch {
    pub async fn run(mut self) -> Result<(), Error> {
        let images = self.images.clone();
        let name = self.spec.user_specified_image.clone();
        images.events.normal(self.about.clone(), "Pulling", format!("Pulling image {name:?}"));
        let _turn = images.runtime.pulls.acquire().await;
        // Another pod may have pulled it while this one queued.
        if images.find(&self.spec).await?.is_some() && !self.always {
            return Ok(());
        }
        self.logins.extend(images.runtime.logins.find(&self.spec.image).await);
        let began = Instant::now();
        self.pull_and_sync().await.map_err(|why| Error::Pull(name.clone(), why.into()))?;
        let message = format!("Successfully pulled image {name:?} in {:.3?}", began.elapsed());
        images.events.normal(self.about, "Pulled", message);
        Ok(())
    }

    async fn pull_and_sync(&self) -> Result<(), Error> {
        let images = &*self.images;
        let name = &self.spec.image;
        let Images { runtime, events, .. } = images;
        if let Some(damaged) = runtime.image(&self.spec).await?
            && images.may_be_damaged(&damaged.id).await?
        {
            events.warning(self.about.clone(), "ImageDamaged", format!("Image {name:?} is fetched again: {DAMAGED}"));
            // This pull finds every layer in place and mends nothing, but shows that the image can be had again.
            self.pull().await.map_err(|why| Error::Damaged(why.into()))?;
            for image in [damaged.id, name.clone()] {
                let request = cri::RemoveImageRequest { image: Some(cri::ImageSpec { image, ..Default::default() }) };
                runtime.ask("RemoveImage", runtime.image_client().remove_image(request)).await?;
            }
        }
        images.begin(name, runtime.images().await?.into_iter().map(|it| it.id).collect()).await?;
        let outcome = self.pull().await;
        // A pull that failed may have left whole layers, which the next one takes as they are.
        let synced = images.sync(name, outcome.as_deref().unwrap_or_default()).await;
        outcome.and(synced)
    }

    /// Returns the image's id.
    async fn pull(&self) -> Result<String, Error> {
        let runtime = &self.images.runtime;
        let mut failures = Vec::new();
        let anonymous = self.logins.is_empty().then_some(None);
        for login in self.logins.iter().cloned().map(Some).chain(anonymous) {
            match runtime.pull(&self.spec, login, &self.sandbox).await {
                Ok(()) => match runtime.image(&self.spec).await? {
                    Some(image) => return Ok(image.id),
                    None => failures.push(Error::Vanished),
                },
                Err(why) => failures.push(why.into()),
            }
        }
        Err(Error::Tries(failures))
    }
}
