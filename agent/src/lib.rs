//! A Kubernetes node agent for edge hosts. This library is the program's inside, and no interface of its own.

pub mod cli;

mod agent;
mod api;
mod certificate;
mod cgroup;
mod clock;
mod control;
mod dbus;
mod device;
mod dra;
mod edge;
mod figures;
mod grpc;
mod housekeeping;
mod image;
mod layout;
mod membership;
mod net;
mod network;
mod node;
mod notify;
mod pod;
mod policy;
mod program;
mod registry;
mod rest;
mod runtime;
mod server;
mod service;
mod settings;
mod shutdown;
mod source;
mod store;
mod task;
mod volume;
mod watch;
