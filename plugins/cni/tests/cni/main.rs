//! The binary and the library together, as root, each test in namespaces of its own.
#![cfg(test)]

mod addresses;
mod bundled;
mod chain;
mod collect;
mod dhcp;
mod differential;
mod faults;
mod files;
mod host;
mod installing;
mod leases;
mod leftovers;
mod ports;
mod reference;
mod selection;
mod site;
