//! node-driver-registrar's flags.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Arg, ArgMatches, Command, value_parser};
use holdfast_formats::Invalid;
use holdfast_formats::duration::parse as parse_duration;

use crate::cli::{flag, value};
use crate::socket;

/// These tune Go's runtime and its logging, so they are accepted and change nothing.
const IDLE_VALUES: [&str; 7] = [
    "connection-timeout",
    "log-flush-frequency",
    "log-json-info-buffer-size",
    "log-text-info-buffer-size",
    "logging-format",
    "v",
    "vmodule",
];
const IDLE_SWITCHES: [&str; 4] = ["automaxprocs", "enable-pprof", "log-json-split-stream", "log-text-split-stream"];

#[derive(Debug, PartialEq)]
pub struct Flags {
    pub driver: PathBuf,
    /// The driver's socket as the agent sees it.
    pub announced: String,
    pub registry: PathBuf,
    pub timeout: Duration,
    pub health: Option<String>,
    pub only_probe: bool,
}

pub fn command() -> Command {
    let idle = |name| Arg::new(name).long(name).hide(true);
    Command::new("registrar")
        .about("Register any CSI driver with the node's agent, with node-driver-registrar's flags")
        .version(env!("CARGO_PKG_VERSION"))
        .args_override_self(true)
        .args([
            flag("csi-address", "The driver's socket").default_value("/run/csi/socket").value_parser(socket::path_of),
            flag("kubelet-registration-path", "The same socket as the agent sees it")
                .required(true)
                .value_parser(clap::builder::NonEmptyStringValueParser::new()),
            flag("plugin-registration-path", "The agent's plugins_registry folder")
                .default_value("/registration")
                .value_parser(value_parser!(PathBuf)),
            flag("timeout", "The time limit of a call").default_value("1s").value_parser(parse_duration),
            flag("http-endpoint", "Where to serve /healthz, such as :9809").default_value(""),
            flag("health-port", "The same, by its port alone").default_value("0").value_parser(value_parser!(u16)),
            flag("mode", "With kubelet-registration-probe, exit at once").default_value(""),
        ])
        .args(IDLE_VALUES.map(idle))
        .args(IDLE_SWITCHES.map(|name| idle(name).num_args(0..=1).require_equals(true)))
}

/// Go takes a flag with one dash as well as two.
pub fn respell(mut words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_some_and(|it| it == "registrar") {
        for word in words.iter_mut().skip(2).filter(|it| *it != "-h") {
            if matches!(word.as_encoded_bytes(), [b'-', letter, ..] if letter.is_ascii_lowercase()) {
                *word = [std::ffi::OsStr::new("-"), word].into_iter().collect();
            }
        }
    }
    words
}

impl Flags {
    /// For a driver in the same process, on the host.
    pub fn beside(driver: &Path, registry: &Path) -> Self {
        Self {
            driver: driver.into(),
            announced: driver.display().to_string(),
            registry: registry.into(),
            timeout: Duration::from_secs(1),
            health: None,
            only_probe: false,
        }
    }

    pub fn of(matches: &ArgMatches) -> Result<Self, Invalid> {
        let health = match (value::<u16>(matches, "health-port")?, value::<String>(matches, "http-endpoint")?) {
            (0, address) => Some(address).filter(|it| !it.is_empty()),
            (port, address) if address.is_empty() => Some(format!(":{port}")),
            _ => return Err("give --health-port or --http-endpoint, not both".into()),
        };
        Ok(Self {
            driver: value(matches, "csi-address")?,
            announced: value(matches, "kubelet-registration-path")?,
            registry: value(matches, "plugin-registration-path")?,
            timeout: value(matches, "timeout")?,
            health,
            only_probe: value::<String>(matches, "mode")? == "kubelet-registration-probe",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Flags, Invalid> {
        let words = respell(format!("program registrar {line}").split(' ').map(Into::into).collect());
        Flags::of(&command().try_get_matches_from(&words[1..]).map_err(Invalid::of)?)
    }

    #[test]
    fn flags_are_read_as_go_reads_them() {
        let line = "-v=5 --v 2 -csi-address unix:///csi/a.sock --enable-pprof -kubelet-registration-path=/b.sock \
                    --automaxprocs=false --health-port=9809 -timeout 1m";
        let expected = Flags {
            driver: "/csi/a.sock".into(),
            announced: "/b.sock".into(),
            registry: "/registration".into(),
            timeout: Duration::from_secs(60),
            health: Some(":9809".into()),
            only_probe: false,
        };
        assert_eq!(parse(line), Ok(expected));
    }

    #[test]
    fn a_missing_or_contrary_flag_is_named() {
        for (line, word) in [
            ("--v=1", "--kubelet-registration-path"),
            ("--kubelet-registration-path=/a --health-port=1 --http-endpoint=:2", "not both"),
            ("--kubelet-registration-path=/a --csi-address=tcp://a:1", "not a unix socket"),
        ] {
            assert!(parse(line).unwrap_err().to_string().contains(word), "{line}");
        }
    }
}
