//! Images from an archive. Like a pull, an import is noted before it begins and synced when it ends.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_core::pod::entitlement::Source;
use holdfast_proto::cri;
use holdfast_store::disk::Shelf;
use holdfast_store::unread;

use super::Images;
use crate::Error;

const RECORD: &str = "imported";
/// The runtime's CRI side hears of an import by an event.
const PATIENCE: Duration = Duration::from_secs(30);

fn spec(name: &str) -> cri::ImageSpec {
    cri::ImageSpec { image: name.into(), ..Default::default() }
}

/// The names that were imported. An image that has one of them is never collected.
pub async fn names(images: &Images) -> Result<BTreeSet<String>, Error> {
    Ok(stored_names(images).await?)
}

async fn stored_names(images: &Images) -> Result<BTreeSet<String>, unread::Error> {
    let record = images.store.disk.get(Shelf::Node, RECORD).await?;
    Ok(record.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default())
}

async fn flush(images: &Images) -> Result<(), Error> {
    let disk = &images.store.disk;
    Ok(disk.flush_only(&[disk.path(Shelf::Node, RECORD), disk.shelf(Shelf::Pulls)]).await?)
}

pub async fn begin(images: &Images, new: &[String]) -> Result<(), Error> {
    let Images { runtime, store, .. } = images;
    for name in new.iter().chain(images.interrupted().iter().map(|it| &it.name)) {
        // An import finds the layers of a damaged copy in place, and would mend nothing.
        if let Some(old) = runtime.image(&spec(name)).await?
            && images.may_be_damaged(&old.id).await?
        {
            for image in [&old.id, name] {
                let request = cri::RemoveImageRequest { image: Some(spec(image)) };
                runtime.ask("RemoveImage", runtime.image_client().remove_image(request)).await?;
            }
        }
    }
    let mut kept = match stored_names(images).await {
        Err(error @ unread::Error::Io(_)) => return Err(error.into()),
        other => other.unwrap_or_default(),
    };
    let present = runtime.images().await?;
    kept.retain(|name| present.iter().any(|it| it.repo_tags.contains(name) || it.repo_digests.contains(name)));
    kept.extend(new.iter().cloned());
    store.disk.set(Shelf::Node, RECORD, Some(&kept));
    for name in new {
        images.begin(name, present.iter().map(|it| it.id.clone()).collect()).await?;
    }
    flush(images).await
}

/// Returns once a power cut would leave the images whole.
pub async fn finish(images: &Images, names: &[String]) -> Result<Vec<cri::Image>, Error> {
    settle(images, names).await?;
    let mut found = Vec::new();
    for name in names {
        let listed = async {
            loop {
                match images.runtime.image(&spec(name)).await.transpose() {
                    Some(outcome) => return outcome,
                    None => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        };
        let lost = |_| Error::NotListed(name.clone());
        let image = tokio::time::timeout(PATIENCE, listed).await.map_err(lost)??;
        // Whoever imports an image means it for the node's pods, even if one of them has pulled it too.
        if images.records.find(&images.runtime, &image.id).await?.is_some() {
            images.records.add(name, &image.id, Some(&Source::Node)).await?;
        }
        found.push(image);
        tracing::info!("imported image {name}");
    }
    images.runtime.images_changed.send_replace(());
    Ok(found)
}

/// Syncs what an import has left, whole or not, and notes that it is over.
pub async fn settle(images: &Images, names: &[String]) -> Result<(), Error> {
    images.sync_all().await?;
    names.iter().for_each(|name| images.finish(name, |_| true));
    flush(images).await
}
