//! The parts that `holdfast setup` turns on, and the file that does so.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::settings::{OWN_FILE, Own};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Network,
    Services,
    Policy,
    Dns,
    LocalApi,
    Storage,
    Shim,
}

/// Why each of these is to stay off.
pub type Obstacles = BTreeMap<Part, String>;

impl Part {
    pub const ALL: [Self; 7] =
        [Self::Network, Self::Services, Self::Policy, Self::Dns, Self::LocalApi, Self::Storage, Self::Shim];

    pub fn name(self) -> &'static str {
        match self {
            Self::Network => "network",
            Self::Services => "services",
            Self::Policy => "network policy",
            Self::Dns => "dns",
            Self::LocalApi => "local API",
            Self::Storage => "storage",
            Self::Shim => "shim",
        }
    }

    /// Its section, and the field there.
    fn switch(self) -> (&'static str, &'static str) {
        match self {
            Self::Network => ("cni", "builtIn"),
            Self::Services => ("services", "enabled"),
            Self::Policy => ("networkPolicy", "enabled"),
            Self::Dns => ("dns", "enabled"),
            Self::LocalApi => ("localApi", "enabled"),
            Self::Storage => ("storage", "enabled"),
            Self::Shim => ("shim", "enabled"),
        }
    }

    pub fn is_on(self, own: &Own) -> bool {
        match self {
            Self::Network => own.cni.built_in == Some(true),
            Self::Services => own.services.enabled,
            Self::Policy => own.network_policy.enabled,
            Self::Dns => own.dns.enabled,
            Self::LocalApi => own.local_api.enabled,
            Self::Storage => own.storage.enabled,
            Self::Shim => own.shim.enabled,
        }
    }

    /// How it stands under these settings, in words.
    pub fn standing(self, own: &Own, obstacles: &Obstacles) -> String {
        match obstacles.get(&self) {
            _ if self.is_on(own) => "on".into(),
            Some(why) => format!("off: {why}"),
            None if self == Self::Policy && !Self::Network.is_on(own) => "off: it needs the built-in network".into(),
            None => "off, as your own settings say".into(),
        }
    }
}

pub fn file(obstacles: &Obstacles) -> String {
    let is_free = |it: &Part| !obstacles.contains_key(it);
    let parts = Part::ALL.into_iter().filter(|it| is_free(it) && (*it != Part::Policy || is_free(&Part::Network)));
    let lines: String =
        parts.map(Part::switch).map(|(section, field)| format!("{section}: {{{field}: true}}\n")).collect();
    format!(
        "# Written by `holdfast setup`, which replaces it. Your settings go in {OWN_FILE}, and win over these.\n{lines}"
    )
}

/// The operator's settings, filled in from those of the setup. A part that theirs rule out stays off.
pub fn under(mut own: Value, setup: &Value) -> Value {
    let cni = &own["cni"];
    let has_network = cni["managed"] == false || cni["builtIn"] == false || cni["network"].as_str() > Some("");
    let is_ruled_out = |switch| has_network && [Part::Network, Part::Policy].map(Part::switch).contains(&switch);
    for (section, fields) in setup.as_object().into_iter().flatten() {
        for (field, value) in fields.as_object().into_iter().flatten() {
            let is_map = |it: &Value| it.is_object() || it.is_null();
            let is_open = is_map(&own) && is_map(&own[section]) && own[section][field].is_null();
            if is_open && !is_ruled_out((section, field)) {
                own[section][field] = value.clone();
            }
        }
    }
    own
}

#[cfg(test)]
mod tests {
    use super::Part::*;
    use super::*;
    use crate::settings::{Error, File, Sources, resolve};

    fn parts(own: &str, obstacles: &[Part]) -> Result<Vec<Part>, Error> {
        let named = |path: &str, text: &str| Some(File { path: path.into(), bytes: text.into() });
        let text = file(&obstacles.iter().map(|it| (*it, String::new())).collect());
        let sources = Sources { own: named("/own", own), setup: named("/setup", &text), ..Sources::default() };
        let (settings, _) = resolve(&sources)?;
        Ok(Part::ALL.into_iter().filter(|it| it.is_on(&settings.own)).collect())
    }

    #[test]
    fn every_part_is_on_but_for_what_a_rival_or_the_operator_rules_out() {
        let off_the_network = vec![Services, Dns, LocalApi, Storage, Shim];
        for own in ["", "# nothing", "dns:\ncni: {network: '', builtIn: null}", "services: {scope: {namespaces: [a]}}"]
        {
            assert_eq!(parts(own, &[]), Ok(Part::ALL.into()), "{own}");
        }
        for own in ["cni: {builtIn: false}", "cni: {managed: false}", "cni: {network: mine}"] {
            assert_eq!(parts(own, &[]).as_ref(), Ok(&off_the_network), "{own}");
        }
        assert_eq!(parts("", &[Network]), Ok(off_the_network));
        assert_eq!(parts("dns: {enabled: false}", &[Storage, Services, Shim]), Ok(vec![Network, Policy, LocalApi]));
        assert_eq!(parts("dns: {enabled: true}", &Part::ALL), Ok(vec![Dns]));
    }

    #[test]
    fn a_fault_in_the_operators_file_is_named_there() {
        for own in ["[1]", "dns: 3", "dns: {enabled: 3}", "storage: {pool: here}", "storage: {reservePercent: 100}"] {
            assert!(parts(own, &[]).unwrap_err().to_string().starts_with("/own: "), "{own}");
        }
    }
}
