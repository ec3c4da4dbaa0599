//! Settings from the command line and the files that it names.

mod files;
#[cfg(test)]
mod tests;

use std::path::Path;

use clap::{Arg, ArgAction, ArgMatches};
pub use holdfast_core::settings::Error;
use holdfast_core::settings::{self, Flag, OWN_FILE, Settings, Sources};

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
    let uses = |name: &str| matches.get_many::<String>(name).into_iter().flatten();
    let path = |name: &str| uses(name).next_back().filter(|path| !path.is_empty()).map(Path::new);
    let (drop_ins, passed_over) = path("config-dir").map(files::drop_ins).transpose()?.unwrap_or_default();
    let sources = Sources {
        config: path("config").map(files::read).transpose()?,
        drop_ins,
        flags: settings::flags().map(|flag| (flag.name, uses(flag.name).cloned().collect())).collect(),
        own: match path("holdfast-config") {
            Some(named) => Some(files::read(named)?),
            None => files::read_if_present(Path::new(OWN_FILE))?,
        },
    };
    let (mut settings, mut warnings) = settings::resolve(&sources)?;
    warnings.extend(passed_over);
    // The runtime and plugins are handed paths under the root, and their working folder is not ours.
    settings.root_dir = files::absolute(&settings.root_dir)?;
    Ok((settings, warnings))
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
