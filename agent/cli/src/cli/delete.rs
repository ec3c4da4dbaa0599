//! `holdfast delete`.

use clap::{Arg, ArgMatches, Command, value_parser};
use holdfast_core::local::item::Kind;
use holdfast_daemon::control::apply::Order;

use super::apply;
use super::exit::Outcome;
use super::logs::flag;

pub fn command() -> Command {
    let wait = Arg::new("wait").long("wait").value_name("BOOL").num_args(0..=1).require_equals(true);
    Command::new("delete")
        .about("Remove local pods and objects; the data of volumes stays")
        .args(apply::shared_args())
        .args([
            Arg::new("OBJECT")
                .num_args(1..)
                .required_unless_present("filename")
                .help("KIND NAME..., or KIND/NAME..., or the names of pods; a name may be NAMESPACE/NAME"),
            flag("ignore-not-found", "Pass over what is not there"),
            wait.value_parser(value_parser!(bool))
                .default_value("true")
                .default_missing_value("true")
                .help("Return only once the pods have left the node"),
        ])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let words: Vec<&str> = matches.get_many::<String>("OBJECT").into_iter().flatten().map(String::as_str).collect();
    let wait = matches.get_one("wait") == Some(&true);
    let ignore_not_found = matches.get_flag("ignore-not-found");
    apply::send(matches, "/v1/local/delete", Order { named: named(&words), wait, ignore_not_found, ..Order::default() })
}

fn named(words: &[&str]) -> Vec<(Kind, String)> {
    if let [first, names @ ..] = words
        && let Some(kind) = Kind::typed(first).filter(|_| !names.is_empty())
    {
        return names.iter().map(|name| (kind, (*name).into())).collect();
    }
    let with_kind = |word: &str| word.split_once('/').and_then(|(kind, name)| Some((Kind::typed(kind)?, name.into())));
    words.iter().map(|word| with_kind(word).unwrap_or((Kind::Pod, (*word).into()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_are_named_as_for_kubectl_and_a_bare_name_is_a_pods() {
        assert_eq!(named(&["cm", "a", "shop/b"]), [(Kind::ConfigMap, "a".into()), (Kind::ConfigMap, "shop/b".into())]);
        assert_eq!(named(&["secret/a", "shop/b"]), [(Kind::Secret, "a".into()), (Kind::Pod, "shop/b".into())]);
        assert_eq!(named(&["secret"]), [(Kind::Pod, "secret".into())]);
    }
}
