//! The kubelet's `dra_manager_state`, so that either agent can undo what the other had prepared. All of it blocks.

use std::io;
use std::path::Path;

use holdfast_core::dra::Claim;
use holdfast_store::unread;
use holdfast_sys::file::write_durably;
use serde::Deserialize;
use serde_json::{Value, json};

fn checksum(text: &str) -> u32 {
    let mut sum = flate2::Crc::new();
    sum.update(text.as_bytes());
    sum.sum()
}

fn decode(bytes: &[u8]) -> Option<Vec<Claim>> {
    let outer: Value = serde_json::from_slice(bytes).ok()?;
    let text = outer["Data"].as_str().filter(|text| outer["Checksum"] == checksum(text))?;
    let inner: Value = serde_json::from_str(text).ok()?;
    Option::deserialize(&inner["ClaimInfoStateList"]).ok().map(Option::unwrap_or_default)
}

/// A damaged file is set aside. Each pod that has a claim then enters it again.
pub fn read(file: &Path) -> Vec<Claim> {
    let claims = match unread::load(file) {
        Ok(None) | Err(unread::Error::Io(_)) => return Vec::new(),
        Ok(Some(bytes)) => decode(&bytes),
        Err(unread::Error::Damaged(_)) => None,
    };
    claims.unwrap_or_else(|| {
        let aside = file.with_extension("damaged");
        tracing::warn!("{} is damaged; it is set aside as {}, and rebuilt", file.display(), aside.display());
        let _ = std::fs::rename(file, aside);
        Vec::new()
    })
}

pub fn write(file: &Path, claims: &[Claim]) -> io::Result<()> {
    unread::guard(file)?;
    let data = json!({"kind": "DRACheckpoint", "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1", "ClaimInfoStateList": claims});
    let data = data.to_string();
    write_durably(file, json!({"Checksum": checksum(&data), "Data": data}).to_string().as_bytes(), 0o600)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_reads_back_and_one_that_was_changed_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("state");
        let claims = [Claim { uid: "c1".into(), ..Claim::default() }];
        assert_eq!((read(&file), checksum("123456789")), (Vec::new(), 0xcbf4_3926));
        write(&file, &claims).unwrap();
        assert_eq!(read(&file), claims);
        let broken = holdfast_store::broken::Broken::new(&file);
        assert!(read(&file).is_empty() && write(&file, &[]).is_err() && broken.stands());
        drop(broken);
        assert_eq!(read(&file), claims);
        std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace("c1", "c2")).unwrap();
        assert!(read(&file).is_empty() && !file.exists() && file.with_extension("damaged").exists());
    }
}
