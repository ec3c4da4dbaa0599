//! The answer to `holdfast status`: the node's parts, and a verdict on each.

use holdfast_formats::renewal::Life;
use jiff::Timestamp;

use super::outage::Risk;
use super::words::{age, when};
use super::{Disk, Plugin, PodRow, Uplink};
use crate::model::api_enum;

/// How many names a summary gives.
const NAMED: usize = 3;

api_enum! {
    #[derive(PartialOrd, Ord)]
    #[serde(rename_all = "lowercase")]
    pub enum Health { Ok, Unknown, Warning, Failing }
}

super::report! {
    pub struct Status {
        pub node: String,
        pub time: Timestamp,
        pub checks: Vec<Check>,
        pub agent: Part,
        pub uplink: Uplink,
        pub runtime: Part,
        /// `None` where nobody can tell.
        pub network: Option<Part>,
        pub plugins: Option<Vec<Plugin>>,
        pub certificates: Vec<Certificate>,
        pub disks: Vec<Disk>,
        /// The Node's pressure conditions that hold.
        pub pressure: Vec<String>,
        /// Why manifests are not in force.
        pub manifests: Vec<String>,
        /// What an operator must mend on the node itself.
        pub faults: Vec<Problem>,
        /// The hold on changes from the cluster, in words, while there is one.
        pub hold: Option<String>,
        /// Why the control plane's release is not supported, with the remedy.
        pub skew: Option<String>,
        /// Each is `None` where it is off.
        pub services: Option<Part>,
        pub network_policy: Option<Part>,
        pub storage: Option<Part>,
        pub link_peers: Option<Part>,
        pub tunnel: Option<Part>,
        pub peer_health: Option<Part>,
        /// What would not come through an outage. `None` where nobody can tell.
        pub outage: Option<Vec<Risk>>,
        pub pods: Vec<PodRow>,
    }

    pub struct Check { pub name: String, pub health: Health, pub summary: String }

    pub struct Problem { pub name: String, pub problem: String }

    pub struct Part { pub detail: String, pub problem: Option<String> }

    pub struct Certificate {
        /// `client` or `server`.
        pub purpose: String,
        pub not_before: Timestamp,
        pub not_after: Timestamp,
        /// Why it cannot be read.
        pub problem: Option<String>,
    }
}

type Verdict = (Health, String);

impl Part {
    pub fn new(detail: String, problem: Option<String>) -> Self {
        Self { detail, problem }
    }

    fn verdict(&self) -> Verdict {
        self.problem.clone().map_or((Health::Ok, self.detail.clone()), |why| (Health::Failing, why))
    }
}

impl Status {
    /// Fills in `checks`.
    pub fn judged(mut self) -> Self {
        let unknown = || (Health::Unknown, "only the agent can tell".to_owned());
        let mut all = vec![
            ("agent", self.agent.verdict()),
            ("uplink", self.of_uplink()),
            ("runtime", self.runtime.verdict()),
            ("network", self.network.as_ref().map_or_else(unknown, Part::verdict)),
            ("plugins", self.plugins.as_deref().map_or_else(unknown, of_plugins)),
            ("certificates", worst(self.certificates.iter().map(|it| it.verdict(self.time)).collect(), "none in use")),
            ("disk", self.of_disks()),
        ];
        all.extend(self.services.iter().map(|it| ("services", it.verdict())));
        all.extend(self.network_policy.iter().map(|it| ("network policy", it.verdict())));
        all.extend(self.storage.iter().map(|it| ("storage", it.verdict())));
        let others: Vec<&str> = self.pressure.iter().map(String::as_str).filter(|it| *it != "DiskPressure").collect();
        all.extend((!others.is_empty()).then(|| ("pressure", (Health::Failing, others.join(", ")))));
        all.extend(self.manifests.iter().map(|why| ("manifests", (Health::Failing, why.clone()))));
        all.extend(self.faults.iter().map(|it| (it.name.as_str(), (Health::Failing, it.problem.clone()))));
        all.extend(self.hold.iter().map(|it| ("hold", (Health::Warning, it.clone()))));
        all.extend(self.skew.iter().map(|it| ("version", (Health::Warning, it.clone()))));
        // Like the uplink, these are not needed for pods to run.
        for (name, part) in [("peers", &self.link_peers), ("tunnel", &self.tunnel), ("peer health", &self.peer_health)]
        {
            all.extend(
                part.iter().map(Part::verdict).map(|(health, text)| (name, (health.min(Health::Warning), text))),
            );
        }
        all.extend(self.outage.as_deref().map(|it| ("outage", of_outage(it))));
        all.push(("pods", self.of_pods()));
        self.checks =
            all.into_iter().map(|(name, (health, summary))| Check { name: name.into(), health, summary }).collect();
        self
    }

    pub fn health(&self) -> Health {
        self.checks.iter().map(|it| it.health).max().unwrap_or_default()
    }

    /// The node is made to work with no uplink, so an outage is only a warning.
    fn of_uplink(&self) -> Verdict {
        let it = &self.uplink;
        let synced = match it.last_sync {
            Some(at) if it.last_sync_is_stored => format!("last sync {} or later", when(at, self.time)),
            Some(at) => format!("last sync {} ago", age(at, self.time)),
            None => "no sync on record".into(),
        };
        let lasted = it.since.map(|since| format!(" for {}", age(since, self.time))).unwrap_or_default();
        match it.state.as_str() {
            "Standalone" => (Health::Ok, "none: the node is standalone".into()),
            "Up" => (Health::Ok, format!("up{lasted}; {synced}")),
            "Down" => {
                (Health::Warning, format!("down{lasted}; {synced}; {}", it.problem.as_deref().unwrap_or_default()))
            }
            "Untried" => (Health::Warning, format!("no answer yet; {synced}")),
            _ => (Health::Unknown, synced),
        }
    }

    fn of_disks(&self) -> Verdict {
        let is_pressed = self.pressure.iter().any(|it| it == "DiskPressure");
        let verdict = |it: &Disk| match () {
            () if it.is_full() => (Health::Failing, it.describe()),
            () if it.available_bytes < it.capacity_bytes / 10 => (Health::Warning, it.describe()),
            () => (Health::Ok, it.describe()),
        };
        let mut all: Vec<_> = self.disks.iter().map(verdict).collect();
        all.extend(is_pressed.then(|| (Health::Failing, "DiskPressure turns new pods away".into())));
        if all.is_empty() { (Health::Unknown, "it cannot be measured".into()) } else { worst(all, "") }
    }

    fn of_pods(&self) -> Verdict {
        let wanted = || self.pods.iter().filter(|it| matches!(it.wanted.as_str(), "Running" | "Paused"));
        if self.agent.problem.is_some() {
            if self.runtime.problem.is_some() {
                return (Health::Unknown, format!("{} on record", wanted().count()));
            }
            let down: Vec<_> = wanted().filter(|it| it.actual != "Running").map(PodRow::title).collect();
            let running = format!("{} of {} have running containers", wanted().count() - down.len(), wanted().count());
            return if down.is_empty() {
                (Health::Ok, running)
            } else {
                (Health::Failing, format!("{running}; not {}", some(&down)))
            };
        }
        let mut summary = format!("{} of {} ready", wanted().filter(|it| it.cause.is_none()).count(), wanted().count());
        let failed = self.pods.iter().filter(|it| it.wanted == "Ended" && it.cause.is_some()).count();
        if failed > 0 {
            summary += &format!(", and {failed} failed");
        }
        (self.pods.iter().map(PodRow::health).max().unwrap_or_default(), summary)
    }
}

impl PodRow {
    /// A controller replaces a pod that has failed, and leaves the old one for people to read.
    pub fn health(&self) -> Health {
        match self.cause.as_deref() {
            None => Health::Ok,
            Some("Starting" | "Stopping" | "Pulling" | "InitRunning") => Health::Warning,
            Some(_) if self.wanted == "Ended" && self.source == "api" => Health::Warning,
            Some(_) => Health::Failing,
        }
    }
}

impl Certificate {
    fn verdict(&self, now: Timestamp) -> Verdict {
        let purpose = &self.purpose;
        let life = Life { not_before: self.not_before, not_after: self.not_after };
        let left = format!("{purpose} has {} left", age(now, self.not_after));
        match &self.problem {
            Some(why) => (Health::Failing, format!("{purpose}: {why}")),
            None if self.not_after <= now => {
                (Health::Failing, format!("{purpose} expired {}", when(self.not_after, now)))
            }
            None if life.until_due(0.0, now).is_zero() => (Health::Warning, format!("{left}, and is due for renewal")),
            None => (Health::Ok, left),
        }
    }
}

fn of_outage(risks: &[Risk]) -> Verdict {
    match Vec::from_iter(risks.iter().map(|it| it.kind.as_str())).join(", ").as_str() {
        "" => (Health::Ok, "this node would come through one".into()),
        kinds => (Health::Warning, format!("this node would not come through one ({kinds}); see `holdfast doctor`")),
    }
}

fn of_plugins(all: &[Plugin]) -> Verdict {
    // The network has a line of its own.
    let (ready, others): (Vec<_>, Vec<_>) =
        all.iter().filter(|it| it.kind != "cni").partition(|it| it.actual == "Ready");
    let named: Vec<_> = others.iter().map(|it| format!("{} is {}", it.name, it.actual.to_lowercase())).collect();
    let is_needed = others.iter().any(|it| it.wanted_by > 0 && it.actual == "Missing");
    match (ready.len(), others.is_empty()) {
        (0, true) => (Health::Ok, "none registered, and none needed".into()),
        (count, true) => (Health::Ok, format!("{count} ready")),
        (count, false) => {
            (if is_needed { Health::Failing } else { Health::Warning }, format!("{count} ready; {}", some(&named)))
        }
    }
}

fn some(names: &[String]) -> String {
    match names.split_at_checked(NAMED) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

fn worst(all: Vec<Verdict>, if_none: &str) -> Verdict {
    let (healths, summaries): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    healths.into_iter().max().map_or((Health::Ok, if_none.into()), |health| (health, summaries.join("; ")))
}
