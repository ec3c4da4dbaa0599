//! Slices. A connection lasts for one change, as systemd tells each peer of everything that happens to any unit.

use holdfast_core::cgroup::{self, Bounds, Version};
use holdfast_host::dbus::wire::Argument::{self, Bool, NoUnits, Properties, Text};
use holdfast_host::dbus::wire::Target;
use holdfast_host::dbus::{Bus, Error, patiently};

/// Root's own way to systemd, which needs no message bus.
const SOCKET: &str = "/run/systemd/private";
pub const SYSTEMD: Target = Target {
    service: "org.freedesktop.systemd1",
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};

async fn connect() -> Result<Bus, Error> {
    Bus::connect(SOCKET, "JobRemoved").await
}

/// Calls a method that queues a job, and waits for the job's end.
async fn run(bus: &mut Bus, method: &str, arguments: &[Argument<'_>]) -> Result<(), Error> {
    let answer = bus.call(SYSTEMD, method, arguments).await?;
    patiently(async {
        loop {
            let signal = bus.signal().await?;
            let mut body = signal.body();
            let _id = body.u32();
            let job = body.text();
            let _unit = body.text();
            let result = body.text();
            match result.filter(|_| job == answer.body().text()) {
                Some("done") => return Ok(()),
                Some(other) => return Err(std::io::Error::other(format!("{method} ended as {other:?}")).into()),
                None => {}
            }
        }
    })
    .await
}

async fn set_on(bus: &mut Bus, unit: &str, bounds: &Bounds, version: Version) -> Result<(), Error> {
    let until_reboot = Bool(true);
    let arguments = [Text(unit), until_reboot, Properties(properties(bounds, version))];
    bus.call(SYSTEMD, "SetUnitProperties", &arguments).await.map(drop)
}

pub async fn set(unit: &str, bounds: &Bounds, version: Version) -> Result<(), Error> {
    set_on(&mut connect().await?, unit, bounds, version).await
}

/// Starts the slice with these bounds, whether or not systemd knows it already.
pub async fn start(unit: &str, bounds: &Bounds, version: Version) -> Result<(), Error> {
    let mut bus = connect().await?;
    let disk = if version == Version::V1 { "BlockIOAccounting" } else { "IOAccounting" };
    let mut all = properties(bounds, version);
    all.extend(["CPUAccounting", "MemoryAccounting", "TasksAccounting", disk].map(|name| (name, Bool(true))));
    // By default a slice is stopped early in a shutdown, and takes its containers with it.
    all.push(("DefaultDependencies", Bool(false)));
    match run(&mut bus, "StartTransientUnit", &[Text(unit), Text("replace"), Properties(all), NoUnits]).await {
        Err(error) if error.is("org.freedesktop.systemd1.UnitExists") => {
            set_on(&mut bus, unit, bounds, version).await?;
            run(&mut bus, "StartUnit", &[Text(unit), Text("replace")]).await
        }
        outcome => outcome,
    }
}

pub async fn stop(unit: &str) -> Result<(), Error> {
    match run(&mut connect().await?, "StopUnit", &[Text(unit), Text("replace")]).await {
        Err(error) if error.is("org.freedesktop.systemd1.NoSuchUnit") => Ok(()),
        outcome => outcome,
    }
}

fn properties(bounds: &Bounds, version: Version) -> Vec<(&'static str, Argument<'static>)> {
    cgroup::properties(bounds, version).into_iter().map(|(name, value)| (name, Argument::U64(value))).collect()
}
