//! The backend is a binary of its own because a CUDA build links the driver, and the front must start
//! and explain itself without one.

fn main() -> std::process::ExitCode {
    gavel_backend::run(env!("BUILD_ID"))
}
