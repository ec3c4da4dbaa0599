//! A secret that only this host's TPM opens, by way of `systemd-creds`. The store's key is kept sealed under it.
//! Everything here blocks.
//!
//! The agent opens it by itself, because systemd does not start a unit whose credential it cannot open.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use holdfast_seal::{CREDENTIAL, random_key};
use holdfast_sys::file::{At, if_present, make_folder_durably, write_durably};

/// systemd 252 cannot open what is bound to no register, and no boot is measured into this one.
const REGISTERS: &str = "--tpm2-pcrs=23";
const LIMIT: Duration = Duration::from_secs(15);
/// At boot, the TPM's device may appear after the agent starts.
const TRIES: usize = 4;
const PAUSE: Duration = Duration::from_secs(1);

fn file(own: &Path) -> PathBuf {
    own.join("store-key.cred")
}

fn systemd_creds(arguments: &[&OsStr], input: Option<&mut dyn Read>) -> io::Result<Vec<u8>> {
    let mut command = Command::new("systemd-creds");
    let output = holdfast_sys::program::run(command.arg(format!("--name={CREDENTIAL}")).args(arguments), input, LIMIT)?;
    match output.status.success() {
        true => Ok(output.stdout),
        false => {
            let said = String::from_utf8_lossy(&output.stderr);
            Err(io::Error::other(format!("systemd-creds: {}", said.lines().last().unwrap_or_default())))
        }
    }
}

fn decrypt(path: &Path) -> io::Result<Vec<u8>> {
    systemd_creds(&["decrypt".as_ref(), path.as_ref(), "-".as_ref()], None)
}

pub fn is_present() -> bool {
    std::env::var_os("SYSTEMD_TPM2_DEVICE").is_some() || Path::new("/dev/tpmrm0").exists()
}

/// Makes the secret, unless there is one. It is bound to no measurement of the boot, or an update of the firmware would
/// lock a node that nobody can visit out of its Secrets.
pub fn enrol(own: &Path) -> io::Result<()> {
    let path = file(own);
    let trial = own.join("store-key.trial");
    if path.try_exists().at(&path)? {
        return Ok(());
    }
    make_folder_durably(own, 0o700)?;
    let secret = holdfast_formats::base64::encode(&random_key().map_err(io::Error::other)?);
    let [encrypt, key, registers, input] = ["encrypt", "--with-key=tpm2", REGISTERS, "-"].map(OsStr::new);
    let opened = systemd_creds(&[encrypt, key, registers, input, trial.as_ref()], Some(&mut secret.as_bytes()))
        .and_then(|_| std::fs::set_permissions(&trial, PermissionsExt::from_mode(0o600)))
        .and_then(|()| decrypt(&trial));
    let outcome = match opened {
        Ok(opened) if opened == secret.as_bytes() => {
            std::fs::read(&trial).and_then(|sealed| write_durably(&path, &sealed, 0o600))
        }
        Ok(_) => Err(io::Error::other("the TPM gives back another secret than it was given")),
        Err(error) => Err(error),
    };
    if_present(std::fs::remove_file(&trial))?;
    outcome
}

/// `None` where there is no such secret.
pub fn secret(own: &Path) -> io::Result<Option<Vec<u8>>> {
    let path = file(own);
    if !path.try_exists().at(&path)? {
        return Ok(None);
    }
    for _ in 1..TRIES {
        match decrypt(&path) {
            Ok(secret) => return Ok(Some(secret)),
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
    decrypt(&path).at(&path).map(Some)
}
