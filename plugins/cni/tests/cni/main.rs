//! The binary and the library together, as root, each test in namespaces of its own.
#![cfg(test)]

mod addresses;
mod chain;
mod collect;
mod faults;
mod files;
mod host;
mod reference;
mod selection;
