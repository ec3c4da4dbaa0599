//! Which images can go. An edge host may be unable to fetch one again, so the doubtful ones stay.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::node::Supply;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ImagePolicy {
    /// Collection begins when the disk is this full, and ends at `low_percent`. 100 turns that off.
    pub high_percent: i64,
    pub low_percent: i64,
    pub least_age: Duration,
    pub most_idle: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Image {
    pub id: String,
    pub tags: Vec<String>,
    /// Only an image that came from a registry has any.
    pub digests: Vec<String>,
    pub pinned: bool,
    /// Whether a listed pod names it, or a container or sandbox is made of it.
    pub wanted: bool,
    /// How long it has been here; `None` where it was here before the agent.
    pub age: Option<Duration>,
    /// How long it is known to have gone unused.
    pub idle: Duration,
    /// Its place among the images that pods have stopped using, the latest being the highest.
    pub retired: Option<usize>,
}

impl ImagePolicy {
    /// Whether the disk is full enough for a collection to begin.
    pub fn is_crossed(&self, disk: Supply) -> bool {
        self.high_percent < 100 && disk.total > 0 && used_percent(disk) >= self.high_percent.into()
    }

    /// Whether a collection that has begun may end.
    pub fn is_met(&self, disk: Supply) -> bool {
        used_percent(disk) <= self.low_percent.into()
    }
}

/// Rounded up, as `df` does.
fn used_percent(disk: Supply) -> i128 {
    100 - i128::from(disk.available) * 100 / i128::from(disk.total.max(1))
}

impl Image {
    /// Whether a container's status could mean it by this.
    pub fn answers_to(&self, reference: &str) -> bool {
        self.id == reference || self.digests.iter().chain(&self.tags).any(|name| name == reference)
    }

    fn repositories(&self) -> impl Iterator<Item = &str> {
        let tagged = self.tags.iter().filter_map(|name| name.rsplit_once(':'));
        tagged.chain(self.digests.iter().filter_map(|name| name.split_once('@'))).map(|(repository, _)| repository)
    }
}

/// The images that may be removed, the one to go first at the front.
pub fn expendable<'a>(policy: &ImagePolicy, all: &'a [Image]) -> Vec<&'a Image> {
    let in_use: BTreeSet<&str> = all.iter().filter(|it| it.wanted).flat_map(Image::repositories).collect();
    let last_before = |repository: &str| {
        let earlier = all.iter().filter(|it| !it.wanted && it.retired.is_some());
        earlier.filter(|it| it.repositories().any(|own| own == repository)).max_by_key(|it| it.retired)
    };
    let rollbacks: BTreeSet<&str> = in_use.into_iter().filter_map(last_before).map(|it| it.id.as_str()).collect();
    let stays = |it: &Image| {
        let preloaded = it.digests.is_empty() && !it.tags.is_empty();
        let young = it.age.is_some_and(|age| age < policy.least_age);
        it.pinned || it.wanted || preloaded || young || rollbacks.contains(it.id.as_str())
    };
    let mut spare: Vec<&Image> = all.iter().filter(|it| !stays(it)).collect();
    spare.sort_by_key(|it| (std::cmp::Reverse(it.idle), it.retired));
    spare
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: ImagePolicy =
        ImagePolicy { high_percent: 85, low_percent: 80, least_age: Duration::from_secs(120), most_idle: None };

    fn pulled(name: &str) -> Image {
        let digest = format!("{}@sha256:0", name.rsplit_once(':').unwrap().0);
        Image { id: name.into(), tags: vec![name.into()], digests: vec![digest], ..Image::default() }
    }

    #[test]
    fn only_what_is_unwanted_and_can_be_fetched_again_goes_and_the_longest_idle_first() {
        let all = [
            Image { wanted: true, retired: Some(9), ..pulled("host:5000/app:3") },
            Image { retired: Some(2), ..pulled("host:5000/app:2") },
            Image { retired: Some(1), ..pulled("host:5000/app:1") },
            Image { retired: Some(3), ..pulled("host:5000/gone:1") },
            Image { pinned: true, ..pulled("pause:1") },
            Image { digests: Vec::new(), ..pulled("preloaded:1") },
            Image { age: Some(Duration::from_secs(119)), ..pulled("young:1") },
            Image { id: "nameless".into(), idle: Duration::from_secs(5), ..Image::default() },
        ];
        let ids: Vec<&str> = expendable(&POLICY, &all).iter().map(|it| it.id.as_str()).collect();
        assert_eq!(ids, ["nameless", "host:5000/app:1", "host:5000/gone:1"]);
    }

    #[test]
    fn collection_begins_at_the_high_mark_and_ends_at_the_low() {
        let disk = |available| Supply { total: 1000, available };
        assert_eq!([160, 159].map(|it| POLICY.is_crossed(disk(it))), [false, true]);
        assert_eq!([199, 200].map(|it| POLICY.is_met(disk(it))), [false, true]);
        assert!(!ImagePolicy { high_percent: 100, ..POLICY }.is_crossed(disk(0)));
    }
}
