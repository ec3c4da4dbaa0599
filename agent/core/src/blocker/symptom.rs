//! What a failure looks like. CRI, CNI and other programs give little but text, and this is the one place that reads it.

use std::io::{self, ErrorKind};

/// Where several tries fail in several ways, the greatest stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    Unknown,
    DiskFull,
    DiskReadOnly,
    /// A driver has no room for another volume.
    StorageExhausted,
    NoAddresses,
    NoSandboxImage,
    NetworkPlugin,
    BadCommand,
    /// The registry itself said no. Whatever else goes wrong on the way to it, as a captive portal or a wrong clock, is no
    /// word from it.
    RegistryRefusal,
}

const OF_DISKS: &[(Symptom, &[&str])] = &[
    (Symptom::DiskFull, &["no space left on device", "disk quota exceeded"]),
    (Symptom::DiskReadOnly, &["read-only file system"]),
];
const OF_SANDBOXES: &[(Symptom, &[&str])] = &[
    (Symptom::NoAddresses, &["no ip addresses available"]),
    (Symptom::NoSandboxImage, &["sandbox image"]),
    (Symptom::NetworkPlugin, &["network for sandbox", "network sandbox"]),
];
const OF_STARTS: &[(Symptom, &[&str])] =
    &[(Symptom::BadCommand, &["executable file not found", "exec format error", "exec: \"", "no command specified"])];
const OF_PULLS: &[(Symptom, &[&str])] = &[
    (Symptom::RegistryRefusal, &["401 unauthorized", "403 forbidden", "404 not found", ": not found"]),
    (Symptom::RegistryRefusal, &["access denied", "unauthorized:", "denied:", "manifest unknown", "name unknown"]),
    (Symptom::RegistryRefusal, &["no basic auth credentials", "authentication required"]),
];

impl Symptom {
    pub fn of_io(error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::DiskFull,
            ErrorKind::ReadOnlyFilesystem => Self::DiskReadOnly,
            _ => Self::Unknown,
        }
    }

    /// For what another program said of any failure.
    pub fn of_words(said: &str) -> Self {
        Self::find(said, &[])
    }

    pub fn of_sandbox(said: &str) -> Self {
        Self::find(said, OF_SANDBOXES)
    }

    /// For a container that could not be made or started.
    pub fn of_start(said: &str) -> Self {
        Self::find(said, OF_STARTS)
    }

    pub fn of_pull(said: &str) -> Self {
        // Names and URLs are quoted, and may hold any word.
        Self::find(&said.split('"').step_by(2).collect::<String>(), OF_PULLS)
    }

    fn find(said: &str, signs: &[(Self, &[&str])]) -> Self {
        let said = said.to_lowercase();
        let found = OF_DISKS.iter().chain(signs).find(|(_, phrases)| phrases.iter().any(|it| said.contains(it)));
        found.map_or(Self::Unknown, |(symptom, _)| *symptom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtimes_words_are_read_for_the_call_that_they_answer() {
        let network = "failed to setup network for sandbox \"1f\": plugin type=\"bridge\" failed (add)";
        let full = format!("{network}: write /var/lib/cni/x: No space left on device");
        let exhausted = format!("{network}: no IP addresses available in range set");
        let no_program = "exec: \"till\": executable file not found in $PATH";
        for (read, said, expected) in [
            (Symptom::of_sandbox as fn(&str) -> Symptom, network, Symptom::NetworkPlugin),
            (Symptom::of_sandbox, &full, Symptom::DiskFull),
            (Symptom::of_sandbox, &exhausted, Symptom::NoAddresses),
            (Symptom::of_sandbox, "failed to get sandbox image \"pause\"", Symptom::NoSandboxImage),
            (Symptom::of_sandbox, no_program, Symptom::Unknown),
            (Symptom::of_start, no_program, Symptom::BadCommand),
            (Symptom::of_start, "mkdir /run/x: read-only file system", Symptom::DiskReadOnly),
            (Symptom::of_words, network, Symptom::Unknown),
        ] {
            assert_eq!(read(said), expected, "{said}");
        }
    }

    #[test]
    fn an_error_of_our_own_is_known_by_its_kind_and_not_by_a_files_name() {
        let named = io::Error::new(ErrorKind::NotFound, "/data/no space left on device: gone");
        assert_eq!(Symptom::of_io(&named), Symptom::Unknown);
        assert_eq!(Symptom::of_io(&ErrorKind::QuotaExceeded.into()), Symptom::DiskFull);
    }
}
