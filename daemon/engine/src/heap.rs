//! Makes glibc's allocator give freed memory back to the system. Other allocators are left as they are.
//!
//! It has a heap for each thread, and hands an ended thread's heap to the next. So in time every heap has served a
//! load or a large request, and left alone each would keep the most that it ever held.

/// Bounds the free end of each heap, which [`trim`] does not reach. By default it may grow to 64 MiB.
pub fn bound() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        /// Larger blocks are mappings of their own. A step's are smaller, so it causes no page faults.
        const LARGE: libc::c_int = 1 << 20;
        // SAFETY: the calls take no pointer.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGE);
        }
    }
}

/// Gives back the free pages within all heaps. It locks each in turn, so it is not for the time between two steps.
pub fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::malloc_trim(0)
    };
}
