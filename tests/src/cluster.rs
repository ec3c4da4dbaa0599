//! A stock control plane: etcd, the API server, the controller manager and the scheduler.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};

use crate::api::{self, Api};
use crate::parts::{Kubernetes, kubernetes, tool};
use crate::shell::{quote, sh, until};
use crate::world::{self, CLOUD_IP, daemon};

const NEW_CERTIFICATE: &str = "openssl req -x509 -days 3650 -noenc -newkey ec -pkeyopt ec_paramgen_curve:prime256v1";

/// The seconds after which the controller misses a node; at first its own default.
static SILENCE: AtomicU64 = AtomicU64::new(50);

/// Sets how long a node may be silent. It comes before the cluster's start.
pub fn allow_silence(time: Duration) {
    SILENCE.store(time.as_secs(), SeqCst);
}

static FLAGS: OnceLock<[Vec<String>; 2]> = OnceLock::new();

/// Gives the API server and the controller manager more flags, or other values. It comes before the cluster's start.
pub fn set_flags(server: Vec<String>, manager: Vec<String>) {
    FLAGS.set([server, manager]).unwrap();
}

fn with_own(usual: &[&str], own: &[String]) -> Vec<String> {
    let is_kept = |flag: &&&str| own.iter().all(|it| it.split('=').next() != flag.split('=').next());
    usual.iter().filter(is_kept).map(|it| it.to_string()).chain(own.iter().cloned()).collect()
}

/// It lasts as long as the run, which can have only one.
pub struct Cluster {
    pub api: Api,
    /// A kubeconfig with every right, for kubectl.
    pub admin: PathBuf,
    /// For starting another API server on the same etcd, in the run's folder.
    pub server_flags: Vec<String>,
}

impl Cluster {
    /// Starts the control plane and waits until its controllers work.
    pub fn start() -> Self {
        Self::start_without("")
    }

    /// As [`Self::start`], with these admission plugins off. Commas part their names.
    pub fn start_without(plugins: &str) -> Self {
        let folder = world::folder();
        let token = sh("openssl rand -hex 16");
        fs::write(folder.join("tokens.csv"), format!("{token},harness,harness,system:masters\n")).unwrap();
        sh(&format!(
            "cd {}; {NEW_CERTIFICATE} -subj /CN=holdfast-tests -keyout ca.key -out ca.crt
             openssl ecparam -name prime256v1 -genkey -noout -out tokens.key",
            quote(&folder)
        ));
        certify("server", "/CN=kube-apiserver", &format!("IP:{CLOUD_IP},IP:10.203.0.1,DNS:kubernetes.default.svc"));
        let admin = kubeconfig("admin", "/O=system:masters/CN=admin");

        daemon(&tool("etcd/usr/bin/etcd"), &["--data-dir=etcd-data", "--unsafe-no-fsync", "--log-level=warn"]);
        let [own_of_server, own_of_manager] = FLAGS.get_or_init(Default::default);
        let server_flags = with_own(
            &[
                &format!("--advertise-address={CLOUD_IP}"),
                "--allow-privileged",
                "--authorization-mode=Node,RBAC",
                "--client-ca-file=ca.crt",
                &format!("--disable-admission-plugins={plugins}"),
                "--enable-admission-plugins=NodeRestriction",
                "--enable-bootstrap-token-auth",
                "--etcd-servers=http://127.0.0.1:2379",
                Kubernetes::chosen().feature_gates(),
                "--kubelet-client-certificate=admin.crt",
                "--kubelet-client-key=admin.key",
                "--kubelet-preferred-address-types=InternalIP",
                "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=tokens.key",
                "--service-account-signing-key-file=tokens.key",
                "--service-cluster-ip-range=10.203.0.0/16",
                "--tls-cert-file=server.crt",
                "--tls-private-key-file=server.key",
                "--token-auth-file=tokens.csv",
            ],
            own_of_server,
        );
        daemon(&kubernetes("kube-apiserver"), &server_flags);
        let api = Api::new(&authority(), &token);
        until("the API server", || matches!(api.request("GET", "/readyz", &Value::Null), Ok((200, _))));

        let credentials = format!("--kubeconfig={}", admin.display());
        let client = [credentials.as_str(), "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200"];
        let keys = [
            "--cluster-signing-cert-file=ca.crt",
            // Short, so that a test sees certificates run out.
            "--cluster-signing-duration=60s",
            "--cluster-signing-key-file=ca.key",
            "--controllers=*,bootstrapsigner",
            &format!("--flex-volume-plugin-dir={}", flex_folder().display()),
            &format!("--node-monitor-grace-period={}s", SILENCE.load(SeqCst)),
            "--root-ca-file=ca.crt",
            "--service-account-private-key-file=tokens.key",
        ];
        daemon(&kubernetes("kube-controller-manager"), &with_own(&[&client[..], &keys].concat(), own_of_manager));
        daemon(&kubernetes("kube-scheduler"), &client);
        let cluster = Self { api, admin, server_flags };
        cluster.await_namespace("default");
        cluster
    }

    /// The start of a shell command that runs kubectl with every right.
    pub fn kubectl(&self) -> String {
        let program = kubernetes("kubectl");
        let cache = world::folder().join("kubectl-cache");
        format!("{} --kubeconfig={} --cache-dir={}", quote(program), quote(&self.admin), quote(cache))
    }

    /// The objects of a manifest file. Nothing is created.
    pub fn objects_in(&self, file: &Path) -> Vec<Value> {
        let objects = sh(&format!(
            "{} create --dry-run=client --validate=false --output=json -f {}",
            self.kubectl(),
            quote(file)
        ));
        serde_json::Deserializer::from_str(&objects).into_iter().map(Result::unwrap).collect()
    }

    /// Makes a namespace that can take pods.
    pub fn add_namespace(&self, name: &str) {
        self.api.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
        self.await_namespace(name);
    }

    fn await_namespace(&self, name: &str) {
        for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            let path = format!("/api/v1/namespaces/{name}/{object}");
            until(&path, || !self.api.get(&path).is_null());
        }
    }
}

/// The certificate of the authority behind every identity in the cluster.
pub fn authority() -> PathBuf {
    world::folder().join("ca.crt")
}

/// Where the controller manager looks for FlexVolume drivers.
pub fn flex_folder() -> PathBuf {
    world::folder().join("flex")
}

/// Issues `NAME.crt` and `NAME.key` in the run's folder.
pub fn certify(name: &str, subject: &str, names: &str) {
    sh(&format!(
        "cd {}; {NEW_CERTIFICATE} -CA ca.crt -CAkey ca.key -subj {} -keyout {name}.key -out {name}.crt \
         -addext basicConstraints=critical,CA:FALSE -addext subjectAltName={names}",
        quote(world::folder()),
        quote(subject)
    ));
}

/// Issues a client certificate for an X.509 subject, and writes a kubeconfig that uses it.
pub fn kubeconfig(name: &str, subject: &str) -> PathBuf {
    certify(name, subject, &format!("DNS:{name}"));
    let file = |extension| world::folder().join(format!("{name}.{extension}"));
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tests", "cluster": {"server": api::server(), "certificate-authority": authority()}}],
        "users": [{"name": name, "user": {"client-certificate": file("crt"), "client-key": file("key")}}],
        "contexts": [{"name": name, "context": {"cluster": "tests", "user": name}}],
        "current-context": name,
    });
    fs::write(file("kubeconfig"), config.to_string()).unwrap();
    file("kubeconfig")
}
