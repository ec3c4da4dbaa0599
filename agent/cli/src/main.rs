//! The `holdfast` program.

fn main() -> std::process::ExitCode {
    // An agent with no plugin beside it installs itself under that name, which links and stubs then lead to.
    // The name has a suffix once the file has been replaced.
    let own = std::env::current_exe().unwrap_or_default();
    if own.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(holdfast_cni::PROGRAM.as_bytes())) {
        return holdfast_cni::serve();
    }
    holdfast::cli::main()
}
