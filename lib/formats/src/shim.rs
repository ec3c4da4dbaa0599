//! What the agent and its shim for containerd tell each other. See `docs/reference/shim.md`.

pub const PROGRAM: &str = "containerd-shim-holdfast-v2";
/// containerd runs this copy, so that pods still start and end when the package has gone.
pub const INSTALLED: &str = "/opt/holdfast/bin/containerd-shim-holdfast-v2";
/// While it is there, new pods go to the stock shim.
pub const OFF: &str = "/opt/holdfast/bin/shim-is-off";
/// A link to a crun that has passed its trial. It makes the containers of a handler that names no program.
pub const CRUN: &str = "/opt/holdfast/bin/crun";

/// A sandbox's annotations, each `true` or absent. The agent takes a pod's own out.
pub const ANNOTATIONS: [&str; 2] = [APART, BARE];
/// The pod is critical, and shares a shim only with its like.
pub const APART: &str = "holdfast.sandbox.apart";
/// No container will join the sandbox's process namespace, so it needs no pause container.
pub const BARE: &str = "holdfast.sandbox.bare";
