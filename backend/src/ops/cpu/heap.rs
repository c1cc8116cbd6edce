//! Buffer reuse. By default glibc hands each freed tensor back to the kernel, and faulting its pages in
//! again for the next op costs more than anything else outside the products.

/// Lets the allocator keep what a pass frees for the next one.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these only set the allocator's thresholds, under its own lock.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 32 << 20);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 256 << 20);
    }
}

/// Makes new threads share the heaps that exist. Each new heap would reserve 64 MiB of address space.
pub fn share_heaps() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only sets one of the allocator's limits, under its own lock.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// Returns what is free now, such as the remains of parsing a tokenizer.
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: this only releases pages that hold no allocation.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
