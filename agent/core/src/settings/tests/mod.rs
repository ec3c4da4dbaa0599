mod manual;
mod merging;
mod verdicts;

use super::*;

const HEAD: &str = "kind: KubeletConfiguration\napiVersion: kubelet.config.k8s.io/v1beta1\n";

fn file(path: &str, text: &str) -> File {
    File { path: path.into(), bytes: text.into() }
}

/// The bodies of a configuration and then its drop-ins, and flags as `name=value`.
fn sources(bodies: &[&str], given: &[&'static str]) -> Sources {
    let mut files = bodies.iter().enumerate().map(|(n, body)| file(&format!("/etc/k/{n}"), &format!("{HEAD}{body}")));
    let mut sources = Sources { config: files.next(), drop_ins: files.collect(), ..Sources::default() };
    for (name, value) in given.iter().map(|flag| flag.split_once('=').unwrap()) {
        sources.flags.entry(name).or_default().push(value.into());
    }
    sources
}

fn settings(bodies: &[&str], given: &[&'static str]) -> Settings {
    resolve(&sources(bodies, given)).unwrap().0
}
