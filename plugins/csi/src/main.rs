//! `holdfast-csi`: a CSI driver for local volumes, and a registrar for any driver. See `docs/tasks/bundled-driver.md`.

mod cli;
mod driver;
mod error;
mod filesystem;
mod handle;
mod image;
mod node;
mod pool;
mod provision;
mod registrar;
mod service;
mod snapshots;
mod socket;
mod terms;
mod turns;
mod volumes;

fn main() -> std::process::ExitCode {
    cli::main()
}
