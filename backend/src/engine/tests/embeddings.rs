//! Embedding models, on the rows that their layout writes.

use super::*;
use crate::layout::Allowance;
use crate::ops::cuda::shim;

#[test]
fn the_cuda_kernels_give_the_vectors_of_the_cpu_however_the_passes_are_cut() {
    for name in ["bert", "roberta", "xlm-roberta", "modernbert"] {
        let family = Family::read_folder(fixture(&format!("embedding/{name}")), &Default::default()).unwrap();
        let allowance = Allowance::UNLIMITED;
        let rows_of = |text: &str| family.reader.embedder().unwrap().windows(text, &allowance).unwrap().rows;
        let rows = ["", "Where is my order?", &"It is 7 days late. ".repeat(9)].map(rows_of).concat();
        let on_cpu = |pass| run_one(engine_with(Cpu::default(), &family, pass), &rows);
        let on_shim = |pass| run_one(engine_with(shim::ops(DType::F16), &family, pass), &rows);
        let (expected, actual) = (on_cpu(4096), on_shim(4096));
        assert_close(&actual, &expected, 0.03, name);
        assert_eq!((on_cpu(20), on_shim(20)), (expected, actual), "{name}");
    }
}
