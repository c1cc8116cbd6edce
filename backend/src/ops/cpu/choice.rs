//! Which instructions and which encodings a start uses, and whether those work on this machine.

use anyhow::{Context, Result, anyhow};
use gavel_kernels::{Encoding, Float, InstructionSet, Shape};
use gavel_protocol::link::Precision;

const VARIABLE: &str = "GAVEL_INSTRUCTION_SET";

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
    let mut encodings =
        [Float::Bf16, Float::F16, Float::F32].map(|float| encoding(precision, float)).to_vec();
    encodings.dedup();
    for encoding in encodings {
        gavel_kernels::compare_with_portable(set, encoding)
            .map_err(|difference| mismatch(set, precision, &difference))?;
    }
    Ok(())
}

/// For weights that are multiplied.
pub fn encoding(precision: Precision, stored: Float) -> Encoding {
    match precision {
        Precision::Full => Encoding::Exact(stored),
        Precision::Int16 => Encoding::Int16,
        Precision::Int8 => Encoding::Int8,
    }
}

/// For weights whose rows are only looked up. Integers would be no faster, so they are used only to save memory.
pub fn table_encoding(precision: Precision, stored: Float) -> Encoding {
    match precision {
        Precision::Full | Precision::Int16 => Encoding::Exact(stored),
        Precision::Int8 => Encoding::Int8,
    }
}

/// The memory that a matrix takes, if `precision` holds it as integers.
pub fn integer_bytes(precision: Precision, [height, width]: [usize; 2], is_table: bool) -> Option<u64> {
    let choose = if is_table { table_encoding } else { encoding };
    match choose(precision, Float::F32) {
        Encoding::Exact(_) => None,
        encoding => Some(Shape { height, width, encoding }.bytes() as u64),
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
