//! Reading PEM files.

use std::path::Path;

use holdfast_formats::Invalid;
use holdfast_sys::file::read_bounded;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::Error;

const MAX_FILE: usize = 1 << 20;

/// A PEM file, made [`tidy`].
pub fn read_pem(path: &Path) -> std::io::Result<Vec<u8>> {
    read_bounded(path, MAX_FILE).map(|it| tidy(&it))
}

/// PEM without the byte-order mark and indents that an editor may have added.
pub fn tidy(bytes: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(bytes);
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    lines.flat_map(|line| line.bytes().chain(*b"\n")).collect()
}

/// At least one certificate.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| "expected certificates in PEM".into())
}

/// The authorities in a file.
pub fn roots(path: &Path) -> Result<RootCertStore, Error> {
    authorities(&read_pem(path)?).map_err(|why| why.in_file(path.display()))
}

pub fn authorities(pem: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    certificates(&tidy(pem))?.into_iter().try_for_each(|it| roots.add(it))?;
    Ok(roots)
}
