//! Stand-ins for the images that upstream's tests name, and the registries that serve them.

use std::fs;

use holdfast_tests::image::{self, REGISTRY, registry_url};
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::world;

const PATH: &str = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin";
/// Where the suite runs a private registry of its own, as a pod.
const PRIVATE: &str = "localhost:5000";
/// containerd 1.6 does not know `_default`.
const PUBLIC: [&str; 4] = ["_default", "docker.io", "invalid.registry.k8s.io", "registry.k8s.io"];

/// `carry PROGRAM...` copies programs of this machine's, with their libraries, to the same paths in the layer.
/// `sh` on the path is bash, since Debian's busybox drops variables with a dash in their name. `/bin/sh` stays
/// busybox, whose words one test expects.
const PRELUDE: &str = r#"
carry() { for program; do cp -L --parents $program $(ldd $program | grep -o '/[^ ]*') .; done; }
mkdir -p etc root usr/bin usr/local/bin var/log
carry /bin/bash; ln -s /bin/bash usr/bin/sh
printf 'root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n' >etc/passwd
printf 'root:x:0:\nnogroup:x:65534:\n' >etc/group
"#;

/// The tests take the time from `nmeter`, which Debian's busybox leaves out.
const NMETER: &str = r#"
cat >usr/bin/nmeter <<'END'
#!/bin/bash
now=$EPOCHREALTIME; printf '%(%T)T.%.3s\n' "${now%.*}" "${now#*.}"
END
chmod +x usr/bin/nmeter
"#;

/// Busybox's shell would run its own `nc`, which has no UDP, whatever is on the path.
const AGNHOST: &str = "
carry /usr/bin/curl /bin/nc.openbsd; ln -s bash bin/sh
openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=localhost \
    -keyout localhost.key -out localhost.crt
ln -s /bin/nc.openbsd usr/bin/nc
cp $built/agnhost .; ln -s agnhost agnhost-2; mkdir uploads
echo user-defined-in-image:x:1000:1000::/:/bin/sh >>etc/passwd
echo user-defined-in-image:x:1000: >>etc/group
echo group-defined-in-image:x:50000:user-defined-in-image >>etc/group
";

const PAUSE: &str = "cp $built/pause .";

/// The tests of image volumes read these.
const KITTEN: &str = r#"
printf '{\n  "image": "kitten.jpg"\n}\n' >data.json; echo 'NAME="Alpine Linux"' >etc/os-release
"#;

const NGINX: &str = "
carry $nginx; mkdir -p usr/sbin etc/nginx var/lib/nginx var/log/nginx var/www run; mv .$nginx usr/sbin
echo Welcome >var/www/index.html
echo 'daemon off; events {} http { server { listen 80; root /var/www; } }' >etc/nginx/nginx.conf
";

/// Lays out the archive `$private` as `agnhost fake-registry-server` serves it.
const PRIVATE_REGISTRY: &str = r#"
mkdir ../oci; tar -C ../oci -xf $private
for blob in ../oci/blobs/sha256/*; do
    hash=${blob##*/}
    for kind in blobs manifests; do install -Dm 644 $blob var/registry/pause/$kind/sha256/$(printf %.2s $hash)/$hash/data; done
done
jq -r '.manifests[0].digest' ../oci/index.json >var/registry/pause/manifests/testing
"#;

/// Busybox's `wget` crashes when it is given a time limit.
const CLIENTS: &str = "carry /usr/bin/dig /usr/bin/getent /usr/bin/wget /usr/bin/ss; ln -sf bash bin/sh\n";

/// One image: its name in the suite's `test/utils/image`, the script that fills its layer, and its settings.
type Recipe = (&'static str, String, Value);

fn agnhost() -> Value {
    json!({"Entrypoint": ["/agnhost"], "Cmd": ["pause"]})
}

fn shell() -> Value {
    json!({"Cmd": ["sh"]})
}

fn pause() -> Recipe {
    ("pause:3.10.2", PAUSE.into(), json!({"Entrypoint": ["/pause"], "User": "65535:65535"}))
}

pub fn for_network() -> Vec<Image> {
    let coredns = quote(tool("bin/coredns"));
    let server = "regression-issue-74839";
    publish(vec![
        ("e2e-test-images/agnhost:2.66.1", format!("{AGNHOST}{CLIENTS}cp {coredns} ."), agnhost()),
        ("e2e-test-images/busybox:1.37.0-2", String::new(), shell()),
        ("e2e-test-images/glibc-dns-testing:2.1.1", CLIENTS.into(), shell()),
        (
            "e2e-test-images/regression-issue-74839:1.5",
            format!("cp $built/{server} ."),
            json!({"Cmd": [format!("/{server}")]}),
        ),
        pause(),
    ])
}

pub fn for_node() -> Vec<Image> {
    let nonewprivs = "install -m 6755 $built/nonewprivs usr/local/bin/nnp";
    let private = Image::layered("private/pause:testing", json!({"Entrypoint": ["/pause"]}), vec![layer(PAUSE)]);
    let with_registry = format!("{AGNHOST}private={}{PRIVATE_REGISTRY}", quote(private.archive()));
    publish(vec![
        ("e2e-test-images/agnhost:2.55", AGNHOST.into(), agnhost()),
        ("e2e-test-images/agnhost:2.66.1", with_registry, agnhost()),
        ("e2e-test-images/busybox:1.36.1-1", String::new(), shell()),
        ("e2e-test-images/busybox:1.37.0-2", String::new(), shell()),
        ("e2e-test-images/glibc-dns-testing:2.1.1", "carry /bin/hostname".into(), shell()),
        ("e2e-test-images/ipc-utils:1.4", "carry /usr/bin/ipcmk /usr/bin/ipcs".into(), shell()),
        ("e2e-test-images/nginx:1.27.0-2", NGINX.into(), json!({"Cmd": ["nginx"]})),
        ("e2e-test-images/nonewprivs:1.4", nonewprivs.into(), json!({"Cmd": ["nnp"]})),
        ("e2e-test-images/nonroot:1.5", String::new(), json!({"Cmd": ["sh"], "User": "1234"})),
        ("e2e-test-images/kitten:1.8", KITTEN.into(), shell()),
        pause(),
    ])
}

pub fn for_cri() -> Vec<Image> {
    let nginx = |port: u16| {
        let script = NGINX
            .replace("listen 80", &format!("listen {port}"))
            .replace("daemon off;", "daemon off; pid /run/nginx.pid;");
        script + "ln -s /run var/run"
    };
    let start = || json!({"Cmd": ["nginx"]});
    let httpd = json!({"Cmd": ["sh", "-c", "echo httpd; echo Welcome >/tmp/index.html; exec httpd -f -h /tmp"]});
    let nonewprivs = "install -m 6755 $built/nonewprivs usr/local/bin/nnp";
    let users = "echo www-data:x:33:33::/:/bin/sh >>etc/passwd; echo default-user:x:1000:1000::/:/bin/sh >>etc/passwd
                 printf 'www-data:x:33:\\ndefault-user:x:1000:\\ngroup-defined-in-image:x:50000:default-user\\n' >>etc/group";
    let as_user = |name, user: &str| (name, users.into(), json!({"Cmd": ["sh"], "User": user}));
    let marked = |name, mark: &str| (name, String::new(), json!({"Cmd": ["sh"], "Labels": {"mark": mark}}));
    publish(vec![
        ("e2e-test-images/busybox:1.29-2", "carry /usr/bin/ipcs /usr/bin/pgrep /usr/sbin/sysctl".into(), shell()),
        ("e2e-test-images/httpd:2.4.39-4", String::new(), httpd),
        ("e2e-test-images/nginx:1.14-2", nginx(80), start()),
        ("e2e-test-images/nonewprivs:1.3", nonewprivs.into(), json!({"Cmd": ["nnp"]})),
        ("k8s-staging-cri-tools/hostnet-nginx-amd64:latest", nginx(12003), start()),
        as_user("k8s-staging-cri-tools/test-image-predefined-group:latest", "1000"),
        as_user("k8s-staging-cri-tools/test-image-user-uid:latest", "1002"),
        as_user("k8s-staging-cri-tools/test-image-user-uid-group:latest", "1003:1003"),
        as_user("k8s-staging-cri-tools/test-image-user-username:latest", "www-data"),
        as_user("k8s-staging-cri-tools/test-image-user-username-group:latest", "www-data:1004"),
        marked("k8s-staging-cri-tools/test-image-1:latest", "1"),
        marked("k8s-staging-cri-tools/test-image-2:latest", "2"),
        marked("k8s-staging-cri-tools/test-image-3:latest", "3"),
        marked("k8s-staging-cri-tools/test-image-latest:latest", "latest"),
        marked("k8s-staging-cri-tools/test-image-tag:all", "all"),
        marked("k8s-staging-cri-tools/test-image-tag:test", "test"),
        marked("k8s-staging-cri-tools/test-image-tags:1", "tags"),
        marked("k8s-staging-cri-tools/test-image-tags:2", "tags"),
        marked("k8s-staging-cri-tools/test-image-tags:3", "tags"),
        marked("pause:3.9", "pause"),
    ])
}

/// Builds each image and serves it. A node must have them before the suite starts.
fn publish(recipes: Vec<Recipe>) -> Vec<Image> {
    let publish = |(repository, script, mut settings): Recipe| {
        settings["Env"] = json!([PATH]);
        let above = vec![layer(&script)];
        Image::layered(&format!("{REGISTRY}/{repository}"), settings.clone(), above.clone()).push();
        Image::layered(&format!("registry.k8s.io/{repository}"), settings, above)
    };
    // The tests of image collection leave nothing on the node.
    Image::new(image::PAUSE, json!({"Entrypoint": ["/bin/sleep", "3650d"]})).push();
    recipes.into_iter().map(publish).collect()
}

/// Sends the node's pulls from any registry to those of the run.
pub fn redirect(node: &Node) {
    let private = (PRIVATE, format!("http://{PRIVATE}"));
    for (host, url) in PUBLIC.map(|host| (host, registry_url())).into_iter().chain([private]) {
        node.write(
            &format!("/etc/containerd/certs.d/{host}/hosts.toml"),
            format!("server = {url:?}\n[host.{url:?}]\n"),
        );
    }
}

fn layer(script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir_in(world::folder()).unwrap();
    sh(&format!(
        "built={}; nginx={}; umask 022; cd {}; mkdir tree; cd tree\n{PRELUDE}{NMETER}{script}\ntar -cf ../layer.tar *",
        quote(tool("conformance/bin")),
        quote(tool("nginx/usr/sbin/nginx")),
        quote(folder.path())
    ));
    fs::read(folder.path().join("layer.tar")).unwrap()
}
