//! The plugins that this binary also is, by the name that it is called under.

mod bandwidth;
mod bridge;
mod fields;
mod firewall;
mod fixed;
mod host_local;
mod interface;
mod ipam;
mod leftovers;
mod loopback;
mod macvlan;
pub mod masquerade;
mod outcome;
mod portmap;
mod ptp;
mod range;
mod request;
pub mod stubs;
mod tuning;
mod vlan;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

pub use self::interface::enable_forwarding;
pub use self::outcome::Outcome;
pub use self::range::first_host;
use self::request::Request;
use crate::config::{Network, Plugin};
use crate::error::{BAD_ENVIRONMENT, Error};
use crate::exec::find;
use crate::invoke::Invocation;
use crate::json::Object;
use crate::record::Key;
use crate::version::Version;

/// One plugin's verbs. DEL and GC read only the fields that they need, so that they can undo the work of a
/// reference plugin whose configuration ADD would refuse.
pub struct Program {
    pub name: &'static str,
    add: fn(&Request) -> Result<Outcome, Error>,
    check: fn(&Request) -> Result<(), Error>,
    del: fn(&Request) -> Result<(), Error>,
    /// Reads the configuration as ADD does, and changes nothing.
    read: fn(&Request) -> Result<(), Error>,
    calls_ipam: bool,
    gc: fn(&Request, &[Key]) -> Result<(), Error>,
}

static ALL: [Program; 9] = [
    bandwidth::PROGRAM,
    bridge::PROGRAM,
    fixed::PROGRAM,
    host_local::PROGRAM,
    loopback::PROGRAM,
    macvlan::PROGRAM,
    portmap::PROGRAM,
    ptp::PROGRAM,
    tuning::PROGRAM,
];

impl Program {
    /// The plugin that a file of this name would be.
    pub fn named(file: &Path) -> Option<&'static Program> {
        ALL.iter().find(|program| file.file_name().is_some_and(|name| name == program.name))
    }

    /// The plugin of this name, if the file that these folders have for it runs our binary. With no folder to search,
    /// a name can mean no other.
    pub fn behind(name: &str, bin_dirs: &[PathBuf]) -> Option<&'static Program> {
        let is_ours = || bin_dirs.is_empty() || find(name, bin_dirs).is_ok_and(|file| stubs::is_ours(&file));
        Program::named(name.as_ref()).filter(|_| is_ours())
    }

    /// What the plugin prints, if anything.
    pub fn answer(&self, call: Invocation, input: &Object) -> Result<Option<Value>, Error> {
        if call.verb == "VERSION" {
            return Ok(Some(json!({"cniVersion": Version::LATEST, "supportedVersions": Version::ALL})));
        }
        let request = Request::new(call, input)?;
        request.version.allows(call.verb)?;
        if matches!(call.verb, "ADD" | "CHECK" | "DEL") {
            request.key()?;
        }
        match call.verb {
            "ADD" | "CHECK" if call.netns.is_empty() => {
                return Err(Error::new(BAD_ENVIRONMENT, format!("CNI_NETNS: {} needs it", call.verb)));
            }
            "ADD" => return (self.add)(&request)?.at(request.version).map(Some),
            "CHECK" => (self.check)(&request)?,
            "DEL" => (self.del)(&request)?,
            "STATUS" => self.status(&request)?,
            _ => (self.gc)(&request, &request.valid_attachments()?)?,
        }
        Ok(None)
    }

    /// Finds what ADD would refuse in a configuration, at a version that has no STATUS to ask with.
    pub fn judge(&self, call: Invocation, input: &Object) -> Result<(), Error> {
        self.status(&Request::new(call, input)?)
    }

    fn status(&self, request: &Request) -> Result<(), Error> {
        (self.read)(request)?;
        if self.calls_ipam { ipam::forward(request) } else { Ok(()) }
    }
}

/// What a bundled plugin and its IPAM plugin would ignore or refuse. A node may have others of their names, so neither
/// is an error.
pub fn warnings(network: &Network, plugin: &Plugin) -> Vec<String> {
    let Some(program) = Program::named(plugin.kind().as_ref()) else { return Vec::new() };
    let ipam = plugin.ipam().filter(|_| program.calls_ipam).and_then(|name| Program::named(name.as_ref()));
    let mut input = plugin.fields().clone();
    input.extend([("name".into(), json!(network.name)), ("cniVersion".into(), json!(network.cni_version))]);
    let call = Invocation {
        verb: "STATUS",
        container_id: "",
        netns: "",
        ifname: "",
        args: "",
        bin_dirs: &[],
        timeout: Duration::ZERO,
        turn: None,
    };
    let of = |Program { name, read, .. }: &Program| match Request::new(call, &input)
        .and_then(|request| read(&request).map(|()| request.ignored.take()))
    {
        Ok(keys) => keys.iter().map(|key| format!("{key}: {name} ignores this key")).collect(),
        Err(error) => vec![format!("{error}, so the bundled {name} refuses it")],
    };
    std::iter::once(program).chain(ipam).flat_map(of).collect()
}
