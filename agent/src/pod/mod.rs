//! Pods: one worker for each, which observes, plans and acts.

mod account;
mod address;
mod admit;
pub mod board;
mod claims;
mod cleanup;
mod config;
pub mod confine;
pub mod diaries;
mod handler;
mod mounts;
mod notes;
mod pause;
mod place;
mod post_start;
mod probes;
mod pulls;
mod report;
mod resize;
mod sentence;
mod setbacks;
mod start;
mod stop;
mod supervisor;
mod supplies;
mod users;
mod worker;

pub use self::supervisor::supervise;
