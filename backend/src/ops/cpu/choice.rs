//! Which instructions and which encodings a start uses, and whether those work on this machine.

use anyhow::{Context, Result, anyhow};
use candle_core::DType;
use gavel_kernels::{Encoding, Float, InstructionSet, Shape};
use gavel_protocol::link::Precision;

use crate::weights::{Size, Stored};

const VARIABLE: &str = "GAVEL_INSTRUCTION_SET";

/// What is done with a matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Product,
    /// Its rows are only looked up.
    Table,
}

/// The fastest that the CPU has, unless the operator names another.
pub fn chosen_instruction_set() -> Result<InstructionSet> {
    let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
        return Ok(InstructionSet::fastest());
    };
    let available = InstructionSet::available();
    let chosen = available.iter().find(|set| name.eq_ignore_ascii_case(set.name()));
    chosen
        .copied()
        .with_context(|| format!("{VARIABLE} is {name:?}, but this CPU has only {}", names(&available)))
}

/// Compares each kernel that `precision` can use with the portable form.
pub fn check_kernels(set: InstructionSet, precision: Precision) -> Result<()> {
    let exact = [Float::Bf16, Float::F16, Float::F32].map(Encoding::Exact).into_iter().chain([Encoding::Fp8]);
    let mut encodings: Vec<_> = exact.map(|exact| encoding(precision, exact, Use::Product)).collect();
    encodings.dedup();
    for encoding in encodings {
        gavel_kernels::compare_with_portable(set, encoding)
            .map_err(|difference| mismatch(set, precision, &difference))?;
    }
    Ok(())
}

/// The encoding that changes no weight of a stack that is all FP8, or all floats.
pub fn held_exactly(stack: &[Stored]) -> Encoding {
    if stack[0].is_fp8() { Encoding::Fp8 } else { Encoding::Exact(float(Stored::common_dtype(stack))) }
}

pub fn float(dtype: DType) -> Float {
    match dtype {
        DType::BF16 => Float::Bf16,
        DType::F16 => Float::F16,
        _ => Float::F32,
    }
}

pub fn encoding(precision: Precision, exact: Encoding, usage: Use) -> Encoding {
    match (precision, usage) {
        // In a table integers would be no faster, so they are used only to save memory.
        (Precision::Full | Precision::Fp8, _) | (Precision::Int16, Use::Table) => exact,
        (Precision::Int16, Use::Product) => Encoding::Int16,
        (Precision::Int8, _) => Encoding::Int8,
    }
}

/// The memory that a matrix takes, unless it is held in the floats that it is stored in.
pub fn packed_bytes(precision: Precision, size: Size, usage: Use) -> Option<u64> {
    let exact = if size.is_fp8 { Encoding::Fp8 } else { Encoding::Exact(Float::F32) };
    match encoding(precision, exact, usage) {
        Encoding::Exact(_) => None,
        encoding => Some(Shape { height: size.height, width: size.width, encoding }.bytes() as u64),
    }
}

fn mismatch(set: InstructionSet, precision: Precision, difference: &str) -> anyhow::Error {
    let lower: Vec<_> =
        InstructionSet::available().into_iter().skip_while(|&other| other != set).skip(1).collect();
    anyhow!(
        "the {} kernel for --precision {} disagrees with the portable form: {difference}; set {VARIABLE} to one of {}",
        set.title(),
        precision.name(),
        names(&lower),
    )
}

fn names(sets: &[InstructionSet]) -> String {
    sets.iter().map(|set| set.name()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_names_the_kernel_and_only_the_sets_below_it() {
        let fastest = InstructionSet::fastest();
        let message = mismatch(fastest, Precision::Int8, "output 3 is 1, not 2").to_string();
        assert!(
            message.starts_with(&format!("the {} kernel for --precision int8 disagrees", fastest.title()))
        );
        assert!(
            message.ends_with(&format!("{VARIABLE} to one of {}", names(&InstructionSet::available()[1..])))
        );
    }
}
