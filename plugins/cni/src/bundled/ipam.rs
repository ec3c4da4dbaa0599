//! Calls the IPAM plugin that a configuration names.

use super::outcome::Outcome;
use super::request::Request;
use super::{Program, fixed, host_local};
use crate::error::{BAD_CONFIG, Error, INCOMPATIBLE_VERSION, OTHER};
use crate::invoke::Invocation;
use crate::version::Version;

pub struct Ipam<'a> {
    request: &'a Request<'a>,
    program: String,
}

impl<'a> Ipam<'a> {
    pub fn named_in(request: &'a Request) -> Result<Option<Self>, Error> {
        let mut fields = request.fields().section("ipam")?;
        let Some(program) = fields.parsed::<String>("type")? else {
            fields.finish();
            return Ok(None);
        };
        // Any other of our plugins would call itself without end.
        let is_ours = program == crate::PROGRAM || Program::named(program.as_ref()).is_some();
        if program.contains('/') || (is_ours && ![host_local::PROGRAM.name, fixed::PROGRAM.name].contains(&&*program)) {
            return Err(Error::new(BAD_CONFIG, format!("ipam.type: {program:?} is not the name of an IPAM plugin")));
        }
        Ok(Some(Ipam { request, program }))
    }

    fn run<T>(&self, verb: &str, read: impl FnOnce(&[u8]) -> Result<T, Error>) -> Result<T, Error> {
        let outcome = Invocation { verb, ..self.request.call }.run(&self.program, self.request.input, read);
        outcome.map_err(|error| error.within(format!("IPAM plugin {}", self.program)))
    }
}

/// Has `apply` use the addresses that the IPAM plugin gives, if there is one. After a failure it runs `detach`, and
/// then gives back any that it got.
pub fn with_addresses(
    request: &Request,
    detach: fn(&Request) -> Result<(), Error>,
    apply: impl FnOnce(Outcome) -> Result<Outcome, Error>,
) -> Result<Outcome, Error> {
    let undo = |error: Error| error.undone(detach(request));
    let Some(ipam) = Ipam::named_in(request).map_err(undo)? else { return apply(Outcome::default()).map_err(undo) };
    let printed = ipam.run("ADD", |printed| Ok(serde_json::from_slice(printed)?)).map_err(undo)?;
    let applied = Outcome::read(printed, request.version).and_then(|given| match given.ips.is_empty() {
        true => Err(Error::new(OTHER, format!("IPAM plugin {} gave no address", ipam.program))),
        false => apply(given),
    });
    applied.map_err(|error| undo(error).undone(ipam.run("DEL", |_| Ok(()))))
}

/// Passes on a verb that has no result.
pub fn forward(request: &Request) -> Result<(), Error> {
    let Some(ipam) = Ipam::named_in(request)? else { return Ok(()) };
    if request.version.allows(request.call.verb).is_ok() {
        return ipam.run(request.call.verb, |_| Ok(()));
    }
    let ours = Program::behind(&ipam.program, request.call.bin_dirs);
    ours.map_or(Ok(()), |program| program.judge(request.call, request.input))
}

/// The oldest results have room for one address of each family. `families` is true for each IPv4 address.
pub fn fit_version(request: &Request, families: impl Iterator<Item = bool>) -> Result<(), Error> {
    let (v4, v6): (Vec<bool>, Vec<bool>) = families.partition(|&is_v4| is_v4);
    if request.version < Version::V0_3_0 && v4.len().max(v6.len()) > 1 {
        let cause = format!("a result at version {} holds only one address of each family", request.version);
        return Err(Error::new(INCOMPATIBLE_VERSION, cause));
    }
    Ok(())
}
