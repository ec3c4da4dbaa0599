//! `holdfast completions` and `holdfast manual`, both made from the commands' own help.

use std::io;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::aot::{Bash, Fish, Generator, Zsh};
use holdfast_sys::file::{At, make_folder};

use super::exit::{Exit, Outcome};
use super::output::print;

const EXIT_CODES: &str = "Exit codes: 0 all is well; 1 the thing asked about is not well, or the action failed; \
                          2 wrong usage; 3 the agent cannot be reached; 4 no such name, or an ambiguous one.";

pub fn completions_command() -> Command {
    Command::new("completions")
        .about("Print a script that lets a shell complete commands and flags")
        .arg(Arg::new("SHELL").required(true).value_parser(["bash", "zsh", "fish"]))
}

pub fn completions(matches: &ArgMatches) -> Outcome {
    let shell: &dyn Generator = match matches.get_one::<String>("SHELL").map(String::as_str) {
        Some("zsh") => &Zsh,
        Some("fish") => &Fish,
        _ => &Bash,
    };
    let mut command = super::command().bin_name("holdfast").disable_help_subcommand(true);
    let mut script = Vec::new();
    command.build();
    shell.try_generate(&command, &mut script).map_err(|error| error.to_string())?;
    print(&String::from_utf8_lossy(&script))?;
    Ok(Exit::Well)
}

pub fn command() -> Command {
    let folder = Arg::new("FOLDER").required(true).value_parser(value_parser!(PathBuf));
    Command::new("manual")
        .about("Write a man page for each command")
        .arg(folder.help("Where the pages go, such as /usr/local/share/man/man1"))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let Some(folder) = matches.get_one::<PathBuf>("FOLDER") else { return Ok(Exit::Usage) };
    let mut command = super::command().disable_help_subcommand(true).after_long_help(EXIT_CODES);
    command.build();
    make_folder(folder, 0o755).and_then(|()| write_pages(&command, folder)).map_err(|error| error.to_string())?;
    Ok(Exit::Well)
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let page = clap_mangen::Man::new(command.clone()).source(concat!("holdfast ", env!("CARGO_PKG_VERSION")));
    let path = folder.join(page.get_filename());
    let mut text = Vec::new();
    page.render(&mut text)?;
    std::fs::write(&path, text).at(&path)?;
    command.get_subcommands().filter(|it| !it.is_hide_set()).try_for_each(|it| write_pages(it, folder))
}
