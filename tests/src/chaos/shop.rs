//! The pods that run under chaos, and what the run knows must be true of them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::traffic::{GUARDED, PROWLING};
use crate::objects::{IDLE, container, merge, pod};

pub const SENSOR: &str = "devices.example/sensor";
pub const CLAIM: &str = "ledger";
pub const WORD: &str = "beaver";
/// The folder of the node's that every pod has as `/marks`.
pub const MARKS: &str = "/var/marks";

/// At most one wanted pod has each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// An init container and a TCP host port.
    Till,
    /// The claim.
    Ledger,
    /// A device.
    Scale,
    /// The claim and a device.
    Camera,
    /// It finishes.
    Job,
    /// A static pod with a UDP host port.
    Sign,
}

impl Role {
    pub const ALL: [Self; 6] = [Self::Till, Self::Ledger, Self::Scale, Self::Camera, Self::Job, Self::Sign];

    pub fn has_claim(self) -> bool {
        matches!(self, Self::Ledger | Self::Camera)
    }

    pub fn has_device(self) -> bool {
        matches!(self, Self::Scale | Self::Camera)
    }

    /// Whether it asks for a limit on what it sends, which only the built-in network sets.
    pub fn is_limited(self) -> bool {
        matches!(self, Self::Scale | Self::Sign)
    }

    pub fn labels(self) -> Value {
        json!({"role": format!("{self:?}").to_lowercase()})
    }

    pub fn host_port(self) -> Option<(u16, &'static str)> {
        match self {
            Self::Till => Some((8001, "TCP")),
            Self::Sign => Some((8002, "UDP")),
            _ => None,
        }
    }

    /// The pod serves `/word`, `/sensor`, `/edition` and `/record`, where it has them.
    pub fn manifest(self, name: &str) -> Value {
        // Opening a pipe to write succeeds only while another run of this container holds it open.
        let alone = format!(
            "cd /marks; [ -p {name} ] || mkfifo {name}; (: >{name} && : >{name}.twice) & sleep 0.1; kill -9 $!; wait
             exec 9<>{name}"
        );
        let beside = match self {
            Self::Camera => GUARDED,
            Self::Scale => PROWLING,
            _ => "",
        };
        let work = match self {
            Self::Job => format!("printf + >>{name}.runs; sync {name}.runs"),
            _ => format!(
                "mkdir /www; cd /www; ln -s /word /config/edition /data/record .; stat -c %t:%T /dev/sensor >sensor
                 httpd -h /www; ({beside}:) 9>&-; {IDLE}"
            ),
        };
        let data = if self.has_claim() {
            json!({"persistentVolumeClaim": {"claimName": CLAIM}})
        } else {
            json!({"emptyDir": {}})
        };
        let mut sources =
            vec![("marks", json!({"hostPath": {"path": MARKS, "type": "DirectoryOrCreate"}})), ("data", data)];
        if self != Self::Sign {
            sources.push(("config", json!({"configMap": {"name": "settings"}})));
            sources.push(("word", json!({"secret": {"secretName": "login"}})));
        }
        let mount = |name: &str| json!({"name": name, "mountPath": format!("/{name}"), "subPath": if name == "word" { name } else { "" }});
        let mut main = json!({"volumeMounts": Vec::from_iter(sources.iter().map(|(name, _)| mount(name)))});
        if let Some((port, protocol)) = self.host_port() {
            main["ports"] = json!([{"containerPort": 80, "hostPort": port, "protocol": protocol}]);
        }
        if self.has_device() {
            main["resources"] = json!({"limits": {SENSOR: 1}});
        }
        let volumes = Vec::from_iter(sources.into_iter().map(|(name, source)| merge(source, json!({"name": name}))));
        let spec = match self {
            Self::Till => json!({"initContainers": [container("first", "true", json!({}))]}),
            Self::Job => json!({"restartPolicy": "OnFailure"}),
            _ => json!({}),
        };
        let mut pod = pod(name, &format!("{alone}\n{work}"), main, merge(spec, json!({"volumes": volumes})));
        pod["metadata"]["labels"] = self.labels();
        if self.is_limited() {
            pod["metadata"]["annotations"] = json!({"kubernetes.io/egress-bandwidth": "10M"});
        }
        pod
    }
}

/// A pod that is wanted.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// As its manifest has it.
    pub name: String,
    /// As the runtime and the API server have it.
    pub title: String,
    /// The address at which it has been seen to run. From then on it must come back with no uplink.
    pub address: Option<String>,
    /// The lines that it has synced to its `emptyDir`.
    pub lines: Vec<String>,
    /// The highest restart count that the API server has shown.
    pub restarts: u64,
    /// How often a Job had run when the API server showed its end.
    pub runs: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Shop {
    pub wanted: BTreeMap<Role, Wanted>,
    /// The titles of pods that were deleted since the node was last known to be up to date.
    pub leaving: Vec<String>,
    /// The lines that have been synced to the claim.
    pub ledger: Vec<String>,
    /// The ConfigMap's.
    pub edition: u32,
    /// The till and the camera that were last seen to meet through the Service. They must do so with no uplink too.
    pub met: Option<[String; 2]>,
}
