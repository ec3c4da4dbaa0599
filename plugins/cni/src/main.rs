//! The plugin that the container runtime executes.

fn main() -> std::process::ExitCode {
    holdfast_cni::serve()
}
