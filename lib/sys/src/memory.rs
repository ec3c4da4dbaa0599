//! Giving memory back to the kernel.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use nix::libc;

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

/// Unmaps the code and constants of this program and its libraries. They stay in the page cache, where the kernel now takes
/// them first when it is short, and each page that is used again comes back with a minor fault.
pub fn release_code() {
    extern "C" fn each(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        let page =
            nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().map_or(1 << 16, |it| it as usize);
        // SAFETY: the loader passes a description, with that many headers, which it keeps until we return.
        let (base, headers) = unsafe {
            ((*object).dlpi_addr, std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()))
        };
        for header in headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
            // Whole pages only, since a writable segment may share the first or the last.
            let first = base.wrapping_add(header.p_vaddr) as usize;
            let (start, end) = (first.next_multiple_of(page), (first + header.p_filesz as usize) / page * page);
            if start < end {
                // SAFETY: the segment is a mapping of a file and was never writable, so it reads the same afterwards.
                // Relocations go to writable segments alone, which the loader protects later and which are left out here.
                unsafe { libc::madvise(start as *mut c_void, end - start, libc::MADV_DONTNEED) };
            }
        }
        0
    }
    // SAFETY: the callback has the loader's signature, and does not unwind.
    unsafe { libc::dl_iterate_phdr(Some(each), std::ptr::null_mut()) };
}

#[cfg(test)]
mod tests {
    #[test]
    fn released_constants_leave_the_resident_set_and_read_the_same() {
        static TABLE: [u8; 16 << 20] = [7; 16 << 20];
        let resident = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            status
                .lines()
                .find_map(|it| it.strip_prefix("RssFile:")?.split_whitespace().next()?.parse::<usize>().ok())
                .unwrap()
        };
        let read = || std::hint::black_box(&TABLE).iter().step_by(4096).all(|byte| *byte == 7);
        assert!(read());
        let before = resident();
        super::release_code();
        assert!(resident() + (8 << 10) < before);
        assert!(read());
    }
}
