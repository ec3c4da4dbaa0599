//! `holdfast-cloud sites`: SuperEdge's grids, units and groups. See `docs/tasks/sites.md`.
//!
//! Each pass works from the whole state, so nothing depends on having seen an event.

mod children;
pub mod crds;
mod grid;
mod group;
mod guard;
mod marks;
mod members;
mod unit;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use clap::{ArgMatches, Command};
use holdfast_controller::custom::{Checked, Custom};
use holdfast_controller::leader::Leadership;
use holdfast_controller::mirror::{Mirror, values};
use holdfast_controller::monitor::{Subject, Unready};
use holdfast_controller::part::{Complaints, Part};
use holdfast_controller::status::Status;
use holdfast_formats::exposition::Page;
use holdfast_kube::kind;
use tokio::sync::Notify;

use self::children::Grids;
use self::members::Members;

const NAME: &str = "holdfast-sites";
/// Changes that come together are dealt with together.
const GATHER: Duration = Duration::from_millis(100);
/// A write that failed is tried again after this long, though nothing has changed.
const RETRY: Duration = Duration::from_secs(5);

struct Sites {
    grids: Grids,
    members: Members,
    leadership: Leadership,
}

pub fn command() -> Command {
    Command::new("sites")
        .about("Run grids' workloads in each site, and keep NodeUnits and NodeGroups")
        .args(Part::flags(":8142"))
}

pub async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    let part = Part::start(matches).await?;
    let sites = Arc::new(Sites {
        grids: Grids::follow(&part),
        members: Members::follow(&part),
        leadership: Leadership::default(),
    });
    part.monitor.show(sites.clone());
    let work = async || {
        let mut written = children::Written::default();
        let on_time = Notify::new();
        tokio::select! {
            never = repeat(&sites.grids.wake, async || sites.grids.pass(&part.api, &mut written).await) => never,
            never = repeat(&sites.members.wake, async || sites.members.pass(&part).await) => never,
            never = repeat(&on_time, async || guard::pass(&sites, &part).await) => never,
        }
    };
    sites.leadership.hold(&part, NAME, work).await
}

async fn repeat(wake: &Notify, mut pass: impl AsyncFnMut() -> Result<Vec<String>, Unready>) -> Infallible {
    let mut complaints = Complaints::default();
    loop {
        // What keeps a pass from starting has been logged where it arose.
        complaints.set(pass().await.unwrap_or_default());
        let _ = tokio::time::timeout(RETRY, wake.notified()).await;
        tokio::time::sleep(GATHER).await;
    }
}

impl Subject for Sites {
    fn ready(&self) -> Result<(), Unready> {
        self.grids.ready().and(self.members.ready())
    }

    fn metrics(&self, page: &mut Page) {
        self.leadership.metrics(page);
        page.family("holdfast_sites_objects", "gauge", "Grids, units and groups, by whether they are accepted.");
        count(page, &self.grids.deployments.grids);
        count(page, &self.grids.stateful_sets.grids);
        count(page, &self.grids.services.grids);
        count(page, &self.members.units);
        count(page, &self.members.groups);
    }
}

fn count<K: Custom<Status = Status<T>>, T>(page: &mut Page, mirror: &Mirror<Checked<K>>) {
    let is_refused = |it: &Checked<K>| it.status.as_ref().is_some_and(Status::is_refused);
    for (word, wanted) in [("true", false), ("false", true)] {
        let count = |all| values(&all).filter(|it| is_refused(it) == wanted).count();
        page.sample(&[("kind", &kind::<K>()), ("accepted", word)], mirror.objects().ok().map(count));
    }
}
