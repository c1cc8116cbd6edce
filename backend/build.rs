//! Compiles the CUDA kernels to PTX, which the driver compiles again for whichever GPU it finds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const KERNELS: &str = "src/ops/cuda/kernels";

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
}
