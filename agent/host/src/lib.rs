//! What the agent needs of its host: tasks, files, programs, sockets, D-Bus and the log.

pub mod confirmed;
pub mod dbus;
pub mod folder_watch;
pub mod grpc;
pub mod http_client;
pub mod kubeadm;
pub mod layout;
pub mod logging;
pub mod machine;
pub mod process;
pub mod program;
pub mod sd_notify;
pub mod shim;
pub mod task;
pub mod text;
