//! `images import`.

use holdfast_proto::cri;
use holdfast_tests::image::layer;
use holdfast_tests::prelude::*;

use super::{assert_refused, await_agent, done, file, local_pod};
use crate::offline::{STORE, await_page, boot_offline};

suite!(; holdfast_only:
    each_kind_of_archive_is_whole_after_a_power_cut_on_each_runtime,
    an_imported_image_is_not_collected_even_where_the_runtime_knows_no_pins,
    an_import_that_the_power_cut_short_is_not_used_and_is_mended_by_another,
    no_layer_that_a_power_cut_caught_half_way_through_an_import_is_used_again,
    no_layer_that_a_power_cut_caught_half_way_through_a_pull_is_used_again,
);

fn showing(image: &str) -> Value {
    pod("till", &serving("cat /edition"), json!({"image": image}), json!({}))
}

/// Puts an image's OCI archive at `/run/NAME.tar`, after a script has changed its files.
fn archive(node: &Node, name: &str, script: &str) {
    let whole = quote(Image::with_file(&format!("registry.test/{name}:1"), "edition", name).archive());
    node.sh(&format!("mkdir /run/{name}; cd /run/{name}; tar -xf {whole}\n{script}\ntar -cf ../{name}.tar *"));
}

/// As `docker save` wrote them before version 25.
const AS_DOCKER: &str = r#"set -- $(grep -o '[0-9a-f]\{64\}' blobs/sha256/$(grep -o '[0-9a-f]\{64\}' index.json))
    printf '[{"Config":"blobs/sha256/%s","Layers":["blobs/sha256/%s","blobs/sha256/%s"],"RepoTags":["docker:1"]}]' "$@" >manifest.json
    rm index.json oci-layout"#;

fn each_kind_of_archive_is_whole_after_a_power_cut_on_each_runtime(t: &Scope) {
    for runtime in [Runtime::System, Runtime::V1_7, Runtime::V2] {
        let node = t.standalone(NodeSpec { runtime, ..t.spec() });
        node.set_uplink(false);
        node.start_agent();
        archive(&node, "oci", "");
        archive(&node, "docker", AS_DOCKER);
        archive(
            &node,
            "short",
            "sed -i 's,io.containerd.image.name,org.opencontainers.image.ref.name,; s,registry.test/,,' index.json",
        );
        archive(&node, "bare", "sed -i 's,io.containerd.image.name,note,' index.json");
        archive(&node, "rotten", "sed -i 's/rotten/ROTTEN/' $(grep -l rotten blobs/*/*)");
        node.sh("cd /run; gzip -1 docker.tar; head -c 900000 oci.tar >cut.tar; head -c 90000 docker.tar.gz >cut.gz; echo words >text");
        await_agent(&node);
        for bad in ["cut.tar", "cut.gz", "text"] {
            assert_refused(&node, &format!("images import /run/{bad}"), 1, "was damaged or cut short");
        }
        assert_refused(&node, "images import /run/rotten.tar", 1, "containerd did not take it");
        assert_refused(&node, "images import /run", 1, "/run: it is not a file");
        assert_refused(&node, "images import /run/bare.tar", 1, "give it a name with --name");
        done(&node, "images import /run/bare.tar --name bare:1");
        let told = node.cli("images import /run/docker.tar.gz /run/short.tar /run/oci.tar");
        assert!(told.code == Some(0) && told.stderr.contains("loading 100% of"), "{runtime:?}: {told:?}");

        boot_offline(&node);
        await_agent(&node);
        let images = [("registry.test/oci:1", "oci"), ("docker:1", "docker"), ("short:1", "short"), ("bare:1", "bare")];
        let reader = |(image, name)| container(name, &format!("cat /edition; echo; {IDLE}"), json!({"image": image}));
        let manifest = pod("till", "", json!({}), json!({"containers": images.map(reader)}));
        assert_eq!(node.cli(&format!("apply {}", file(&node, &[&manifest]))).stderr, "");
        until("each edition", || node.cli("logs till --all-containers").stdout == "oci\ndocker\nshort\nbare\n");
        let listed =
            node.cri_images(async |it| it.list_images(cri::ListImagesRequest::default()).await).unwrap().images;
        let pinned = listed.iter().filter(|it| it.pinned && !it.repo_tags[0].contains("pause")).count();
        assert_eq!(pinned, if runtime == Runtime::System { 0 } else { 4 });
    }
}

fn an_imported_image_is_not_collected_even_where_the_runtime_knows_no_pins(t: &Scope) {
    let ages = json!({"imageMinimumGCAge": "1s", "imageMaximumGCAge": "2s"});
    let node = t.standalone(NodeSpec { runtime: Runtime::System, ..t.spec() }.config(ages));
    node.start_agent();
    await_agent(&node);
    // Both are pulled, so that neither is kept for having no digest.
    for name in ["kept", "spare"] {
        let name = format!("registry.test/stick-{name}:1");
        let image = Image::with_file(&name, "edition", &name);
        image.push();
        done(&node, &format!("apply {}", file(&node, &[&showing(&name)])));
        await_page(&node, &local_pod("default", "till"), &name);
        if name.contains("kept") {
            done(&node, &format!("images import {}", quote(image.archive())));
        } else {
            node.sh("ctr -n k8s.io images list | grep -q stick-kept@sha256");
        }
        done(&node, "delete till");
    }
    until("the other to go", || !node.images().iter().any(|it| it.contains("spare")));
    assert!(node.images().iter().any(|it| it.contains("kept")));
}

fn an_import_that_the_power_cut_short_is_not_used_and_is_mended_by_another(t: &Scope) {
    let node = t.standalone(t.spec());
    let image = "registry.test/interrupted:1";
    let archive = quote(Image::with_file(image, "edition", "whole").archive());
    let pod = local_pod("default", "till");
    node.start_agent();
    await_agent(&node);
    // This one never tells the command that the import is over.
    node.write(
        "/run/slow/ctr",
        format!("#!/bin/sh\n{} \"$@\"; touch /run/loaded; exec sleep 1d", node.sh("command -v ctr")),
    );
    let command = format!("PATH=/run/slow:$PATH exec {} images import {archive}", quote(node.cli_program()));
    let importer = node.spawn("import", &["sh", "-c", &command]);
    until("the runtime to have it", || node.path("/run/loaded").exists());
    boot_offline(&node);
    drop(importer);
    await_agent(&node);
    done(&node, &format!("apply {}", file(&node, &[&showing(image)])));
    until("the report", || !node.logged("ImageDamaged").is_empty());
    assert_eq!(node.containers(&pod), []);
    done(&node, &format!("images import {archive}; {} delete till", quote(node.cli_program())));
    done(&node, &format!("apply {}", file(&node, &[&showing(image)])));
    await_page(&node, &pod, "whole");
    assert_eq!(node.sh(&format!("ls {STORE}/pulls")), "");
}

fn with_a_slow_last_layer(name: &str) -> Image {
    let layers = [
        format!("printf whole >edition; : >{}", name.replace('/', "-")),
        "mkdir bulk; seq 5000 | (cd bulk; xargs touch)".into(),
    ];
    Image::layered(name, json!({}), layers.map(|script| layer(&script)).into())
}

/// Cuts the power while the runtime unpacks that layer, and boots again.
fn cut_half_way(node: &Node, doubles: impl Sized) {
    let snapshots = node.path("/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots");
    let has_bulk = || std::fs::read_dir(&snapshots).unwrap().any(|it| it.unwrap().path().join("fs/bulk").exists());
    until("the last layer to be begun", has_bulk);
    let frozen = node.freeze_runtime();
    node.cut_power_and(|| drop((frozen, doubles)));
    node.power_on();
    node.start_runtime();
    node.start_agent();
    await_agent(node);
}

fn no_layer_that_a_power_cut_caught_half_way_through_an_import_is_used_again(t: &Scope) {
    let image = "registry.test/halfway:1";
    let archive = quote(with_a_slow_last_layer(image).archive());
    for runtime in [Runtime::System, Runtime::V1_7, Runtime::V2] {
        let node = t.standalone(NodeSpec { runtime, ..t.spec() });
        node.start_agent();
        await_agent(&node);
        let command = format!("exec {} images import {archive}", quote(node.cli_program()));
        cut_half_way(&node, node.spawn("import", &["sh", "-c", &command]));
        done(&node, &format!("images import {archive}"));
        done(&node, &format!("apply {}", file(&node, &[&showing(image)])));
        assert_eq!(node.exec(&local_pod("default", "till"), "cat /edition"), "whole", "{runtime:?}");
    }
}

fn no_layer_that_a_power_cut_caught_half_way_through_a_pull_is_used_again(t: &Scope) {
    let image = "registry.test/halfway-pulled:1";
    with_a_slow_last_layer(image).push();
    for runtime in [Runtime::System, Runtime::V2] {
        let node = t.standalone(NodeSpec { runtime, ..t.spec() });
        node.start_agent();
        await_agent(&node);
        done(&node, &format!("apply {}", file(&node, &[&showing(image)])));
        cut_half_way(&node, ());
        assert_eq!(node.exec(&local_pod("default", "till"), "cat /edition"), "whole", "{runtime:?}");
    }
}
