//! What is known about one setting.

use serde_json::Value;

use super::kind::Kind;
use super::table::FIELDS;

/// What holdfast does about a setting.
#[derive(Clone, Copy)]
pub(super) enum Stance {
    Honoured,
    /// Warned about when it is not at its default.
    Ignored,
}

pub(super) struct Field {
    /// The dotted path in a KubeletConfiguration, or `--name` for what only a flag can set.
    pub key: &'static str,
    /// The flag with its dashes, or nothing.
    pub flag: &'static str,
    pub kind: Kind,
    /// Spelt as a flag's value; empty for none.
    pub default: &'static str,
    /// In most fields of a file, zero or empty text stands for the default. In these it is a value.
    pub keeps_zero: bool,
    pub stance: Stance,
}

pub(super) const fn honoured(key: &'static str, flag: &'static str, kind: Kind, default: &'static str) -> Field {
    let key = if key.is_empty() { flag } else { key };
    Field { key, flag, kind, default, keeps_zero: matches!(kind, Kind::Bool), stance: Stance::Honoured }
}

pub(super) const fn ignored(key: &'static str, flag: &'static str, kind: Kind, default: &'static str) -> Field {
    Field { stance: Stance::Ignored, ..honoured(key, flag, kind, default) }
}

impl Field {
    pub const fn keeps_zero(self) -> Self {
        Self { keeps_zero: true, ..self }
    }

    pub fn is_in_file(&self) -> bool {
        self.key != self.flag
    }

    pub fn default_value(&self) -> Option<Value> {
        if self.default.is_empty() { None } else { self.kind.read_flags(&[self.default]).ok() }
    }
}

/// A command-line flag that stands for a setting.
#[derive(Clone, Copy, Debug)]
pub struct Flag {
    /// Its name, without the leading dashes.
    pub name: &'static str,
    /// The KubeletConfiguration field that it overrides.
    pub field: Option<&'static str>,
    /// Its default, or nothing.
    pub default: &'static str,
    /// Whether it is a boolean, which takes a value only after `=`.
    pub is_switch: bool,
    /// Whether holdfast acts on it.
    pub is_honoured: bool,
}

/// Every kubelet flag but `--config`, `--config-dir`, `--help` and `--version`.
pub fn flags() -> impl Iterator<Item = Flag> {
    FIELDS.iter().filter_map(|field| {
        Some(Flag {
            name: field.flag.strip_prefix("--")?,
            field: field.is_in_file().then_some(field.key),
            default: field.default,
            is_switch: matches!(field.kind, Kind::Bool),
            is_honoured: matches!(field.stance, Stance::Honoured),
        })
    })
}
