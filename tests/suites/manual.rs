//! Completions in the shells that they are for, and man pages in man.

use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

suite!(; holdfast_only: each_shell_completes_commands_and_flags, each_command_has_a_man_page);

fn holdfast() -> String {
    quote(Agent::chosen().program())
}

fn each_shell_completes_commands_and_flags(_: &Scope) {
    let folder = tempfile::tempdir().unwrap();
    let run = |script: &str| sh(&format!("cd {}; export HOME=$PWD; {script}", quote(folder.path())));
    run(&format!("for shell in bash zsh fish; do {} completions $shell >$shell; done", holdfast()));
    let bash = "source ./bash; COMP_WORDS=(holdfast reset --del); COMP_CWORD=2; _holdfast holdfast --del reset; echo $COMPREPLY";
    assert_eq!(run(&format!("bash -c {}", quote(bash))), "--delete-volumes");
    let fish = "source ./fish; complete -C 'holdfast joi'; complete -C 'holdfast reset --del'";
    let program = tool("shells/usr/bin/fish");
    let libraries = tool("shells/usr/lib");
    let fish =
        format!("LD_LIBRARY_PATH=$(echo {}/*-gnu) {} --no-config -c {}", quote(libraries), quote(program), quote(fish));
    assert_eq!(run(&format!("{fish} | cut -f 1")), "join\n--delete-volumes");
    assert_eq!(run(&format!("{} -fn ./zsh; head -n 1 zsh", quote(tool("shells/bin/zsh")))), "#compdef holdfast");
}

fn each_command_has_a_man_page(_: &Scope) {
    let folder = tempfile::tempdir().unwrap();
    let run = |script: &str| sh(&format!("cd {}; {script}", quote(folder.path())));
    run(&format!("{} manual man/man1", holdfast()));
    let commands =
        run(&format!("{} --help | sed -n '/^Commands/,/^$/s/^  \\([a-z-]*\\) .*/\\1/p' | grep -vx help", holdfast()));
    assert!(commands.lines().any(|it| it == "agent"), "{commands}");
    let show =
        |page: &str| run(&format!("groff -man -ww -rLL=400n -Tascii -P-cbou man/man1/{page}.1 2>&1 | tr -s ' '"));
    for command in commands.lines() {
        let page = show(&format!("holdfast-{command}"));
        assert!(page.contains(&format!("holdfast {command}")) && !page.contains("troff:"), "{page}");
        assert!(show("holdfast").contains(&format!("holdfast-{command}(1)")));
    }
    assert!(show("holdfast-join").contains("--discovery-token-ca-cert-hash"));
}
