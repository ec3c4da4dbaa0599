//! Finds and reads the files that settings come from.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use holdfast_core::settings::{Error, File};
use holdfast_formats::document::MAX_BYTES;

pub(super) fn absolute(path: &Path) -> Result<PathBuf, Error> {
    let absolute = std::path::absolute(path).map_err(|error| Error::new(path.display(), error))?;
    Ok(absolute.components().collect())
}

/// Reads one byte past the limit at most, which is enough for the file to be refused.
pub(super) fn read(path: &Path) -> Result<File, Error> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(path.display(), error))?;
    Ok(File { path: absolute(path)?, bytes })
}

/// A file that is there but cannot be read, such as a dangling link, is an error.
pub(super) fn read_if_present(path: &Path) -> Result<Option<File>, Error> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        _ => read(path).map(Some),
    }
}

/// The `.conf` files under a folder in the kubelet's order, and warnings for files that look meant to be among them.
pub(super) fn drop_ins(folder: &Path) -> Result<(Vec<File>, Vec<String>), Error> {
    let mut entries: Vec<_> = fs::read_dir(folder)
        .and_then(Iterator::collect::<Result<_, _>>)
        .map_err(|error| Error::new(folder.display(), error))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut files = Vec::new();
    let mut warnings = Vec::new();
    for entry in entries {
        let path = entry.path();
        let ends = |ending: &str| path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes());
        // A link to a folder is not followed, so the walk cannot loop.
        if entry.file_type().map_err(|error| Error::new(path.display(), error))?.is_dir() {
            let (inner_files, inner_warnings) = drop_ins(&path)?;
            files.extend(inner_files);
            warnings.extend(inner_warnings);
        } else if ends(".conf") {
            files.push(read(&path)?);
        } else if ends(".yaml") || ends(".yml") || ends(".json") {
            warnings.push(format!("{}: not read, as a drop-in's name must end in .conf", path.display()));
        }
    }
    Ok((files, warnings))
}
