//! Settings from the command line and the files that it names.

mod files;
pub mod guard;
pub mod last_good;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches};
pub use holdfast_core::settings::Error;
use holdfast_core::settings::{self, File, Flag, OWN_FILE, SETUP_FILE, Settings, Sources};

/// Every flag that the kubelet takes but `--help` and `--version`, and `--holdfast-config`.
/// Help shows only those that are honoured.
pub fn flags() -> Vec<Arg> {
    let files = [
        arg("config").value_name("FILE").help("A KubeletConfiguration in YAML or JSON; flags win over it"),
        arg("config-dir").value_name("FOLDER").help("A folder of *.conf drop-ins, applied over --config"),
        arg("holdfast-config").value_name("FILE").help(format!("holdfast's own settings [default: {OWN_FILE}]")),
    ];
    files.into_iter().chain(settings::flags().map(setting)).collect()
}

/// The settings in force, and the warnings to log. `matches` is of a command that has [`flags`].
pub fn load(matches: &ArgMatches) -> Result<(Settings, Vec<String>), Error> {
    let named = Named::by(matches);
    named.resolve(named.read()?)
}

/// The same, as they would be with this text in the file of `holdfast setup`.
pub fn load_with_setup(matches: &ArgMatches, text: &str) -> Result<(Settings, Vec<String>), Error> {
    let named = Named::by(matches);
    let setup = Some(File { path: SETUP_FILE.into(), bytes: text.into() });
    named.resolve(Files { setup, ..named.read()? })
}

/// What the command line says.
pub struct Named {
    config: Option<PathBuf>,
    config_dir: Option<PathBuf>,
    own: Option<PathBuf>,
    flags: BTreeMap<&'static str, Vec<String>>,
}

/// What the files that it names hold.
#[derive(Clone, Default, PartialEq)]
pub struct Files {
    config: Option<File>,
    drop_ins: Vec<File>,
    own: Option<File>,
    setup: Option<File>,
    /// Warnings of files that look like drop-ins.
    passed_over: Vec<String>,
}

impl Files {
    /// The kubelet's files of these, with holdfast's own of those.
    fn with(self, Files { own, setup, .. }: Self) -> Self {
        Self { own, setup, ..self }
    }
}

impl Named {
    pub fn by(matches: &ArgMatches) -> Self {
        let uses = |name: &str| matches.get_many::<String>(name).into_iter().flatten();
        let path = |name: &str| uses(name).next_back().filter(|path| !path.is_empty()).map(PathBuf::from);
        let given = settings::flags().map(|flag| (flag.name, Vec::from_iter(uses(flag.name).cloned())));
        let flags = given.filter(|(_, values)| !values.is_empty()).collect();
        Self { config: path("config"), config_dir: path("config-dir"), own: path("holdfast-config"), flags }
    }

    /// The root folder, which no file can set.
    pub fn root(&self) -> PathBuf {
        let usual = || settings::flags().find(|it| it.name == "root-dir").map(|it| it.default.into());
        self.flags.get("root-dir").and_then(|all| all.last()).map(PathBuf::from).or_else(usual).unwrap_or_default()
    }

    fn paths(&self) -> Vec<PathBuf> {
        let own = self.own.clone().unwrap_or_else(|| OWN_FILE.into());
        self.config.iter().chain(&self.config_dir).cloned().chain([own, SETUP_FILE.into()]).collect()
    }

    fn read(&self) -> Result<Files, Error> {
        Ok(self.read_kubelets()?.with(self.read_own()?))
    }

    fn read_kubelets(&self) -> Result<Files, Error> {
        let (drop_ins, passed_over) = self.config_dir.as_deref().map(files::drop_ins).transpose()?.unwrap_or_default();
        Ok(Files {
            config: self.config.as_deref().map(files::read).transpose()?,
            drop_ins,
            passed_over,
            ..Files::default()
        })
    }

    fn read_own(&self) -> Result<Files, Error> {
        let own = match &self.own {
            Some(named) => Some(files::read(named)?),
            None => files::read_if_present(Path::new(OWN_FILE))?,
        };
        Ok(Files { own, setup: files::read_if_present(Path::new(SETUP_FILE))?, ..Files::default() })
    }

    /// The settings that these files make, and the warnings to log.
    pub fn resolve(
        &self,
        Files { config, drop_ins, own, setup, passed_over }: Files,
    ) -> Result<(Settings, Vec<String>), Error> {
        let (mut settings, mut warnings) =
            settings::resolve(&Sources { config, drop_ins, flags: self.flags.clone(), own, setup })?;
        warnings.extend(passed_over);
        // The runtime and plugins are handed paths under the root, and their working folder is not ours.
        settings.root_dir = files::absolute(&settings.root_dir)?;
        Ok((settings, warnings))
    }
}

/// A flag as pflag takes it: any number of times, and with whatever word follows as its value.
fn arg(name: &'static str) -> Arg {
    Arg::new(name).long(name).aliases(with_underscores(name)).action(ArgAction::Append).allow_hyphen_values(true)
}

fn setting(flag: Flag) -> Arg {
    let field = flag.field.map(|field| format!("Sets {field}"));
    let default = (!flag.default.is_empty()).then(|| format!("[default: {}]", flag.default));
    let help = field.into_iter().chain(default).collect::<Vec<_>>().join(" ");
    let arg = arg(flag.name).short((flag.name == "v").then_some('v')).help(help).hide(!flag.is_honoured);
    if flag.is_switch {
        arg.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true")
    } else {
        arg.value_name("VALUE")
    }
}

/// The other spellings of a name, in which any dash may be an underscore.
fn with_underscores(name: &str) -> impl Iterator<Item = String> {
    let mut words = name.split('-');
    let first = words.next().map(String::from).into_iter().collect();
    let spellings: Vec<String> = words.fold(first, |starts, word| {
        starts.iter().flat_map(|start| [format!("{start}-{word}"), format!("{start}_{word}")]).collect()
    });
    spellings.into_iter().skip(1)
}
