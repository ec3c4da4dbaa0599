//! One pull, from its turn in the queue to its sync.

use std::sync::Arc;

use holdfast_apiserver::events::Subject;
use holdfast_apiserver::{core_path, requests};
use holdfast_core::model::TokenKey;
use holdfast_core::pod::entitlement::{Holder, Source};
use holdfast_core::pod::image::Login;
use holdfast_core::pod::provider::Account;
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
    /// The cluster's pod that wants it, as a request for a token with no audience yet. Any other has a right to every image.
    pub pod: Option<TokenKey>,
}

impl Fetch {
    pub async fn run(mut self) -> Result<(), Error> {
        let images = self.images.clone();
        let name = self.spec.user_specified_image.clone();
        images.events.normal(self.about.clone(), "Pulling", format!("Pulling image {name:?}"));
        let _turn = images.runtime.pulls.acquire().await;
        // Another pod may have pulled it while this one queued.
        let present = images.find(&self.spec).await?.filter(|_| !self.always);
        if self.may_run(present.as_ref()).await? {
            return Ok(());
        }
        let account = self.account().await.unwrap_or_else(|why| {
            tracing::warn!("cannot get a token for the credential providers of image {name:?}: {why}");
            None
        });
        self.logins.extend(images.runtime.logins.find(&self.spec.image, account.as_ref()).await);
        if self.may_run(present.as_ref()).await? {
            return Ok(());
        }
        let began = Instant::now();
        self.pull_and_sync().await.map_err(|why| Error::Pull(name.clone(), why.into()))?;
        let message = format!("Successfully pulled image {name:?} in {:.3?}", began.elapsed());
        images.events.normal(self.about, "Pulled", message);
        Ok(())
    }

    async fn may_run(&self, present: Option<&cri::Image>) -> Result<bool, Error> {
        let Some(image) = present else { return Ok(false) };
        let Images { records, runtime, .. } = &*self.images;
        let sources = Vec::from_iter(self.logins.iter().map(|it| &it.source));
        Ok(self.pod.is_none() || records.allow(runtime, &self.spec.image, &image.id, &sources).await?)
    }

    /// The pod's service account, where a credential provider wants a token of it.
    async fn account(&self) -> Result<Option<Account>, holdfast_apiserver::Error> {
        let audiences = Vec::from_iter(self.images.runtime.logins.audiences(&self.spec.image));
        let pod = self.pod.as_ref().filter(|it| !it.account.is_empty() && !audiences.is_empty());
        let Some((api, pod)) = self.images.api.as_ref().zip(pod) else { return Ok(None) };
        let object = api.get(&core_path(&pod.pod.namespace, "serviceaccounts", Some(&pod.account))).await?;
        let mut account = Account {
            holder: serde_json::from_value::<Holder>(object["metadata"].clone()).unwrap_or_default(),
            annotations: serde_json::from_value(object["metadata"]["annotations"].clone()).unwrap_or_default(),
            ..Account::default()
        };
        for audience in audiences {
            let answer = requests::token(api, &TokenKey { audience: audience.into(), ..pod.clone() }).await?;
            account.tokens.insert(audience.into(), answer["status"]["token"].as_str().unwrap_or_default().into());
        }
        Ok(Some(account))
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
            self.recorded_pull().await.map_err(|why| Error::Damaged(why.into()))?;
            for image in [damaged.id, name.clone()] {
                let request = cri::RemoveImageRequest { image: Some(cri::ImageSpec { image, ..Default::default() }) };
                runtime.ask("RemoveImage", runtime.image_client().remove_image(request)).await?;
            }
        }
        images.begin(name, runtime.images().await?.into_iter().map(|it| it.id).collect()).await?;
        let outcome = self.recorded_pull().await;
        // A pull that failed may have left whole layers, which the next one takes as they are.
        let synced = images.sync(name, outcome.as_deref().unwrap_or_default()).await;
        outcome.and(synced)
    }

    /// Pulls, and notes with whose credentials. Returns the image's id.
    async fn recorded_pull(&self) -> Result<String, Error> {
        let Images { records, runtime, .. } = &*self.images;
        let name = &self.spec.image;
        let mut preloaded = None;
        if let Some(image) = runtime.image(&self.spec).await? {
            match records.find(runtime, &image.id).await? {
                None => preloaded = Some(image.id).filter(|_| records.exempts_preloaded()),
                // This may be the only sign that it was pulled, and the note of this pull will replace it.
                Some(_) => records.add(name, &image.id, None).await?,
            }
        }
        let is_private = self.logins.iter().any(|it| it.source != Source::Node);
        let noted = if is_private { Some(records.begin(name).await?) } else { None };
        let outcome = self.pull().await;
        match &outcome {
            Ok((id, source)) if preloaded.as_ref() != Some(id) => records.add(name, id, Some(source)).await?,
            Ok(_) => {}
            // A runtime that cannot be asked may have finished the pull, so the note stays.
            Err(_) if runtime.image(&self.spec).await.is_err() => return outcome.map(|(id, _)| id),
            Err(_) => {}
        }
        if let Some(noted) = noted {
            noted.end().await?;
        }
        outcome.map(|(id, _)| id)
    }

    /// Returns the image's id, and whose login served.
    async fn pull(&self) -> Result<(String, Source), Error> {
        let runtime = &self.images.runtime;
        let mut failures = Vec::new();
        let anonymous = self.logins.is_empty().then_some(None);
        for login in self.logins.iter().cloned().map(Some).chain(anonymous) {
            let source = login.as_ref().map(|it| it.source.clone()).unwrap_or_default();
            match runtime.pull(&self.spec, login, &self.sandbox).await {
                Ok(()) => match runtime.image(&self.spec).await? {
                    Some(image) => return Ok((image.id, source)),
                    None => failures.push(Error::Vanished),
                },
                Err(why) => failures.push(why.into()),
            }
        }
        Err(Error::Tries(failures))
    }
}
