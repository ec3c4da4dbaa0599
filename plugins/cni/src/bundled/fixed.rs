//! `static`: gives the addresses that it is told to, and keeps nothing.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::outcome::{self, Ip, Outcome};
use super::request::Request;
use super::{Program, ipam};
use crate::error::{BAD_ENVIRONMENT, Error, OTHER};

pub const PROGRAM: Program = Program {
    name: "static",
    add,
    check,
    del: |_| Ok(()),
    read: |it| add(it).map(drop),
    calls_ipam: false,
    gc: |_, _| Ok(()),
};

fn listed<T: FromStr>(request: &Request, name: &str) -> Result<Vec<T>, Error> {
    let bad = |text| Error::new(BAD_ENVIRONMENT, format!("CNI_ARGS: {name}: {text:?} is not in the right notation"));
    let texts = request.argument(name).into_iter().flat_map(|list| list.split(','));
    texts.map(|text| text.trim().parse().map_err(|_| bad(text))).collect()
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let mut ipam = request.fields().section("ipam")?;
    let mut ips = Vec::new();
    let bare = |address| Ip { address, gateway: None, interface: None };
    for mut entry in ipam.sections("addresses")? {
        ips.push(Ip { gateway: entry.parsed("gateway")?, ..bare(entry.required("address")?) });
        entry.finish();
    }
    ips.extend(listed(request, "IP")?.into_iter().map(bare));
    for gateway in listed::<IpAddr>(request, "GATEWAY")? {
        ips.iter_mut().filter(|ip| ip.address.contains(&gateway)).for_each(|ip| ip.gateway = Some(gateway));
    }
    for mut source in [request.conventional_args()?, request.runtime_config()?] {
        let instead: Vec<IpNet> = source.or_default("ips")?;
        if !instead.is_empty() {
            ips = instead.into_iter().map(bare).collect();
        }
    }
    ipam::fit_version(request, ips.iter().map(|ip| ip.address.addr().is_ipv4()))?;
    let routes = outcome::routes(&mut ipam)?;
    let dns = outcome::dns(&mut ipam)?;
    ipam.skip(&["type"]);
    ipam.finish();
    Ok(Outcome { ips, routes, dns, ..Outcome::default() })
}

fn check(request: &Request) -> Result<(), Error> {
    let given = request.previous()?.ips;
    let is_given = |ip: &Ip| given.iter().any(|it| it.address == ip.address && ip.gateway.or(it.gateway) == it.gateway);
    match add(request)?.ips.iter().find(|ip| !is_given(ip)) {
        Some(ip) => Err(Error::new(OTHER, format!("prevResult lacks {} or its gateway", ip.address))),
        None => Ok(()),
    }
}
