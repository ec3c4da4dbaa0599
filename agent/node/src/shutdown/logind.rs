//! The calls to logind.

use std::io;
use std::path::Path;
use std::time::Duration;

use holdfast_host::dbus::wire::Argument::{I32, Text};
use holdfast_host::dbus::wire::Target;
use holdfast_host::dbus::{Bus, Descriptor, Error};
use holdfast_host::task::blocking;
use holdfast_resources::cgroup::systemd::SYSTEMD;
use holdfast_sys::file::{make_folder, write_durably};
use nix::sys::signal::Signal;

const SOCKET: &str = "/run/dbus/system_bus_socket";
const BUS: Target =
    Target { service: "org.freedesktop.DBus", path: "/org/freedesktop/DBus", interface: "org.freedesktop.DBus" };
const LOGIND: Target = Target {
    service: "org.freedesktop.login1",
    path: "/org/freedesktop/login1",
    interface: "org.freedesktop.login1.Manager",
};
const SIGNAL: &str = "PrepareForShutdown";
const DROP_INS: &str = "/etc/systemd/logind.conf.d";
/// The kubelet's name, so that neither agent leaves a file that overrides the other's.
const DROP_IN: &str = "99-kubelet.conf";

pub struct Logind(Bus);

impl Logind {
    pub async fn connect() -> Result<Self, Error> {
        let mut bus = Bus::connect(SOCKET, SIGNAL).await?;
        bus.call(BUS, "Hello", &[]).await?;
        let rule = format!("type='signal',sender='{}',member='{SIGNAL}'", LOGIND.service);
        bus.call(BUS, "AddMatch", &[Text(&rule)]).await?;
        Ok(Self(bus))
    }

    async fn property(&mut self, name: &str) -> Result<u64, Error> {
        let properties = Target { interface: "org.freedesktop.DBus.Properties", ..LOGIND };
        let answer = self.0.call(properties, "Get", &[Text(LOGIND.interface), Text(name)]).await?;
        Ok(answer.body().variant().ok_or_else(|| io::Error::other(format!("{name} is not a number")))?)
    }

    pub async fn is_shutting_down(&mut self) -> Result<bool, Error> {
        Ok(self.property("PreparingForShutdown").await? != 0)
    }

    /// Waits for a reason to ask again. What the signal says is not trusted, as any user can send one.
    pub async fn news(&mut self) -> Result<(), Error> {
        self.0.signal().await.map(drop)
    }

    /// Delays a shutdown until the lock is dropped.
    pub async fn inhibit(&mut self) -> Result<Descriptor, Error> {
        self.0.call(LOGIND, "Inhibit", &["shutdown", "holdfast", "Pods need time to stop", "delay"].map(Text)).await?;
        Ok(self.0.descriptor.take().ok_or_else(|| io::Error::other("Inhibit gave no lock"))?)
    }

    async fn longest_delay(&mut self) -> Result<Duration, Error> {
        self.property("InhibitDelayMaxUSec").await.map(Duration::from_micros)
    }

    /// Has logind honour a lock for this long, if it would not.
    pub async fn allow(&mut self, period: Duration) -> Result<(), Error> {
        if self.longest_delay().await? >= period {
            return Ok(());
        }
        let text = format!("# Time for pods to stop.\n[Login]\nInhibitDelayMaxSec={}\n", period.as_secs());
        let write = move || {
            make_folder(Path::new(DROP_INS), 0o755)?;
            write_durably(&Path::new(DROP_INS).join(DROP_IN), text.as_bytes(), 0o644)
        };
        blocking(write).await.map_err(io::Error::other)?;
        let reload = [Text("systemd-logind.service"), Text("main"), I32(Signal::SIGHUP as i32)];
        self.0.call(SYSTEMD, "KillUnit", &reload).await?;
        // Nothing says when it has read its files again.
        let mut allowed = Duration::ZERO;
        for pause in [20, 200, 2000].map(Duration::from_millis) {
            tokio::time::sleep(pause).await;
            allowed = self.longest_delay().await?;
            if allowed >= period {
                return Ok(());
            }
        }
        Err(io::Error::other(format!("another of its files sets InhibitDelayMaxSec to {allowed:?}")).into())
    }
}
