//! The `holdfast` command. This library is the inside of that program, and no interface of its own.

pub mod cli;
mod doctor;
mod membership;
mod service;
mod setup;
