//! The secret that systemd hands to a service, which it may have kept in a TPM.

use std::path::Path;

use holdfast_sys::file::{if_present, read_bounded};

use crate::Error;

/// The name of the systemd credential.
pub const CREDENTIAL: &str = "holdfast-store-key";
const BYTES: std::ops::RangeInclusive<usize> = 32..=4096;

/// The credential that systemd has handed to this process, if any.
pub fn credential() -> Result<Option<Vec<u8>>, Error> {
    std::env::var_os("CREDENTIALS_DIRECTORY").map_or(Ok(None), |folder| credential_in(folder.as_ref()))
}

/// It comes without the white space that an editor may have put round it.
fn credential_in(folder: &Path) -> Result<Option<Vec<u8>>, Error> {
    let path = folder.join(CREDENTIAL);
    let Some(bytes) = if_present(read_bounded(&path, *BYTES.end())).map_err(Error::Unreadable)? else {
        return Ok(None);
    };
    match bytes.len() >= *BYTES.start() {
        true => Ok(Some(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().to_vec())),
        false => Err(Error::ShortCredential { path, length: bytes.len() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_reads_the_same_from_any_editor_and_a_short_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let key = "k".repeat(32);
        assert_eq!(credential_in(folder.path()).unwrap(), None);
        for text in [key.clone(), format!("{key}\n"), format!("\u{feff}{key}\r\n")] {
            std::fs::write(folder.path().join(CREDENTIAL), text).unwrap();
            assert_eq!(credential_in(folder.path()).unwrap(), Some(key.clone().into_bytes()));
        }
        std::fs::write(folder.path().join(CREDENTIAL), "short").unwrap();
        assert!(matches!(credential_in(folder.path()), Err(Error::ShortCredential { length: 5, .. })));
    }
}
