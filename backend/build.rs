//! Compiles the CUDA kernels to PTX, which the driver compiles again for whichever GPU it finds.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const KERNELS: &str = "src/ops/cuda/kernels";
/// Before this version a memory pool has no size, so nothing can be capped.
const OLDEST_TOOLKIT: (u32, u32) = (12, 2);

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed={KERNELS}");
    println!("cargo::rerun-if-env-changed=NVCC");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for (file, definition) in [("f16.ptx", "-DF16"), ("bf16.ptx", "-DBF16")] {
        let status = Command::new(env::var_os("NVCC").unwrap_or("nvcc".into()))
            .args(["--ptx", "-arch=compute_80", "-std=c++17", definition, &format!("{KERNELS}/all.cu"), "-o"])
            .arg(folder.join(file))
            .status()
            .expect("`--features cuda` needs the CUDA toolkit, with nvcc on PATH");
        assert!(status.success(), "nvcc could not compile the kernels");
    }
    let ptx = fs::read_to_string(folder.join("f16.ptx")).expect("nvcc wrote this file");
    let (major, minor) = release(&ptx).expect("nvcc names its release at the top of its output");
    assert!((major, minor) >= OLDEST_TOOLKIT, "the CUDA toolkit is {major}.{minor}; use 12.2 or later");
    // This is how the driver writes a version.
    println!("cargo::rustc-env=TOOLKIT_VERSION={}", 1000 * major + 10 * minor);
}

fn release(ptx: &str) -> Option<(u32, u32)> {
    let (_, rest) = ptx.split_once(", release ")?;
    let (major, minor) = rest.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}
