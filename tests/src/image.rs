//! Images made from Debian's static busybox, and a registry to pull them from.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, Once};

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::parts::tool;
use crate::shell::{Output, quote, sh, until};
use crate::world::{self, CLOUD_IP};

/// The name under which nodes know the run's registry.
pub const REGISTRY: &str = "registry.test";
/// A shell and its tools. Every node has it.
pub const BUSYBOX: &str = "registry.test/busybox:1";
/// The sandbox image. Every node has it.
pub const PAUSE: &str = "registry.test/pause:1";

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const NAME: &str = "io.containerd.image.name";

/// The program that the images hold. The machine may have none of its own.
pub fn busybox() -> PathBuf {
    // Debian 12 has it in /bin, and later releases in /usr/bin.
    let places = ["bin/busybox", "usr/bin/busybox"].map(|place| tool("busybox").join(place));
    places.into_iter().find(|path| path.exists()).expect("busybox in its package")
}

static LAYER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let busybox = &busybox();
    let mut layer = Builder::new(Vec::new());
    for (folder, mode) in [("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)] {
        layer.append_data(&mut header(EntryType::Directory, mode, 0), folder, &[][..]).unwrap();
    }
    add_file(&mut layer, "bin/busybox", &fs::read(busybox).unwrap());
    add_file(&mut layer, "etc/passwd", b"root:x:0:0:root:/:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n");
    let applets = Output::of(Command::new(busybox).arg("--list")).checked("busybox --list");
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), format!("bin/{applet}"), "busybox").unwrap();
    }
    layer.into_inner().unwrap()
});

/// The archives of the images that every node starts with.
pub(crate) static PRELOADED: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
    let pause = Image::new(PAUSE, json!({"Entrypoint": ["/bin/sleep", "3650d"]}));
    [Image::new(BUSYBOX, json!({"Cmd": ["sh"]})).archive(), pause.archive()]
});

/// Busybox under a name, with a configuration of its own.
pub struct Image {
    name: String,
    above: Vec<Vec<u8>>,
    config: Vec<u8>,
    manifest: Vec<u8>,
}

impl Image {
    /// `settings` is the `config` object of an OCI image: `Cmd`, `Entrypoint`, `Env` and so on.
    pub fn new(name: &str, settings: Value) -> Self {
        Self::layered(name, settings, Vec::new())
    }

    /// As [`Self::new`], with these tar archives laid over busybox.
    pub fn layered(name: &str, mut settings: Value, above: Vec<Vec<u8>>) -> Self {
        let layers: Vec<_> =
            layers(&above).map(|tar| descriptor("application/vnd.oci.image.layer.v1.tar", tar)).collect();
        if settings["Env"].is_null() {
            settings["Env"] = json!(["PATH=/bin"]);
        }
        let rootfs =
            json!({"type": "layers", "diff_ids": layers.iter().map(|layer| &layer["digest"]).collect::<Vec<_>>()});
        let config = json!({"os": "linux", "architecture": architecture(), "config": settings, "rootfs": rootfs});
        let config = config.to_string().into_bytes();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": layers,
        });
        Self { name: name.into(), above, config, manifest: manifest.to_string().into_bytes() }
    }

    /// Busybox with one more file, in a layer of its own.
    pub fn with_file(name: &str, path: &str, content: &str) -> Self {
        let mut layer = Builder::new(Vec::new());
        add_file(&mut layer, path, content.as_bytes());
        Self::layered(name, json!({}), vec![layer.into_inner().unwrap()])
    }

    /// Writes an OCI archive for `ctr images import`.
    pub fn archive(&self) -> PathBuf {
        let (file, path) = tempfile::NamedTempFile::new_in(world::folder()).unwrap().keep().unwrap();
        let mut entry = descriptor(MANIFEST, &self.manifest);
        entry["annotations"] = json!({NAME: self.name});
        let mut archive = Builder::new(file);
        add_file(&mut archive, "oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#);
        add_file(&mut archive, "index.json", json!({"schemaVersion": 2, "manifests": [entry]}).to_string().as_bytes());
        for blob in layers(&self.above).chain([&self.config, &self.manifest]) {
            add_file(&mut archive, &format!("blobs/{}", sha256(blob).replace(':', "/")), blob);
        }
        archive.finish().unwrap();
        path
    }

    /// Uploads the image, whose name must be `registry.test/REPOSITORY:TAG`.
    pub fn push(&self) {
        upload(&self.name, layers(&self.above).chain([&self.config]), &self.manifest);
    }
}

/// Uploads what [`Image::archive`] wrote, and returns the image's name.
pub(crate) fn push_archive(archive: &Path) -> String {
    // The registry may show a tag that is being written again as missing.
    static PUSHED: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());
    let push = || {
        let content = |entry: io::Result<tar::Entry<'_, fs::File>>| {
            let mut bytes = Vec::new();
            entry.unwrap().read_to_end(&mut bytes).unwrap();
            bytes
        };
        let files: Vec<_> =
            tar::Archive::new(fs::File::open(archive).unwrap()).entries().unwrap().map(content).collect();
        let [_layout, index, blobs @ .., manifest] = &files[..] else { panic!("{} is no image", archive.display()) };
        let index: Value = serde_json::from_slice(index).unwrap();
        let name = index["manifests"][0]["annotations"][NAME].as_str().unwrap().to_owned();
        upload(&name, blobs, manifest);
        name
    };
    crate::lock(&PUSHED).entry(archive.into()).or_insert_with(push).clone()
}

fn upload<'a>(name: &str, blobs: impl IntoIterator<Item = &'a Vec<u8>>, manifest: &[u8]) {
    start_registry();
    let (repository, tag) = name.split_once('/').and_then(|(_, rest)| rest.split_once(':')).unwrap();
    let base = format!("{}/v2/{repository}", registry_url());
    for blob in blobs {
        let upload = ureq::post(format!("{base}/blobs/uploads/")).send_empty().unwrap();
        let place = upload.headers()["location"].to_str().unwrap();
        ureq::put(format!("{place}&digest={}", sha256(blob))).send(blob).unwrap();
    }
    ureq::put(format!("{base}/manifests/{tag}")).content_type(MANIFEST).send(manifest).unwrap();
}

/// A layer of what a script leaves in its working folder. There `carry FILE...` copies programs and libraries of
/// this machine's, with those that they need, to the same paths.
pub fn layer(script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir_in(world::folder()).unwrap();
    sh(&format!(
        r#"carry() {{ cp -L --parents $({{ printf '%s\n' "$@"; ldd "$@" | grep -o '/[^ :]*'; }} | sort -u) .; }}
           umask 022; cd {}; mkdir tree; cd tree
           {script}
           tar -cf ../layer.tar *"#,
        quote(folder.path())
    ));
    fs::read(folder.path().join("layer.tar")).unwrap()
}

fn layers(above: &[Vec<u8>]) -> impl Iterator<Item = &Vec<u8>> {
    [&*LAYER].into_iter().chain(above)
}

/// Where the run's registry answers.
pub fn registry_url() -> String {
    format!("http://{CLOUD_IP}:5000")
}

/// Starts Debian's docker-registry inside the run, unless it is up.
pub fn start_registry() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| serve(5000, json!({})));
}

/// The URL of a second registry with the same images, which serves only `clerk` with the password `otter`.
pub fn private_registry() -> String {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let path = world::folder().join("htpasswd");
        fs::write(&path, "clerk:$2b$04$EkFB3jtLxQp4Gx77Scnuiu/v5WNjH7IY4VDlNLK5LMk4hGbEP9FEG\n").unwrap();
        serve(5001, json!({"auth": {"htpasswd": {"realm": "private", "path": path}}}));
    });
    format!("http://{CLOUD_IP}:5001")
}

fn serve(port: u16, mut config: Value) {
    let file = format!("registry-{port}.json");
    let address = format!("{CLOUD_IP}:{port}");
    (config["version"], config["http"]) = (json!("0.1"), json!({"addr": address}));
    config["storage"] = json!({"filesystem": {"rootdirectory": world::folder().join("registry-data")}});
    fs::write(world::folder().join(&file), config.to_string()).unwrap();
    world::daemon(&tool("registry/usr/bin/docker-registry"), &["serve", &file]);
    until("the registry", || std::net::TcpStream::connect(&address).is_ok());
}

/// This machine's architecture as Go and Kubernetes name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// A digest in the form `sha256:HEX`.
pub fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

fn descriptor(media_type: &str, blob: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": sha256(blob), "size": blob.len()})
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header
}

fn add_file(archive: &mut Builder<impl std::io::Write>, path: &str, content: &[u8]) {
    archive.append_data(&mut header(EntryType::Regular, 0o755, content.len()), path, content).unwrap();
}
