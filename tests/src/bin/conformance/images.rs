//! Stand-ins for the images that upstream's tests name, and the registries that serve them.

use std::fs;

use holdfast_tests::image::{REGISTRY, registry_url};
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::world::{self, CLOUD_IP};

const PATH: &str = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin";
/// The suite expects to be refused by this one.
const PRIVATE: &str = "gcr.io";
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

const NGINX: &str = "
carry $nginx; mkdir -p usr/sbin etc/nginx var/lib/nginx var/log/nginx var/www run; mv .$nginx usr/sbin
echo Welcome >var/www/index.html
echo 'daemon off; events {} http { server { listen 80; root /var/www; } }' >etc/nginx/nginx.conf
";

/// One image: its name in the suite's `test/utils/image`, the script that fills its layer, and its settings.
fn recipes() -> [(&'static str, &'static str, Value); 8] {
    let agnhost = json!({"Entrypoint": ["/agnhost"], "Cmd": ["pause"]});
    let nonewprivs = "install -m 6755 $built/nonewprivs usr/local/bin/nnp";
    let shell = || json!({"Cmd": ["sh"]});
    [
        ("registry.k8s.io/e2e-test-images/agnhost:2.56", AGNHOST, agnhost),
        ("registry.k8s.io/e2e-test-images/busybox:1.37.0-1", NMETER, shell()),
        ("registry.k8s.io/e2e-test-images/ipc-utils:1.3", "carry /usr/bin/ipcmk /usr/bin/ipcs", shell()),
        ("registry.k8s.io/e2e-test-images/nginx:1.14-4", NGINX, json!({"Cmd": ["nginx"]})),
        ("registry.k8s.io/e2e-test-images/nonewprivs:1.3", nonewprivs, json!({"Cmd": ["nnp"]})),
        ("registry.k8s.io/e2e-test-images/nonroot:1.4", "", json!({"Cmd": ["sh"], "User": "1234"})),
        ("registry.k8s.io/pause:3.10.1", "cp $built/pause .", json!({"Entrypoint": ["/pause"], "User": "65535:65535"})),
        ("gcr.io/authenticated-image-pulling/alpine:3.7", "", shell()),
    ]
}

/// Builds every image and serves it. Returns those that a node must have before the suite starts.
pub fn publish() -> Vec<Image> {
    let mut preloaded = Vec::new();
    for (name, script, mut settings) in recipes() {
        settings["Env"] = json!([PATH]);
        let above = vec![layer(script)];
        let (host, repository) = name.split_once('/').unwrap();
        Image::layered(&format!("{REGISTRY}/{repository}"), settings.clone(), above.clone()).push();
        if host != PRIVATE {
            preloaded.push(Image::layered(name, settings, above));
        }
    }
    start_private_registry();
    preloaded
}

/// Sends the node's pulls from any registry to those of the run.
pub fn redirect(node: &Node) {
    for (host, url) in PUBLIC.map(|host| (host, registry_url())).into_iter().chain([(PRIVATE, private_url())]) {
        node.write(
            &format!("/etc/containerd/certs.d/{host}/hosts.toml"),
            format!("server = {url:?}\n[host.{url:?}]\n"),
        );
    }
}

fn layer(script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir_in(world::folder()).unwrap();
    sh(&format!(
        "built={}; nginx={}; umask 022; cd {}; mkdir tree; cd tree\n{PRELUDE}{script}\ntar -cf ../layer.tar *",
        quote(tool("conformance/bin")),
        quote(tool("nginx/usr/sbin/nginx")),
        quote(folder.path())
    ));
    fs::read(folder.path().join("layer.tar")).unwrap()
}

fn private_url() -> String {
    format!("http://{CLOUD_IP}:5001")
}

/// It has the same images as the public one, and no user who may pull them.
fn start_private_registry() {
    fs::write(world::folder().join("nobody.htpasswd"), "").unwrap();
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": world::folder().join("registry-data")}},
        "http": {"addr": format!("{CLOUD_IP}:5001")},
        "auth": {"htpasswd": {"realm": "private", "path": "nobody.htpasswd"}},
    });
    fs::write(world::folder().join("private.json"), config.to_string()).unwrap();
    world::daemon(&tool("registry/usr/bin/docker-registry"), &["serve", "private.json"]);
    until("the private registry", || {
        matches!(ureq::get(private_url() + "/v2/").call(), Err(ureq::Error::StatusCode(401)))
    });
}
