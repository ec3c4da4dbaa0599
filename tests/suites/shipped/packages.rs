//! What `hack/package` makes, and an agent that is installed by other means.

use std::collections::BTreeSet;

use holdfast_tests::image::architecture;
use holdfast_tests::prelude::*;

use super::{built, new_folder, package, try_package};

suite!(; holdfast_only:
    the_three_formats_hold_the_same_and_the_tarballs_agent_runs_a_pod,
    what_cannot_be_packaged_is_named_and_nothing_is_made,
    an_agent_with_no_plugin_beside_it_gives_pods_a_network,
);

/// For `find`, to leave out the two files that only a .deb has.
const DEBIANS: &str = "! -name changelog.gz ! -path '*/lintian/*'";

/// On a host that has only a runtime.
fn runs_a_pod(t: &Scope, agent: std::path::PathBuf) {
    let node = t.standalone(NodeSpec { agent: Agent::Holdfast(agent), subcommand: true, ..t.spec() });
    node.remove_network();
    let pod = node.add_manifest(&pod("till", &serving("echo open"), json!({}), json!({})));
    node.start_agent();
    until("the pod's page", || node.page_of(&pod).as_deref() == Some("open"));
}

fn the_three_formats_hold_the_same_and_the_tarballs_agent_runs_a_pod(t: &Scope) {
    let made = package("--version 1.2.3-rc.1 deb rpm tar");
    let [deb, rpm, tar] =
        ["deb", "rpm", "xz"].map(|it| quote(made.iter().find(|file| file.extension().unwrap() == it).unwrap()));
    let checked = sh(&format!("cd {}; sha256sum --check SHA256SUMS", quote(made[0].parent().unwrap())));
    assert_eq!(checked.lines().count(), 3);
    let fields = sh(&format!("dpkg-deb --show --showformat '${{Version}} ${{Architecture}} ${{Depends}}' {deb}"));
    assert!(fields.starts_with(&format!("1.2.3~rc.1 {} libc6 (>= 2.3", architecture())), "{fields}");
    let changes =
        sh(&format!("dpkg-deb --fsys-tarfile {deb} | tar -xO ./usr/share/doc/holdfast/changelog.gz | gunzip"));
    let signature = format!("\n -- {}  ", sh(&format!("dpkg-deb --field {deb} Maintainer")));
    assert!(changes.starts_with("holdfast (1.2.3~rc.1) ") && changes.contains(&signature), "{changes}");

    let folder = new_folder();
    let in_folder = |script: &str| sh(&format!("cd {}; {script}", quote(&folder)));
    // Each is installed and removed in a root of its own. Only the machine's systemd could run their scripts.
    let dpkg = "dpkg --root=$PWD/deb --log=/dev/null --force-script-chrootless";
    let rpm_in = "rpm --root $PWD/rpm";
    in_folder(&format!(
        "mkdir -p deb/var/lib/dpkg rpm tar/usr; {dpkg} --force-depends --install {deb}; {dpkg} --verify holdfast
         {rpm_in} --install --nodeps --noscripts --includedocs {rpm}; tar -C tar/usr --strip-components=1 -xf {tar}"
    ));
    let files = |format: &str| -> BTreeSet<String> {
        let all = in_folder(&format!("cd {format}/usr; find . -type f {DEBIANS} -printf '%P %m %u\\n'"));
        all.replace("vendor-completions", "site-functions")
            .replace("copyright", "LICENSE")
            .lines()
            .map(Into::into)
            .collect()
    };
    assert_eq!(files("rpm"), files("tar"));
    let packaged = files("tar");
    // A machine's dpkg may be set to leave out manuals.
    let listed = sh(&format!("dpkg-deb --contents {deb} | grep -c '^-.* root/root .* ./usr/'"));
    assert!(files("deb").is_subset(&packaged) && listed == (packaged.len() + 2).to_string(), "{:?}", files("deb"));
    for file in ["bin/holdfast-csi 755", "share/man/man1/holdfast.1.gz 644", "share/zsh/site-functions/_holdfast 644"] {
        assert!(packaged.contains(&format!("{file} root")), "{file}: {packaged:?}");
    }
    for format in ["deb", "rpm"] {
        in_folder(&format!(
            "cmp {format}/etc/crio/crio.conf.d/50-holdfast.conf tar/usr/share/holdfast/deploy/cri-o.conf"
        ));
    }
    let licenses = in_folder("cat tar/usr/share/doc/holdfast/CRATE-LICENSES");
    let of_tokio = licenses.split("==== ").find(|it| it.starts_with("tokio 1")).unwrap();
    assert!(of_tokio.contains("Permission is hereby granted") && !licenses.contains("==== tempfile "), "{of_tokio}");
    for (format, prefix) in [("deb", "/usr"), ("rpm", "/usr"), ("tar", "/usr/local")] {
        in_folder(&format!("grep ^ExecStart={prefix}/bin/holdfast {format}/usr/lib/systemd/system/holdfast.service"));
        in_folder(&format!("grep holdfast-csi:1.2.3-rc.1 {format}/usr/share/holdfast/deploy/csi/daemonset.yaml"));
    }
    let left = in_folder(&format!(
        "touch deb/etc/kubernetes/manifests/own.yaml rpm/etc/kubernetes/manifests/own.yaml
         {dpkg} --purge holdfast >&2; {rpm_in} --erase --noscripts holdfast
         find deb rpm -type f ! -path '*/var/lib/dpkg/*' ! -path '*/.rpmdb/*' ! -path '*/lib/rpm/*'"
    ));
    assert_eq!(left, "deb/etc/kubernetes/manifests/own.yaml\nrpm/etc/kubernetes/manifests/own.yaml");
    runs_a_pod(t, folder.join("tar/usr/bin/holdfast"));
}

fn what_cannot_be_packaged_is_named_and_nothing_is_made(_: &Scope) {
    let scripts = new_folder();
    let output = new_folder();
    std::fs::write(scripts.join("holdfast"), "#!/bin/sh\n").unwrap();
    for (programs, arguments, cause) in [
        (built(), "snap", "no format 'snap'"),
        (built(), "--arch riscv64", "no architecture 'riscv64'"),
        (built(), "--version 1.2/3", "'1.2/3' is not like 1.2.3"),
        (built(), "--maintainer nobody", "'nobody' is not like 'NAME <ADDRESS>'"),
        (new_folder(), "deb", "holdfast is missing"),
        (scripts, "deb", "is not a program for amd64 or arm64"),
    ] {
        let done = try_package(&programs, &output, arguments);
        assert!(done.code == Some(1) && done.stderr.contains(cause), "{arguments}: {done:?}");
    }
    assert_eq!(output.read_dir().unwrap().count(), 0);
}

/// As `cargo install holdfast` leaves it.
fn an_agent_with_no_plugin_beside_it_gives_pods_a_network(t: &Scope) {
    let alone = new_folder().join("holdfast");
    sh(&format!("strip -o {} {}", quote(&alone), quote(built().join("holdfast"))));
    runs_a_pod(t, alone);
}
