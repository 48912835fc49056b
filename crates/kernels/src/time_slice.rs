//! Keeps threads that compute from delaying threads that keep time.

/// Asks for long time slices for the calling thread, at an unchanged share of the processor.
///
/// From Linux 6.12 on, a waking thread at once displaces one with a longer slice. Otherwise the threads that
/// send tokens, and a client on the same machine, wait up to a tick while the kernels fill every core.
pub fn request_long_time_slices() {
    #[cfg(target_os = "linux")]
    // SAFETY: all zeros is a valid `sched_attr`, and both calls get its address and size for their duration.
    unsafe {
        const SLICE_NANOSECONDS: u64 = 50_000_000;
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0) == 0 {
            attributes.sched_runtime = SLICE_NANOSECONDS;
            // Only a hint: older kernels ignore it and sandboxes may refuse it.
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
