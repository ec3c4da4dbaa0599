//! The seccomp profile of a sandbox's own process, which only waits.
//!
//! It allows a part of what containerd's default does. runc compiles a profile anew for each sandbox, and the default's
//! hundreds of calls for three architectures take a twentieth of a pod's whole start.

use serde_json::{Value, json};

use crate::blocker::Symptom;

/// What the runtime does between loading the profile and running the program, what a C library or Go does at its start, and what
/// `pause`, a shell's `sleep` or an init needs. The runtime leaves out those that an architecture lacks.
const CALLS: &str = "\
    access arch_prctl brk clock_gettime clock_nanosleep close close_range dup dup2 dup3 epoll_create1 epoll_ctl epoll_pwait \
    eventfd2 execve exit exit_group faccessat faccessat2 fcntl fork fstat fstatfs futex getcwd getdents64 getegid geteuid getgid \
    getpid getppid getrandom getrlimit gettid getuid kill lseek madvise mmap mprotect munmap nanosleep newfstatat open openat \
    openat2 pause pipe pipe2 poll ppoll prctl pread64 prlimit64 pselect6 read readlink readlinkat restart_syscall rseq \
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sched_getaffinity sched_yield set_robust_list \
    set_tid_address setpgid sigaltstack signalfd4 stat statx tgkill uname vfork wait4 waitid write writev";
/// Every `CLONE_NEW…` flag that `clone` takes.
const NEW_NAMESPACES: u32 = 0x7E02_0000;
/// Libraries take this to mean an old kernel, and try an older call.
const ENOSYS: u32 = 38;

/// Whether a sandbox may get it. Other runtimes and handlers may run more under a sandbox's profile, or other calls.
pub fn suits(runtime: &str, handler: &str) -> bool {
    runtime == "containerd" && handler.is_empty() && cfg!(any(target_arch = "x86_64", target_arch = "aarch64"))
}

/// Whether a sandbox's failure may be due to its profile. The network is set up before that is read.
pub fn may_explain(failure: Symptom) -> bool {
    !matches!(failure, Symptom::NetworkPlugin | Symptom::NoAddresses)
}

/// As the OCI runtime specification spells it. With no architecture named, it is the host's alone.
pub fn profile() -> Value {
    let no_namespace = json!({"index": 0, "value": NEW_NAMESPACES, "valueTwo": 0, "op": "SCMP_CMP_MASKED_EQ"});
    json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": ENOSYS,
        "syscalls": [
            {"names": Vec::from_iter(CALLS.split(' ')), "action": "SCMP_ACT_ALLOW"},
            {"names": ["clone"], "action": "SCMP_ACT_ALLOW", "args": [no_namespace]},
        ],
    })
}
