//! What tells one model from another: the digest of its files, and the fingerprint of its answers.

use anyhow::Result;
use gavel_kernels::InstructionSet;
use gavel_protocol::link::{DeviceId, ModelSettings, Settings};
use gavel_protocol::sha256_hex;
use serde_json::json;

use super::files::Files;
use crate::device::{self, Profile};
use crate::family::Family;
use crate::layout::embedding;
use crate::ops::cpu;
use crate::source::Verified;

/// 64 bits, so that two of a site's models never share one by chance.
const FINGERPRINT_DIGITS: usize = 16;
/// Fitted files of version 1 hold a digest that leaves out these files, and sentence-transformers' own.
const NOT_IN_VERSION_1: [&str; 2] = ["serve_knowline.sh", "knowline_server.py"];

/// Gives the digest of every file that a model reads, those of an adapter's base included.
pub fn digest(files: &Files) -> String {
    sources(files).filter_map(Verified::digest).collect()
}

/// Gives the digest that a fitted file of version 1 holds for the same files.
pub fn version_1_digest(files: &Files) -> String {
    let left_out = [&NOT_IN_VERSION_1, embedding::FILES].concat();
    sources(files).filter_map(|source| source.digest_without(&left_out)).collect()
}

fn sources(files: &Files) -> impl Iterator<Item = &Verified> {
    files.verified.iter().chain(&files.bases)
}

/// Hashes all that decides a model's answers, short of the last digits on a GPU.
///
/// Limits such as `--max-tokens` are left out: they refuse a request, and never change its answer.
pub fn fingerprint(
    digest: &str,
    families: &[Family],
    model: &ModelSettings,
    settings: &Settings,
) -> Result<String> {
    let surfaces = families.iter().map(|family| family.reader.surface());
    let readings: Vec<_> =
        surfaces.map(|surface| (surface.layout, surface.variant, &surface.temperatures)).collect();
    // A file's name does not decide an answer, and neither does the order of the flags.
    let mut fitted: Vec<_> = model.fitted.iter().map(|file| sha256_hex(&*file.text)).collect();
    fitted.sort();
    let all = json!({
        // A release may mend how a checkpoint is read.
        "release": env!("CARGO_PKG_VERSION"),
        "files": digest,
        "readings": readings,
        "fitted": fitted,
        "precision": model.precision,
        "processor": processor(settings)?,
        "bf16": settings.bf16,
        "plain_ops": settings.plain_ops,
    });
    Ok(sha256_hex(all.to_string())[..FINGERPRINT_DIGITS].into())
}

/// Names the processors that round alike. At `int8` a difference in the last bit can grow until a choice changes.
fn processor(settings: &Settings) -> Result<&'static str> {
    if Profile::of(&device::Options::of(settings)).id != DeviceId::Cpu {
        return Ok("cuda");
    }
    // The vector instruction sets all fuse a multiplication with its addition, and the portable code does not.
    let is_portable = cpu::chosen_instruction_set()? == InstructionSet::PORTABLE;
    Ok(if is_portable { "portable" } else { std::env::consts::ARCH })
}
