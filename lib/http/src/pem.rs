//! Reading PEM files.

use std::path::Path;

use holdfast_sys::file::read_bounded;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const MAX_FILE: usize = 1 << 20;

/// A PEM file, made [`tidy`].
pub fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    read_bounded(path, MAX_FILE).map(|it| tidy(&it)).map_err(|error| error.to_string())
}

/// PEM without the byte-order mark and indents that an editor may have added.
pub fn tidy(bytes: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(bytes);
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    lines.flat_map(|line| line.bytes().chain(*b"\n")).collect()
}

/// At least one certificate.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| "expected certificates in PEM".into())
}

/// The authorities in a file.
pub fn roots(path: &Path) -> Result<RootCertStore, String> {
    authorities(&read_pem(path)?).map_err(|why| format!("{}: {why}", path.display()))
}

pub fn authorities(pem: &[u8]) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    certificates(&tidy(pem))?.into_iter().try_for_each(|it| roots.add(it)).map_err(|error| error.to_string())?;
    Ok(roots)
}
