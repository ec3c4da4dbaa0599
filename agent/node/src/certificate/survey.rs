//! The lives of the certificates that the node uses.

use std::path::Path;

use holdfast_core::report::status;
use holdfast_formats::x509::Certificate;
use holdfast_formats::{Invalid, invalid};

use super::kubeconfig::Context;
use super::pair::{Purpose, certificates, read_pem};
use crate::certificate::places::Places;

fn leaf(pem: &[u8]) -> Result<Certificate, Invalid> {
    Certificate::parse(certificates(pem)?.first().map_or(&[], |it| it))
}

fn in_file(path: &Path) -> Result<Certificate, Invalid> {
    leaf(&read_pem(path).map_err(Invalid::of)?).map_err(|why| invalid!("{}: {why}", path.display()))
}

/// Blocks. A node that is known by a token has no client certificate.
pub fn survey(places: &Places) -> Vec<status::Certificate> {
    let client = places.kubeconfig.as_ref().and_then(|path| {
        let named = Context::read(path).and_then(|it| it.certificate()?.map(|texts| leaf(&texts.chain)).transpose());
        match (places.renewed_certificate.as_deref().and_then(|it| in_file(it).ok()), named) {
            (Some(renewed), Ok(Some(named))) if named.not_after > renewed.not_after => Some(Ok(named)),
            (Some(renewed), _) => Some(Ok(renewed)),
            (None, named) => named.transpose(),
        }
    });
    let server = places.server_certificate.as_deref().map(|path| match path.exists() {
        false if *path == Purpose::Server.current(path.parent().unwrap_or(path)) => {
            Err("none has been issued; approve the node's request with `kubectl certificate approve`".into())
        }
        _ => in_file(path),
    });
    let row = |(purpose, found): (Purpose, Option<Result<Certificate, Invalid>>)| {
        let blank = status::Certificate { purpose: purpose.word().into(), ..Default::default() };
        Some(match found? {
            Ok(it) => status::Certificate { not_before: it.not_before, not_after: it.not_after, ..blank },
            Err(why) => status::Certificate { problem: Some(why.to_string()), ..blank },
        })
    };
    [(Purpose::Client, client), (Purpose::Server, server)].into_iter().filter_map(row).collect()
}
