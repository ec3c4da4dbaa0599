//! Where the real parts are, and which of them a run uses.

use std::env;
use std::path::{Path, PathBuf};

/// A file or folder that `hack/install` provides.
#[track_caller]
pub fn tool(path: &str) -> PathBuf {
    let default = || env::home_dir().expect("a home folder").join(".cache/holdfast");
    let found = env::var_os("HOLDFAST_TOOLS").map_or_else(default, PathBuf::from).join(path);
    assert!(found.exists(), "{} is missing; run hack/install", found.display());
    found
}

/// A path in this repository.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The oldest and the newest release of Kubernetes that are supported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kubernetes {
    V1_34,
    V1_37,
}

impl Kubernetes {
    /// The one that `HOLDFAST_KUBERNETES` names, or else the newest.
    pub fn chosen() -> Self {
        match env::var("HOLDFAST_KUBERNETES").as_deref() {
            Ok("1.34") => Self::V1_34,
            Ok("1.37") | Err(_) => Self::V1_37,
            Ok(other) => panic!("HOLDFAST_KUBERNETES is {other:?}; it takes 1.34 or 1.37"),
        }
    }

    /// One of its programs.
    #[track_caller]
    pub fn program(self, name: &str) -> PathBuf {
        tool(&format!("{}/bin/{name}", if self == Self::V1_34 { "k8s" } else { "kubernetes" }))
    }

    /// The API server's flag for the gates that tests need. 1.37 also gets those that 1.38 has on.
    pub fn feature_gates(self) -> &'static str {
        match self {
            Self::V1_34 => "--feature-gates=ImageVolume=true,MutatingAdmissionPolicy=true",
            Self::V1_37 => {
                "--feature-gates=AtomicWriteVolumeUserFields=true,ContainerStopSignals=true,EmptyDirVolumeMode=true,\
                 GRPCContainerProbeTLS=true,H2CContainerProbe=true,VolumeBindMountOptions=true"
            }
        }
    }
}

/// A program of the run's Kubernetes.
#[track_caller]
pub fn kubernetes(program: &str) -> PathBuf {
    Kubernetes::chosen().program(program)
}

/// What runs a node's pods under containerd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shim {
    Stock,
    /// holdfast's, with runc.
    Runc,
    /// holdfast's, with crun.
    Crun,
}

impl Shim {
    /// The one that `HOLDFAST_SHIM` names.
    pub fn chosen() -> Option<Self> {
        std::env::var("HOLDFAST_SHIM").ok().map(|name| match &*name {
            "stock" => Self::Stock,
            "runc" => Self::Runc,
            "crun" => Self::Crun,
            other => panic!("HOLDFAST_SHIM is {other:?}; it takes stock, runc or crun"),
        })
    }

    /// holdfast's, which is beside the agent.
    pub fn program() -> PathBuf {
        Agent::Holdfast(Agent::chosen().program().with_file_name("containerd-shim-holdfast-v2")).program()
    }
}

/// A container runtime, with the reference CNI plugins of its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// The machine's own, which on Debian 12 is 1.6.
    System,
    V1_7,
    /// 2.3, the long-term release. Its plugins speak CNI 1.1.0.
    V2,
    V2_4,
    /// Only `hack/cri-o` builds it. It has the plugins of [`Self::V2`].
    CriO,
}

impl Runtime {
    /// The one that `HOLDFAST_RUNTIME` names, or else 2.
    pub fn chosen() -> Self {
        match env::var("HOLDFAST_RUNTIME").as_deref() {
            Ok("1.6") => Self::System,
            Ok("1.7") => Self::V1_7,
            Ok("2") | Err(_) => Self::V2,
            Ok("2.4") => Self::V2_4,
            Ok("cri-o") => Self::CriO,
            Ok(other) => panic!("HOLDFAST_RUNTIME is {other:?}; it takes 1.6, 1.7, 2, 2.4 or cri-o"),
        }
    }

    /// The folder that holds its `bin`, and containerd's `lib/cni`.
    pub fn prefix(self) -> PathBuf {
        match self {
            Self::System => "/usr".into(),
            Self::V1_7 => tool("containerd-1.7/usr"),
            Self::V2 => tool("containerd-2.3/usr"),
            Self::V2_4 => tool("containerd-2.4/usr"),
            Self::CriO => tool("cri-o/usr"),
        }
    }

    /// The name that it reports, and that of its log.
    pub fn name(self) -> &'static str {
        if self == Self::CriO { "cri-o" } else { "containerd" }
    }

    /// Where it serves CRI on a node.
    pub fn socket(self) -> &'static str {
        if self == Self::CriO { "/run/crio/crio.sock" } else { "/run/containerd/containerd.sock" }
    }
}

/// The program that manages a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Agent {
    Kubelet,
    /// A `holdfast` binary, with `holdfast-cni` beside it.
    Holdfast(PathBuf),
}

impl Agent {
    /// The one that `HOLDFAST_AGENT` names, or else the build beside the running program.
    pub fn chosen() -> Self {
        match env::var_os("HOLDFAST_AGENT") {
            Some(name) if name == "kubelet" => Self::Kubelet,
            // Cargo starts a test in its own package's folder, but people give paths from the checkout's top.
            Some(path) => Self::Holdfast(checkout("").join(path)),
            None => {
                let own = env::current_exe().unwrap();
                let folder = own.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap();
                Self::Holdfast(folder.join("holdfast"))
            }
        }
    }

    /// Its executable, which must exist.
    pub fn program(&self) -> PathBuf {
        match self {
            Self::Kubelet => kubernetes("kubelet"),
            Self::Holdfast(path) => {
                assert!(path.exists(), "{} is missing; run cargo build", path.display());
                path.clone()
            }
        }
    }
}
