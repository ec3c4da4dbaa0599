//! What every long-running part starts with: a client, a port for health and metrics, and word of when to stop.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Context as _;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, value_parser};
use holdfast_kube::{Api, config};
use ring::rand::{SecureRandom, SystemRandom};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::flags::{flag, value};
use crate::listen;
use crate::monitor::Monitor;

pub struct Part {
    pub api: Api,
    /// The pod's namespace, or that of the kubeconfig's context.
    pub namespace: String,
    pub monitor: Monitor,
    pub stop: Stop,
}

/// Says that SIGTERM or SIGINT has come. The part then winds up and returns.
#[derive(Clone)]
pub struct Stop(watch::Receiver<bool>);

impl Stop {
    fn on_signals() -> std::io::Result<Self> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let (sender, receiver) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping");
            sender.send_replace(true);
        });
        Ok(Self(receiver))
    }

    pub fn is_asked(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn asked(&self) {
        let _ = self.0.clone().wait_for(|it| *it).await;
    }
}

impl Part {
    /// The flags that [`Self::start`] reads. Parts may share a host, so each has a default port of its own.
    pub fn flags(monitor: &'static str) -> [Arg; 2] {
        [
            flag("kubeconfig", "The credentials [default: the pod's service account]")
                .value_parser(value_parser!(PathBuf)),
            flag("monitor-address", "Where to serve /healthz, /readyz and /metrics")
                .default_value(monitor)
                .value_parser(listen::address),
        ]
    }

    pub async fn start(matches: &ArgMatches) -> anyhow::Result<Self> {
        let config = config(matches.get_one::<PathBuf>("kubeconfig").map(PathBuf::as_path)).await?;
        let namespace = config.default_namespace.clone();
        let api = Api::new(config)?;
        let (monitor, stop) = Self::start_alone(matches)?;
        Ok(Self { api, namespace, monitor, stop })
    }

    /// For a part that has no cluster. Only a port that was asked for must be free.
    pub fn start_alone(matches: &ArgMatches) -> anyhow::Result<(Monitor, Stop)> {
        let monitor = Monitor::default();
        let stop = Stop::on_signals()?;
        let is_shared = matches!(matches.try_get_one("reuse-port"), Ok(Some(true)));
        match listen::bind_shared(value(matches, "monitor-address")?, "health and metrics", is_shared) {
            Ok(listener) => drop(tokio::spawn(monitor.clone().serve(listener))),
            Err(why) if matches.value_source("monitor-address") == Some(ValueSource::DefaultValue) => {
                tracing::warn!("{why}")
            }
            Err(why) => return Err(why),
        }
        Ok((monitor, stop))
    }
}

/// 128 random bits, in hexadecimal.
pub fn random_name() -> anyhow::Result<String> {
    let mut bytes = [0; 16];
    SystemRandom::new().fill(&mut bytes).ok().context("the kernel gives no random bytes")?;
    Ok(format!("{:032x}", u128::from_be_bytes(bytes)))
}

/// A panic ends the process, so a lock is never found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Logs a problem when it appears, and not at each pass that meets it again.
#[derive(Default)]
pub struct Complaints(BTreeSet<String>);

impl Complaints {
    pub fn set(&mut self, all: impl IntoIterator<Item = String>) {
        let all = BTreeSet::from_iter(all);
        // The text may quote what users wrote, which must not start a line of the log.
        all.difference(&self.0).for_each(|it| tracing::warn!("{}", it.replace(char::is_control, " ")));
        self.0 = all;
    }
}
