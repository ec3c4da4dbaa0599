//! containerd's configuration, changed in place. Each change is noted in a comment at the top, so that it can be undone
//! whatever else has been edited since.

use std::fmt;

use holdfast_formats::{Invalid, invalid, shim};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Key, Table, TableLike, Value};

pub const FILE: &str = "/etc/containerd/config.toml";
const ADDED: &str = "# `holdfast setup` added: ";
const CHANGED: &str = "# `holdfast setup` changed: ";
const RUNC: &str = "io.containerd.runc.v2";
const DISABLED: &str = "disabled_plugins";
const SHIM: &str = "runtime_path";
const PASSED: &str = "pod_annotations";
const SAMPLING: [&str; 3] = ["plugins", "io.containerd.cri.v1.runtime", "stats_collect_period"];
/// Those whose mounts need no loop device and no helper.
const SNAPSHOTTERS: [&str; 5] = ["overlayfs", "native", "btrfs", "zfs", "devmapper"];

type Path = Vec<String>;

#[derive(Clone)]
pub struct Config {
    document: DocumentMut,
    /// Each key, with what it had. A table comes before its keys.
    notes: Vec<(Path, Option<Value>)>,
}

/// The first numbers in what `containerd --version` prints.
pub fn release(said: &str) -> Vec<u32> {
    let word = said.split(' ').nth(2).unwrap_or_default().trim_start_matches('v');
    word.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse().ok()).take(3).collect()
}

fn is_cri(plugin: &Value) -> bool {
    plugin.as_str().is_some_and(|it| it == "cri" || it.ends_with(".v1.cri") || it.starts_with("io.containerd.cri."))
}

fn is_for_shim(annotation: &Value) -> bool {
    annotation.as_str().is_some_and(|it| shim::ANNOTATIONS.contains(&it))
}

fn note(line: &str) -> Option<(Path, Option<Value>)> {
    let (keys, earlier) = match line.strip_prefix(CHANGED) {
        Some(rest) => {
            rest.split_once(" from ").and_then(|(keys, value)| Some((keys, Some(value.trim().parse().ok()?))))?
        }
        None => (line.strip_prefix(ADDED)?, None),
    };
    Some((Key::parse(keys.trim()).ok()?.iter().map(|it| it.get().into()).collect(), earlier))
}

impl Config {
    pub fn read(text: &str) -> Result<Self, Invalid> {
        let rest: String = text.split_inclusive('\n').filter(|it| note(it).is_none()).collect();
        let document = rest.parse().map_err(|error: toml_edit::TomlError| invalid!("{}", error.message()))?;
        Ok(Self { document, notes: text.lines().filter_map(note).collect() })
    }

    fn get(&self, path: &[String]) -> Option<&Item> {
        path.iter().try_fold(self.document.as_item(), |item, key| item.get(key))
    }

    fn table(&mut self, path: &[String]) -> Option<&mut dyn TableLike> {
        let top: &mut dyn TableLike = self.document.as_table_mut();
        path.iter().try_fold(top, |table, key| table.get_mut(key)?.as_table_like_mut())
    }

    /// A key under the plugin that runs pods, whose name has changed with each version of the format.
    fn of_cri(&self, keys: &[&str]) -> Path {
        let plugin = match self.document.get("version").and_then(Item::as_integer) {
            None | Some(..=1) => "cri",
            Some(2) => "io.containerd.grpc.v1.cri",
            Some(_) => "io.containerd.cri.v1.runtime",
        };
        ["plugins", plugin].iter().chain(keys).map(|it| (*it).into()).collect()
    }

    fn text(&self, path: &[String]) -> Option<&str> {
        self.get(path)?.as_str().filter(|it| !it.is_empty())
    }

    /// The name of the handler that pods get by default.
    pub fn handler(&self) -> &str {
        self.text(&self.of_cri(&["containerd", "default_runtime_name"])).unwrap_or("runc")
    }

    pub fn network_folder(&self) -> Option<&str> {
        self.text(&self.of_cri(&["cni", "conf_dir"]))
    }

    pub fn state_folder(&self) -> &str {
        self.text(&["state".into()]).unwrap_or("/run/containerd")
    }

    fn of_handler(&self, handler: &str, keys: &[&str]) -> Path {
        self.of_cri(&[&["containerd", "runtimes", handler], keys].concat())
    }

    /// A key of the default handler.
    fn usual(&self, keys: &[&str]) -> Path {
        self.of_handler(self.handler(), keys)
    }

    pub fn uses_systemd(&self) -> bool {
        self.get(&self.usual(&["options", "SystemdCgroup"])).and_then(Item::as_bool) == Some(true)
    }

    fn passed_annotations(&self) -> Array {
        self.get(&self.usual(&[PASSED])).and_then(Item::as_array).cloned().unwrap_or_default()
    }

    pub fn uses_shim(&self) -> bool {
        let passed = self.passed_annotations().iter().filter(|it| is_for_shim(it)).count();
        self.text(&self.usual(&[SHIM])) == Some(shim::INSTALLED) && passed >= shim::ANNOTATIONS.len()
    }

    /// Why holdfast's shim cannot stand in for the default handler's.
    pub fn against_shim(&self) -> Option<String> {
        let rules: [(&[&str], &str); 5] = [
            (&["runtime_type"], RUNC),
            (&[SHIM], shim::INSTALLED),
            (&["sandboxer"], "podsandbox"),
            (&["sandbox_mode"], "podsandbox"),
            (&["options", "ShimCgroup"], ""),
        ];
        let of_images = ["plugins", "io.containerd.cri.v1.images", "snapshotter"].map(String::from).into();
        let places = [self.usual(&["snapshotter"]), self.of_cri(&["containerd", "snapshotter"]), of_images];
        if let Some(name) = places.iter().find_map(|it| self.text(it)).filter(|it| !SNAPSHOTTERS.contains(it)) {
            return Some(format!("it cannot mount what the snapshotter {name} gives"));
        }
        rules.into_iter().find_map(|(keys, usual)| {
            let value = self.text(&self.usual(keys)).filter(|it| *it != usual)?;
            Some(format!("containerd's handler {} has {} = {value:?}", self.handler(), keys.join(".")))
        })
    }

    pub fn names_oci_runtime(&self) -> bool {
        self.text(&self.usual(&["options", "BinaryName"])).is_some()
    }

    /// From 2.3, and unless told otherwise, it reads each container's cgroup every second, for a rate that the agent
    /// works out itself.
    pub fn samples_all_the_time(&self) -> bool {
        self.get(&SAMPLING.map(String::from)).and_then(Item::as_str) == Some("")
    }

    pub fn sample_seldom(&mut self) -> Result<(), Invalid> {
        self.set(&SAMPLING.map(String::from), "1m".into())
    }

    pub fn serves_cri(&self) -> bool {
        self.document.get(DISABLED).and_then(Item::as_array).is_none_or(|all| !all.iter().any(is_cri))
    }

    pub fn is_changed(&self) -> bool {
        !self.notes.is_empty()
    }

    /// Docker's package of containerd has it off.
    pub fn serve_cri(&mut self) -> Result<(), Invalid> {
        let Some(all) = self.document.get(DISABLED).and_then(Item::as_array) else { return Ok(()) };
        self.set(&[DISABLED.into()], without(all, is_cri).into())
    }

    fn set_in_handler(&mut self, handler: &str, keys: &[&str], value: Value) -> Result<(), Invalid> {
        if self.document.is_empty() {
            self.set(&["version".into()], 2.into())?;
        }
        // Before version 2, a handler that the file names has none of the defaults. One that it names already stays as it is.
        if handler == "runc" && self.get(&self.of_handler(handler, &[])).is_none() {
            self.set(&self.of_handler(handler, &["runtime_type"]), RUNC.into())?;
        }
        self.set(&self.of_handler(handler, keys), value)
    }

    pub fn use_systemd(&mut self, handler: &str, is_wanted: bool) -> Result<(), Invalid> {
        self.set_in_handler(handler, &["options", "SystemdCgroup"], is_wanted.into())
    }

    /// `effective` is what containerd makes of this file.
    pub fn use_shim(&mut self, effective: &Self) -> Result<(), Invalid> {
        let mut passed = without(&effective.passed_annotations(), is_for_shim);
        passed.extend(shim::ANNOTATIONS);
        passed.fmt();
        self.set_in_handler(effective.handler(), &[SHIM], shim::INSTALLED.into())?;
        self.set_in_handler(effective.handler(), &[PASSED], passed.into())
    }

    fn set(&mut self, path: &[String], value: Value) -> Result<(), Invalid> {
        for length in 1..path.len() {
            if self.get(&path[..length]).is_none() {
                let is_inline = self.get(&path[..length - 1]).is_some_and(Item::is_inline_table);
                let mut table = Table::new();
                table.set_implicit(true);
                self.note_and_put(&path[..length], if is_inline { InlineTable::new().into() } else { table.into() })?;
            }
        }
        // A table that the file names only through those below it gets a heading.
        let above = &path[..path.len() - 1];
        let is_unnamed = self.get(above).and_then(Item::as_table).is_some_and(|it| it.is_implicit() && !it.is_dotted());
        if is_unnamed && !above.is_empty() && self.notes.iter().all(|it| it.0 != above) {
            self.notes.push((above.into(), None));
        }
        self.note_and_put(path, value.into())
    }

    fn note_and_put(&mut self, path: &[String], item: Item) -> Result<(), Invalid> {
        let mut earlier = self.get(path).and_then(Item::as_value).cloned();
        earlier.iter_mut().for_each(|it| it.decor_mut().clear());
        // A note has one line.
        earlier.iter_mut().filter_map(Value::as_array_mut).for_each(|it| it.fmt());
        self.put(path, item).ok_or_else(|| invalid!("{} is not in a table", path.join(".")))?;
        if self.notes.iter().all(|it| it.0 != path) {
            self.notes.push((path.into(), earlier));
        }
        Ok(())
    }

    /// A value that is replaced keeps its place and its comments.
    fn put(&mut self, path: &[String], mut item: Item) -> Option<()> {
        let (key, above) = path.split_last()?;
        let table = self.table(above)?;
        match table.get_mut(key) {
            Some(old) => {
                if let (Some(new), Some(old)) = (item.as_value_mut(), old.as_value()) {
                    *new.decor_mut() = old.decor().clone();
                }
                *old = item;
            }
            None => drop(table.insert(key, item)),
        }
        Some(())
    }

    /// What has been edited since stays, with the keys that it depends on.
    pub fn undo(&mut self) {
        while let Some((path, earlier)) = self.notes.pop() {
            let Some((key, above)) = path.split_last() else { continue };
            let Some(now) = self.get(&path).cloned() else { continue };
            let has_company = self.table(above).is_some_and(|it| it.len() > 1);
            let is_needed = match key.as_str() {
                "version" => has_company,
                "runtime_type" => has_company || now.as_str() != Some(RUNC),
                _ => now.as_table_like().is_some_and(|it| !it.is_empty()),
            };
            let value = match (key.as_str(), earlier, now.as_array()) {
                (DISABLED, Some(Value::Array(earlier)), Some(now)) => Some(with_cri_as_in(&earlier, now).into()),
                (SHIM, ..) if now.as_str() != Some(shim::INSTALLED) => continue,
                (PASSED, earlier, Some(now)) => {
                    Some(without(now, is_for_shim)).filter(|it| !it.is_empty()).map(Value::from).or(earlier)
                }
                (_, earlier, _) => earlier,
            };
            match value {
                Some(value) => _ = self.put(&path, value.into()),
                None if !is_needed => _ = self.table(above).map(|it| it.remove(key)),
                None => {
                    _ = self.table(above).and_then(|it| it.get_mut(key)?.as_table_mut()).map(|it| it.set_implicit(true))
                }
            }
        }
    }
}

fn without(all: &Array, is_unwanted: fn(&Value) -> bool) -> Array {
    let mut others = Array::from_iter(all.iter().filter(|it| !is_unwanted(it)).cloned());
    others.fmt();
    others
}

fn with_cri_as_in(earlier: &Array, now: &Array) -> Array {
    let mut all = without(now, is_cri);
    earlier
        .iter()
        .enumerate()
        .filter(|it| is_cri(it.1))
        .for_each(|(place, it)| all.insert(place.min(all.len()), it.clone()));
    all.fmt();
    all
}

impl fmt::Display for Config {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (path, earlier) in &self.notes {
            let keys = Vec::from_iter(path.iter().map(|it| Key::new(it).to_string())).join(".");
            match earlier {
                Some(value) => writeln!(out, "{CHANGED}{keys} from {value}")?,
                None => writeln!(out, "{ADDED}{keys}")?,
            }
        }
        self.document.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 8] = [
        "",
        "# Docker's.\ndisabled_plugins = [\"cri\", \"opt\"] # ours\n\n#root = \"/var/lib/containerd\"\n",
        "version = 2\n\n[plugins]\n  [plugins.\"io.containerd.grpc.v1.cri\".cni]\n    bin_dir = \"/usr/lib/cni\"\n",
        "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\ncontainerd = {snapshotter = \"zfs\"}\n",
        "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\n  SystemdCgroup = false  # why\n",
        "version = 3\nplugins.'io.containerd.cri.v1.runtime'.containerd.default_runtime_name = 'crun'\n",
        "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc]\npod_annotations = ['a.*']\n",
        "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n",
    ];

    fn set_up(text: &str) -> String {
        let mut config = Config::read(text).unwrap();
        if !config.serves_cri() {
            config.serve_cri().unwrap();
        }
        let handler = config.handler().to_owned();
        config.use_shim(&Config::read(text).unwrap()).unwrap();
        config.use_systemd(&handler, true).unwrap();
        config.to_string()
    }

    fn undone(text: &str) -> String {
        let mut config = Config::read(text).unwrap();
        config.undo();
        config.to_string()
    }

    #[test]
    fn each_form_of_the_file_gets_the_driver_once_and_is_given_back() {
        for text in FILES {
            let after = set_up(text);
            let config = Config::read(&after).unwrap();
            assert!(config.uses_systemd() && config.uses_shim() && config.serves_cri(), "{after}");
            assert_eq!(set_up(&after), after);
            // A table within one line may get other spaces.
            assert_eq!(undone(&after).replace(" }", "}"), text, "{after}");
        }
    }

    #[test]
    fn an_undo_keeps_what_was_added_since_also_with_other_line_ends() {
        let edited = (set_up("") + "BinaryName = \"crun\"\n").replace('\n', "\r\n");
        let table = "plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc";
        let kept = format!("version = 2 [{table}] runtime_type = \"{RUNC}\" [{table}.options] BinaryName = \"crun\"");
        assert_eq!(Vec::from_iter(undone(&edited).split_whitespace()).join(" "), kept);
        let edited = set_up(FILES[1]).replace("= [\"opt\"]", "= [\"opt\", \"zfs\"]");
        assert_eq!(undone(&edited), FILES[1].replace("\"opt\"", "\"opt\", \"zfs\""));
    }

    #[test]
    fn a_release_is_read_as_each_packager_writes_it() {
        assert_eq!(release("containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+deb12u1"), [1, 6, 20]);
        assert_eq!(release("containerd containerd.io v2.1.5-rc.1 fcd43222"), [2, 1, 5]);
    }

    #[test]
    fn a_handler_of_another_kind_keeps_its_shim() {
        let against = |line: &str| {
            let table = "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]";
            Config::read(&format!("version = 3\n{table}\n{line}")).unwrap().against_shim()
        };
        assert_eq!(
            against("runtime_type = 'io.containerd.runc.v2'\nruntime_path = ''\nsandboxer = 'podsandbox'"),
            None
        );
        assert_eq!(
            against("options.ShimCgroup = '/a'").unwrap(),
            "containerd's handler runc has options.ShimCgroup = \"/a\""
        );
        for line in [
            "runtime_type = 'io.containerd.kata.v2'",
            "runtime_path = '/own'",
            "sandboxer = 'shim'",
            "snapshotter = 'blockfile'",
        ] {
            assert!(against(line).is_some(), "{line}");
        }
    }

    #[test]
    fn a_file_that_cannot_take_the_change_is_refused() {
        assert!(Config::read("version = ").is_err());
        let refusal = Config::read("version = 2\nplugins = 3").unwrap().use_systemd("runc", true).unwrap_err();
        assert_eq!(refusal.to_string(), "plugins.io.containerd.grpc.v1.cri is not in a table");
    }
}
