//! Giving memory back to the kernel.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsString};
use std::os::unix::ffi::OsStringExt;

use nix::libc;
use nix::sys::stat::stat;

const TUNABLES: &str = "GLIBC_TUNABLES";
const THREAD_CACHE: &str = "glibc.malloc.tcache_count=";

/// Starts this program anew in the same process, with no cache of freed blocks in each thread. To the heap such blocks are
/// in use, so after a burst they keep pages all over it, and glibc takes this setting only at a program's start.
/// It gets these arguments, its name first. Returns where they and the setting are so already, or cannot be made so.
/// It must be called before the program has a second thread.
pub fn restart_without_thread_caches(arguments: Vec<OsString>) {
    let tunables = match without_thread_caches(std::env::var_os(TUNABLES)) {
        Some(tunables) => tunables,
        None if std::env::args_os().eq(arguments.iter().cloned()) => return hide_from_children(),
        None => std::env::var_os(TUNABLES).unwrap_or_default(),
    };
    // SAFETY: it takes a number, and gives zero for one that it does not know.
    let (is_secure, path) = unsafe { (libc::getauxval(libc::AT_SECURE) != 0, libc::getauxval(libc::AT_EXECFN)) };
    // The loader hides the setting from a program that has gained rights, which would then start anew for ever.
    if is_secure || path == 0 || cfg!(not(target_env = "gnu")) {
        return;
    }
    // SAFETY: the kernel put this string above the stack, where it stays.
    // The process is named after the path, so /proc/self/exe would not do.
    let path = unsafe { CStr::from_ptr(path as *const _) };
    let [named, running] = [path, c"/proc/self/exe"].map(|it| stat(it).ok().map(|it| (it.st_dev, it.st_ino)));
    if named.is_none() || named != running {
        return;
    }
    let in_c = |text: OsString| CString::new(text.into_vec()).ok();
    let others = std::env::vars_os().filter(|(name, _)| name != TUNABLES);
    let variables = others.chain([(TUNABLES.into(), tunables)]).map(|(name, value)| [name, value].join("=".as_ref()));
    let arguments: Vec<_> = arguments.into_iter().filter_map(in_c).collect();
    let variables: Vec<_> = variables.filter_map(in_c).collect();
    let _ = nix::unistd::execve(path, &arguments, &variables);
}

/// Takes our setting out of the environment, now that glibc has read it.
fn hide_from_children() {
    let Ok(tunables) = std::env::var(TUNABLES) else { return };
    let Some(given) = tunables.strip_suffix(&format!("{THREAD_CACHE}0")) else { return };
    // SAFETY: the program has one thread, so nobody reads the environment meanwhile.
    unsafe {
        match given.trim_end_matches(':') {
            "" => std::env::remove_var(TUNABLES),
            given => std::env::set_var(TUNABLES, given),
        }
    }
}

/// `None` where the cache's size has been chosen.
fn without_thread_caches(tunables: Option<OsString>) -> Option<OsString> {
    let ours = OsString::from(format!("{THREAD_CACHE}0"));
    match tunables.filter(|it| !it.is_empty()) {
        Some(given) if given.to_string_lossy().contains(THREAD_CACHE) => None,
        Some(given) => Some([given, ours].join(":".as_ref())),
        None => Some(ours),
    }
}

/// Has all threads share one heap. By default each takes its own, and keeps the pages that it once used.
pub fn use_one_heap() {
    // SAFETY: it takes two numbers, and locks the allocator itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Returns the heap's free pages.
pub fn trim_heap() {
    // SAFETY: it touches only memory that is free, and locks the allocator itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_users_tunables_are_kept_and_a_restart_is_never_followed_by_another() {
        let after = |given: Option<&str>| super::without_thread_caches(given.map(Into::into));
        assert_eq!(after(Some("glibc.malloc.check=3")).unwrap(), "glibc.malloc.check=3:glibc.malloc.tcache_count=0");
        assert_eq!(after(Some("glibc.malloc.tcache_count=9")), None);
        for given in [None, Some(""), Some("a=b")] {
            assert_eq!(super::without_thread_caches(Some(after(given).unwrap())), None);
        }
    }
}
