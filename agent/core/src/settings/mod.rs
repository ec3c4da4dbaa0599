//! The kubelet's flags and configuration, and holdfast's own, merged into what the agent acts on.
//!
//! `table` lists every setting. To honour one more, change the first word of its row and read it in `typed`.

mod checks;
mod field;
mod gates;
mod housekeeping;
mod kind;
mod layers;
mod local_api;
mod neglect;
mod own;
mod policies;
mod resources;
mod server;
mod table;
#[cfg(test)]
mod tests;
mod tunnel;
mod typed;

use std::collections::BTreeMap;
use std::path::PathBuf;

use holdfast_formats::document;
use serde_json::Value;

pub use self::field::{Flag, flags};
pub use self::housekeeping::Housekeeping;
use self::layers::Values;
pub use self::local_api::LocalApi;
pub(crate) use self::own::section;
pub use self::own::{Cni, Own};
pub use self::policies::{Alignment, CpuOptions, Policies, Topology};
pub use self::resources::{Cgroups, Enforce};
pub use self::server::{Authorization, Certificates, Server};
pub use self::tunnel::Tunnel;
pub use self::typed::{CgroupDriver, Settings, Taint};

/// Where holdfast's own settings are, unless `--holdfast-config` says otherwise.
pub const OWN_FILE: &str = "/etc/holdfast/holdfast.yaml";
/// What `holdfast setup` has turned on. The other file wins over it.
pub const SETUP_FILE: &str = "/etc/holdfast/setup.yaml";

/// A setting or file that stops the start.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct Error {
    /// The flag, or the file and field.
    pub place: String,
    /// What is wrong there.
    pub cause: String,
}

impl Error {
    /// An error at a flag, file or field.
    pub fn new(place: impl ToString, cause: impl ToString) -> Self {
        Self { place: place.to_string(), cause: cause.to_string() }
    }
}

/// A file as it was read.
#[derive(Clone, Debug, PartialEq)]
pub struct File {
    /// Its absolute path.
    pub path: PathBuf,
    /// Its contents.
    pub bytes: Vec<u8>,
}

impl File {
    fn document(&self) -> Result<Option<Value>, Error> {
        let mut documents = document::read(&self.bytes).map_err(|error| Error::new(self.path.display(), error))?;
        match documents.len() {
            0 | 1 => Ok(documents.pop()),
            count => Err(Error::new(self.path.display(), format!("holds {count} documents; expected one"))),
        }
    }

    fn configuration(&self) -> Result<Value, Error> {
        self.document()?.ok_or_else(|| Error::new(self.path.display(), "is empty; expected a KubeletConfiguration"))
    }
}

/// Everything that settings come from.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// The file that `--config` names.
    pub config: Option<File>,
    /// The files under `--config-dir`, in the order that they apply.
    pub drop_ins: Vec<File>,
    /// Each [`Flag`] that was given, with its values in order.
    pub flags: BTreeMap<&'static str, Vec<String>>,
    /// holdfast's own file.
    pub own: Option<File>,
    /// The one at [`SETUP_FILE`].
    pub setup: Option<File>,
}

/// The settings in force, and a warning for each that is not honoured.
pub fn resolve(sources: &Sources) -> Result<(Settings, Vec<String>), Error> {
    let mut values = match &sources.config {
        Some(file) => Values::from_file(&file.configuration()?, Some(&file.path))?,
        None => Values::without_file(),
    };
    for file in &sources.drop_ins {
        values.patch(&file.configuration()?, Some(&file.path))?;
    }
    if !sources.drop_ins.is_empty() {
        values.fill_defaults();
    }
    values.apply_flags(&sources.flags)?;
    let defaults = if sources.config.is_some() { Values::of_empty_file() } else { Values::without_file() };
    let warnings = review(&values, &defaults)?;
    let own = own::read(sources.own.as_ref(), sources.setup.as_ref())?;
    Ok((typed::settings(&values, own), warnings))
}

/// Judges one KubeletConfiguration as the start would with no flags, and gives its warnings.
pub fn judge(document: &Value) -> Result<Vec<String>, Error> {
    review(&Values::from_file(document, None)?, &Values::of_empty_file())
}

fn review(values: &Values, defaults: &Values) -> Result<Vec<String>, Error> {
    checks::all(values)?;
    Ok(neglect::review(values, defaults))
}
