//! The verbs of the specification, over the plugins of one network.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::bundled::Program;
use crate::config::{Network, Plugin};
use crate::error::Error;
use crate::exec::find;
use crate::invoke::Invocation;
use crate::json::Object;
use crate::lock::{Held, Turn};
use crate::record::Key;
use crate::result::Attached;
use crate::version::Version;

/// VERSION and STATUS change nothing, and the node's readiness waits for them.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(10);

/// A network, and where its plugins are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Chain {
    pub network: Network,
    /// Empty where only the bundled plugins may run, whatever is installed.
    pub bin_dirs: Vec<PathBuf>,
}

/// What the runtime says about one interface of one sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    #[serde(flatten)]
    pub key: Key,
    pub netns: String,
    pub args: String,
    pub capability_args: Object,
}

impl Attachment {
    /// The UID of the pod, where a CRI runtime asks.
    pub fn pod(&self) -> Option<&str> {
        self.args.split(';').find_map(|pair| pair.strip_prefix("K8S_POD_UID=")).filter(|uid| !uid.is_empty())
    }

    /// Whether the two belong to one pod, or want one host port.
    pub fn is_rival_of(&self, other: &Attachment) -> bool {
        (self.pod().is_some() && self.pod() == other.pod())
            || self.host_ports().any(|port| other.host_ports().any(|theirs| theirs == port))
    }

    /// containerd writes the field's name with a capital, and Go's plugins read either.
    fn host_ports(&self) -> impl Iterator<Item = u64> {
        let mappings = self.capability_args.get("portMappings").and_then(Value::as_array).into_iter().flatten();
        mappings.filter_map(|it| it["hostPort"].as_u64().or(it["HostPort"].as_u64()))
    }
}

/// An attachment, and the lock under which plugins work on it.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub attachment: &'a Attachment,
    pub turn: Option<&'a Turn>,
}

/// An ADD that stopped part of the way.
pub struct Halted {
    pub error: Error,
    /// How many plugins were started, the failed one included.
    pub started: usize,
    pub result: Option<Attached>,
}

impl Chain {
    /// Fails unless every plugin, and every IPAM plugin, can be run.
    pub fn installed(&self) -> Result<(), Error> {
        let foreign = self.programs().into_iter().filter(|name| Program::behind(name, &self.bin_dirs).is_none());
        Error::gather(foreign.map(|program| {
            find(program, &self.bin_dirs).map(drop).map_err(|error| error.within(format!("plugin {program}")))
        }))
    }

    pub fn programs(&self) -> std::collections::BTreeSet<&str> {
        self.network.plugins.iter().flat_map(Plugin::programs).collect()
    }

    /// `passage` is let go once the plugin that gives out addresses has run.
    pub fn add(
        &self,
        subject: Subject,
        mut result: Option<Attached>,
        mut passage: Option<Held>,
    ) -> Result<Attached, Box<Halted>> {
        let read = |printed: &[u8]| Attached::read(serde_json::from_slice(printed)?, self.network.cni_version);
        for (index, plugin) in self.network.plugins.iter().enumerate() {
            match self.run_on("ADD", plugin, subject, result.as_ref(), read) {
                Ok(next) => result = Some(next),
                Err(error) => return Err(Box::new(Halted { error, started: index + 1, result })),
            }
            passage.take_if(|_| index == self.network.addressing());
        }
        Ok(result.unwrap_or_default())
    }

    /// DEL of the first `count` plugins, last first. Each runs as the iterator reaches it, so the
    /// caller decides whether a failure stops the rest.
    pub fn del<'a>(
        &'a self,
        subject: Subject<'a>,
        result: Option<&'a Attached>,
        count: usize,
    ) -> impl Iterator<Item = Result<(), Error>> + 'a {
        let result = result.filter(|_| self.network.cni_version.has_check());
        let plugins = self.network.plugins.iter().take(count).rev();
        plugins.map(move |plugin| self.run_on("DEL", plugin, subject, result, |_| Ok(())))
    }

    /// False where the network has no CHECK.
    pub fn check(&self, subject: Subject, result: &Attached) -> Result<bool, Error> {
        if self.network.disable_check || !self.network.cni_version.has_check() {
            return Ok(false);
        }
        let mut plugins = self.network.plugins.iter();
        plugins.try_for_each(|plugin| self.run_on("CHECK", plugin, subject, Some(result), |_| Ok(())))?;
        Ok(true)
    }

    pub fn status(&self) -> Result<(), Error> {
        if !self.network.cni_version.has_status_and_gc() {
            return self.network.plugins.iter().try_for_each(|plugin| self.judge(plugin));
        }
        let mut plugins = self.network.plugins.iter();
        plugins.try_for_each(|plugin| self.run("STATUS", plugin.kind(), &self.input(plugin), None, |_| Ok(())))
    }

    /// A bundled plugin can say what it would refuse at any version.
    fn judge(&self, plugin: &Plugin) -> Result<(), Error> {
        let ours = Program::behind(plugin.kind(), &self.bin_dirs);
        let outcome = ours.map_or(Ok(()), |it| it.judge(self.invocation("STATUS", None), &self.input(plugin)));
        outcome.map_err(|error| error.within(format!("network {}: plugin {}", self.network.name, plugin.kind())))
    }

    pub fn has_gc(&self) -> bool {
        self.network.cni_version.has_status_and_gc() && !self.network.disable_gc
    }

    pub fn gc(&self, valid: &[Key]) -> Result<(), Error> {
        Error::gather(self.network.plugins.iter().map(|plugin| {
            let mut input = self.input(plugin);
            // The specification once gave the second name, and libcni sends both.
            for name in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
                input.insert(name.into(), json!(valid));
            }
            self.run("GC", plugin.kind(), &input, None, |_| Ok(()))
        }))
    }

    /// The versions that a program shares with us.
    pub fn versions_of(&self, program: &str) -> Result<Vec<Version>, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Answer {
            cni_version: Option<String>,
            supported_versions: Option<Vec<String>>,
        }
        let input = Object::from_iter([("cniVersion".to_owned(), json!(Version::LATEST))]);
        let answer = self.run("VERSION", program, &input, None, |printed| Ok(serde_json::from_slice(printed)?));
        match answer {
            Ok(Answer { supported_versions: Some(all), .. }) => Ok(all.iter().flat_map(|v| v.parse()).collect()),
            // 0.2.0 brought VERSION, at first with no list in its answer.
            Ok(Answer { cni_version: Some(own), .. }) if own == "0.2.0" => Ok(vec![Version::V0_1_0, Version::V0_2_0]),
            Ok(_) => Ok(Vec::new()),
            Err(error) if error.to_string().contains("unknown CNI_COMMAND: VERSION") => Ok(vec![Version::V0_1_0]),
            Err(error) => Err(error),
        }
    }

    /// `capabilities` stays in, as libcni leaves it: plugins that delegate read it.
    fn input(&self, plugin: &Plugin) -> Object {
        let mut input = plugin.fields().clone();
        input.insert("name".into(), json!(self.network.name));
        input.insert("cniVersion".into(), json!(self.network.cni_version));
        input
    }

    fn run_on<T>(
        &self,
        verb: &str,
        plugin: &Plugin,
        subject: Subject,
        previous: Option<&Attached>,
        read: impl FnOnce(&[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut input = self.input(plugin);
        let offered = &subject.attachment.capability_args;
        let wanted: Object =
            plugin.capabilities().filter_map(|name| Some((name.to_owned(), offered.get(name)?.clone()))).collect();
        if !wanted.is_empty() {
            input.insert("runtimeConfig".into(), Value::Object(wanted));
        }
        if let Some(previous) = previous {
            let shaped = previous.at(self.network.cni_version);
            input.insert("prevResult".into(), shaped.map_err(|error| error.within(self.blame(plugin.kind(), verb)))?);
        }
        self.run(verb, plugin.kind(), &input, Some(subject), read)
    }

    fn run<T>(
        &self,
        verb: &str,
        program: &str,
        input: &Object,
        subject: Option<Subject>,
        read: impl FnOnce(&[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let outcome = self.invocation(verb, subject).run(program, input, read);
        outcome.map_err(|error| error.within(self.blame(program, verb)))
    }

    fn invocation<'a>(&'a self, verb: &'a str, subject: Option<Subject<'a>>) -> Invocation<'a> {
        let (container_id, netns, ifname, args) = match subject.map(|subject| subject.attachment) {
            Some(of) => (&*of.key.container_id, &*of.netns, &*of.key.ifname, &*of.args),
            // Early plugins want these set whatever the verb.
            None if verb == "VERSION" => ("none", "none", "none", ""),
            None => ("", "", "", ""),
        };
        let timeout = Duration::from_secs(self.network.plugin_timeout_seconds.into());
        let timeout = if matches!(verb, "VERSION" | "STATUS") { timeout.min(QUESTION_TIMEOUT) } else { timeout };
        let turn = subject.and_then(|subject| subject.turn);
        Invocation { verb, container_id, netns, ifname, args, bin_dirs: &self.bin_dirs, timeout, turn }
    }

    fn blame(&self, program: &str, verb: &str) -> String {
        format!("network {}: plugin {program}: {verb}", self.network.name)
    }
}
