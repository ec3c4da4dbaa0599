//! Reads a plugin's configuration as Go does, where case does not matter, null is absent and unknown keys are ignored.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::rc::Rc;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{BAD_CONFIG, Error, UNSUPPORTED_FIELD};
use crate::json::Object;

/// The paths of the keys that no reader took.
pub type Ignored = Rc<RefCell<BTreeSet<String>>>;

/// The fields of one object that have not been taken yet.
pub struct Fields<'a> {
    path: String,
    left: Vec<(&'a String, &'a Value)>,
    ignored: Ignored,
}

impl<'a> Fields<'a> {
    pub fn top(object: &'a Object) -> Self {
        Fields::noting(object, &Ignored::default())
    }

    pub fn noting(object: &'a Object, ignored: &Ignored) -> Self {
        let left = object.iter().filter(|(_, value)| !value.is_null()).collect();
        Fields { path: String::new(), left, ignored: ignored.clone() }
    }

    fn within(&self, path: String, value: &'a Value) -> Result<Self, Error> {
        let object = value.as_object().ok_or_else(|| Error::new(BAD_CONFIG, format!("{path}: must be an object")))?;
        Ok(Fields { path: format!("{path}."), ..Fields::noting(object, &self.ignored) })
    }

    fn list(path: String, value: &'a Value) -> Result<Vec<(String, &'a Value)>, Error> {
        let items = value.as_array().ok_or_else(|| Error::new(BAD_CONFIG, format!("{path}: must be a list")))?;
        Ok(items.iter().enumerate().map(|(index, item)| (format!("{path}[{index}]"), item)).collect())
    }

    fn objects(&self, path: String, value: &'a Value) -> Result<Vec<Self>, Error> {
        Fields::list(path, value)?.into_iter().map(|(path, item)| self.within(path, item)).collect()
    }

    fn take(&mut self, name: &str) -> Option<(String, &'a Value)> {
        let index = self.left.iter().position(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some((format!("{}{name}", self.path), self.left.remove(index).1))
    }

    pub fn bad(&self, name: &str, cause: impl Display) -> Error {
        Error::new(BAD_CONFIG, format!("{}{name}: {cause}", self.path))
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        self.take(name).map(|(_, value)| T::deserialize(value).map_err(|error| self.bad(name, error))).transpose()
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T, Error> {
        self.optional(name).map(Option::unwrap_or_default)
    }

    /// A number for which zero means "not set".
    pub fn positive(&mut self, name: &str) -> Result<Option<u32>, Error> {
        Ok(self.optional(name)?.filter(|&number| number != 0))
    }

    /// A string that stands for a value, or is empty for "not set".
    pub fn parsed<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let text = self.optional::<String>(name)?.filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|error| self.bad(name, format!("{text:?}: {error}")))).transpose()
    }

    pub fn required<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<T, Error> {
        self.parsed(name)?.ok_or_else(|| self.bad(name, "missing"))
    }

    /// A missing object has no fields.
    pub fn section(&mut self, name: &str) -> Result<Fields<'a>, Error> {
        let empty = Fields { path: format!("{}{name}.", self.path), left: Vec::new(), ignored: self.ignored.clone() };
        self.take(name).map_or(Ok(empty), |(path, value)| self.within(path, value))
    }

    pub fn sections(&mut self, name: &str) -> Result<Vec<Fields<'a>>, Error> {
        self.take(name).map_or(Ok(Vec::new()), |(path, value)| self.objects(path, value))
    }

    /// A list of lists of objects.
    pub fn groups(&mut self, name: &str) -> Result<Vec<Vec<Fields<'a>>>, Error> {
        let groups = self.take(name).map_or(Ok(Vec::new()), |(path, value)| Fields::list(path, value))?;
        groups.into_iter().map(|(path, group)| self.objects(path, group)).collect()
    }

    /// Passes over fields that are someone else's to read.
    pub fn skip(&mut self, names: &[&str]) {
        self.left.retain(|(key, _)| !names.iter().any(|name| key.eq_ignore_ascii_case(name)));
    }

    /// Takes a field with which the reference plugin chooses its tool. Rules mean the same through either.
    pub fn backend(&mut self, name: &str) -> Result<(), Error> {
        match self.parsed::<String>(name)?.filter(|it| it != "iptables" && it != "nftables") {
            Some(other) => Err(self.bad(name, format!("{other:?} is not iptables or nftables"))),
            None => Ok(()),
        }
    }

    /// Refuses a field of the reference plugin, unless its value is one that asks for nothing.
    pub fn refuse(&mut self, name: &str, harmless: &[Value], reason: &str) -> Result<(), Error> {
        match self.take(name).filter(|(_, value)| !harmless.contains(value)) {
            Some((path, value)) => {
                Err(Error::new(UNSUPPORTED_FIELD, format!("{path}: {value} is not supported: {reason}")))
            }
            None => Ok(()),
        }
    }

    /// Notes the keys that are left, but for empty objects, which Go programs write for what they did not set.
    pub fn finish(self) {
        let said = self.left.iter().filter(|(_, value)| !value.as_object().is_some_and(Object::is_empty));
        self.ignored.borrow_mut().extend(said.map(|(name, _)| format!("{}{name}", self.path)));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn case_and_null_do_not_matter_and_what_is_left_is_noted_by_its_path() {
        let input = json!({"MTU": 1400, "gone": null, "ipam": {"ranges": [[{"subnet": "x", "colour": 1}]]}});
        let ignored = Ignored::default();
        let mut top = Fields::noting(input.as_object().unwrap(), &ignored);
        assert_eq!(top.positive("mtu").unwrap(), Some(1400));
        let mut range = top.section("ipam").unwrap().groups("ranges").unwrap().remove(0).remove(0);
        let error = range.required::<ipnet::IpNet>("subnet").unwrap_err().to_string();
        assert!(error.starts_with("ipam.ranges[0][0].subnet: \"x\""), "{error}");
        range.finish();
        top.finish();
        assert_eq!(Vec::from_iter(ignored.take()), ["ipam.ranges[0][0].colour"]);
    }
}
