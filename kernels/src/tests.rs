//! Every instruction set that this machine has, on seeded matrices whose sizes fill nothing evenly.

use half::{bf16, f16};

use crate::check::{pack, pack_fp8, product};
use crate::encoding::BLOCK_COLUMNS;
use crate::steps::Work;
use crate::tiles::{Kernel, TILE_TOKENS, widen_with};
use crate::*;

const EXACT: [Encoding; 3] =
    [Encoding::Exact(Float::Bf16), Encoding::Exact(Float::F16), Encoding::Exact(Float::F32)];
const INTEGER: [Encoding; 2] = [Encoding::Int16, Encoding::Int8];

/// Tokens, rows of weights, and columns.
const SIZES: [(usize, usize, usize); 9] = [
    (29, 130, 384),
    (1, 1, 1),
    (2, 17, 15),
    (9, 70, 256),
    (4, 200, 300),
    (11, 33, 960),
    (6, 64, 576),
    (299, 20, 40),
    (100, 130, 384),
];

#[derive(Clone)]
struct Case {
    width: usize,
    inputs: Vec<f32>,
    weights: Vec<f32>,
}

impl Case {
    /// Roughly normal values, with an outlier among the inputs now and then. Every float type holds the weights.
    fn seeded((tokens, height, width): (usize, usize, usize)) -> Self {
        let mut state = (tokens * height * width) as u64;
        let mut uniform = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 40) as f32 / (1 << 24) as f32 - 0.5
        };
        let mut normal = || uniform() + uniform() + uniform();
        let inputs =
            (0..tokens * width).map(|at| normal() * if at % 97 == 5 { 300.0 } else { 1.0 }).collect();
        let weights = (0..height * width).map(|_| (normal() * 128.0).round() / 1024.0).collect();
        Self { width, inputs, weights }
    }

    fn shape(&self, encoding: Encoding) -> Shape {
        Shape { height: self.weights.len() / self.width, width: self.width, encoding }
    }

    fn pack(&self, set: InstructionSet, encoding: Encoding) -> Vec<Line> {
        let source = match encoding {
            Encoding::Exact(float) => float,
            Encoding::Int16 | Encoding::Int8 => Float::Bf16,
            Encoding::Fp8 => return pack_fp8(self.shape(encoding), &self.as_fp8()),
        };
        let bytes = self.weights.iter().flat_map(|&weight| match source {
            Float::Bf16 => bf16::from_f32(weight).to_le_bytes().to_vec(),
            Float::F16 => f16::from_f32(weight).to_le_bytes().to_vec(),
            Float::F32 => weight.to_le_bytes().to_vec(),
        });
        pack(set, self.shape(encoding), source, &bytes.collect::<Vec<_>>())
    }

    /// Every row and block has a scale of its own.
    fn as_fp8(&self) -> fp8::Rows {
        let codes = self.weights.iter().map(|weight| fp8::encode(weight * 2000.0)).collect();
        let count = self.weights.len() / self.width * self.width.div_ceil(fp8::BLOCK);
        fp8::Rows { width: self.width, codes, scales: (0..count).map(|at| 0.37 / (at + 1) as f32).collect() }
    }

    fn product_with(&self, set: InstructionSet, kernel: Kernel, encoding: Encoding) -> Vec<f32> {
        let shape = self.shape(encoding);
        let inputs =
            Inputs { values: &self.inputs, stride: self.width, tokens: self.inputs.len() / self.width };
        product(set, kernel, inputs, Packed::new(shape, &self.pack(set, encoding)))
    }

    fn product(&self, set: InstructionSet, encoding: Encoding) -> Vec<f32> {
        self.product_with(set, Kernel::of(set, encoding), encoding)
    }

    /// Each token's inputs with each row of weights, in the order of a product's outputs.
    fn pairs(&self) -> impl Iterator<Item = (&[f32], &[f32])> {
        let rows = self.weights.chunks(self.width);
        self.inputs.chunks(self.width).flat_map(move |inputs| rows.clone().map(move |row| (inputs, row)))
    }
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right)).sum()
}

fn norm(values: &[f32]) -> f64 {
    dot(values, values).sqrt()
}

/// The largest error that is allowed, as a share of the size that a product of random directions has.
fn tolerance(encoding: Encoding) -> f64 {
    if encoding == Encoding::Int16 { 1e-3 } else { 0.06 }
}

#[test]
fn an_exact_product_sums_each_block_in_the_order_of_its_columns_and_then_the_blocks() {
    for case in SIZES.map(Case::seeded) {
        for set in InstructionSet::available() {
            let step = |sum: f32, (input, &weight): (&f32, &f32)| {
                if set == InstructionSet::PORTABLE {
                    sum + input * weight
                } else {
                    input.mul_add(weight, sum)
                }
            };
            let product = |(inputs, row): (&[f32], &[f32])| {
                let blocks = inputs.chunks(BLOCK_COLUMNS).zip(row.chunks(BLOCK_COLUMNS));
                blocks.map(|(inputs, row)| inputs.iter().zip(row).fold(0.0, step)).sum::<f32>()
            };
            let chains: Vec<_> = case.pairs().map(product).collect();
            for encoding in EXACT {
                assert_eq!(case.product(set, encoding), chains, "{set:?}, {encoding:?}");
            }
        }
    }
}

#[test]
fn fp8_has_the_rows_and_the_products_of_its_dequantised_weights() {
    for case in SIZES.map(Case::seeded) {
        let twin = Case { weights: case.as_fp8().weights(), ..case.clone() };
        for set in InstructionSet::available() {
            assert_eq!(
                case.product(set, Encoding::Fp8),
                twin.product(set, Encoding::Exact(Float::F32)),
                "{set:?}"
            );
        }
        let lines = case.pack(InstructionSet::PORTABLE, Encoding::Fp8);
        let mut read = vec![0.0; case.weights.len()];
        for (row, values) in read.chunks_mut(case.width).enumerate() {
            Packed::new(case.shape(Encoding::Fp8), &lines).read_row(row, values);
        }
        assert_eq!(read, twin.weights);
    }
}

#[test]
fn a_value_gets_the_nearest_fp8_code_and_at_a_tie_the_even_one() {
    for code in 0..0x7e_u8 {
        let [low, high] = [code, code + 1].map(|code| fp8::decode(code.into()));
        let middle = low.midpoint(high);
        let values = [low, middle.next_down(), middle, middle.next_up(), high];
        let codes = [code, code, code.next_multiple_of(2), code + 1, code + 1];
        assert_eq!(values.map(fp8::encode), codes);
        assert_eq!(values.map(|value| fp8::encode(-value)), codes.map(|code| code | 0x80));
    }
    assert_eq!([449.0, f32::INFINITY, f32::NAN].map(fp8::encode), [0x7e; 3]);
}

#[test]
fn integer_products_have_the_portable_form_s_bits_in_every_instruction_set() {
    for case in SIZES.map(Case::seeded) {
        for encoding in INTEGER {
            let portable = case.product(InstructionSet::PORTABLE, encoding);
            for set in InstructionSet::available() {
                assert_eq!(case.product(set, encoding), portable, "{set:?}, {encoding:?}");
            }
        }
    }
}

#[test]
fn strips_of_four_panels_give_the_same_bits_as_strips_of_one() {
    let set = InstructionSet::PORTABLE;
    for case in SIZES.map(Case::seeded) {
        for encoding in EXACT.into_iter().chain(INTEGER) {
            let wide = case.product_with(set, Kernel::widest_portable(encoding), encoding);
            assert_eq!(wide, case.product(set, encoding), "{encoding:?}");
        }
    }
}

#[test]
fn integer_products_are_near_the_true_ones_at_any_magnitude() {
    for magnitude in [1.0, 1e-20, 1e25] {
        for mut case in SIZES.map(Case::seeded) {
            case.inputs = case.inputs.iter().map(|input| input * magnitude).collect();
            for encoding in INTEGER {
                let product = case.product(InstructionSet::fastest(), encoding);
                for (got, (inputs, row)) in product.into_iter().zip(case.pairs()) {
                    let usual = norm(inputs) * norm(row) / (case.width as f64).sqrt();
                    let error = (f64::from(got) - dot(inputs, row)).abs();
                    assert!(error <= tolerance(encoding) * usual, "{encoding:?}: {error} in {usual}");
                }
            }
        }
    }
}

#[test]
fn the_largest_sums_do_not_overflow() {
    for count in [1, 2, 3, 100, 256] {
        let row: Vec<f32> = (0..256).map(|column| if column < count { 1.0 } else { 0.0 }).collect();
        let opposite = row.iter().map(|value| -value).collect();
        let case = Case { width: 256, inputs: row.clone(), weights: [row, opposite].concat() };
        for set in InstructionSet::available() {
            for encoding in INTEGER {
                for (got, sign) in case.product(set, encoding).into_iter().zip([1.0, -1.0]) {
                    assert!(
                        (got / count as f32 - sign).abs() < 0.02,
                        "{set:?}, {encoding:?}: {got} for {count}"
                    );
                }
            }
        }
    }
}

/// A row times itself makes every product positive, which is the hardest case for sums of 16 bits.
#[test]
fn int8_sums_of_a_row_with_itself_neither_saturate_nor_wrap() {
    let mut case = Case::seeded((1, 120, 512));
    // These rows are spikes, which the rotation turns into columns that are all as large as each other.
    for (row, weights) in case.weights.chunks_mut(512).take(20).enumerate() {
        weights.fill(0.0);
        weights[row * 13] = 1.0;
    }
    // These are the reverse: they become a few large neighbours.
    for (row, weights) in case.weights.chunks_mut(256).skip(40).take(40).enumerate() {
        weights.fill(0.0);
        for part in 0..1 + row % 8 {
            weights[32 * part + row / 8] = 1.0;
        }
        crate::rotate::rotate_back(weights);
    }
    case.inputs = case.weights.clone();
    let portable = case.product(InstructionSet::PORTABLE, Encoding::Int8);
    for set in InstructionSet::available() {
        assert_eq!(case.product(set, Encoding::Int8), portable, "{set:?}");
    }
}

#[test]
fn a_token_gets_the_same_bits_alone_and_at_any_number_of_threads() {
    let set = InstructionSet::fastest();
    let case = Case::seeded((299, 150, 270));
    for encoding in EXACT.into_iter().chain(INTEGER) {
        let together = case.product(set, encoding);
        for token in [0, 7, 298] {
            let alone = Case { inputs: case.inputs[token * 270..][..270].to_vec(), ..case.clone() };
            assert_eq!(alone.product(set, encoding), together[token * 150..][..150]);
        }
        for threads in [1, 5] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert_eq!(pool.install(|| case.product(set, encoding)), together);
        }
    }
}

#[test]
fn what_lies_between_rows_of_inputs_is_never_used() {
    for case in SIZES.map(Case::seeded) {
        let values = case.inputs.chunks(case.width).collect::<Vec<_>>().join(&[f32::NAN; 19][..]);
        let inputs =
            Inputs { values: &values, stride: case.width + 19, tokens: case.inputs.len() / case.width };
        for set in InstructionSet::available() {
            for encoding in EXACT.into_iter().chain(INTEGER) {
                let lines = case.pack(set, encoding);
                let weights = Packed::new(case.shape(encoding), &lines);
                let apart = product(set, Kernel::of(set, encoding), inputs, weights);
                assert_eq!(apart, case.product(set, encoding), "{set:?}, {encoding:?}");
            }
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_its_own_outputs_and_no_others() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut case = Case::seeded((3, 5, 300));
        case.inputs[300 + 280] = bad;
        case.weights[2 * 300 + 7] = bad;
        // Zeros on the other side must not hide it.
        case.inputs[..300].fill(0.0);
        case.weights[..300].fill(0.0);
        for set in InstructionSet::available() {
            for encoding in EXACT.into_iter().chain(INTEGER) {
                for (at, output) in case.product(set, encoding).into_iter().enumerate() {
                    let is_spoilt = at / 5 == 1 || at % 5 == 2;
                    assert_eq!(output.is_finite(), !is_spoilt, "{set:?}, {encoding:?}, output {at}");
                }
            }
        }
    }
}

#[test]
fn a_row_is_read_back_exactly_or_within_its_rounding() {
    for case in SIZES.map(Case::seeded) {
        for encoding in EXACT.into_iter().chain(INTEGER) {
            let lines = case.pack(InstructionSet::fastest(), encoding);
            let packed = Packed::new(case.shape(encoding), &lines);
            for (index, row) in case.weights.chunks(case.width).enumerate() {
                let mut read = vec![0.0; case.width];
                packed.read_row(index, &mut read);
                let errors: Vec<_> = read.iter().zip(row).map(|(read, weight)| read - weight).collect();
                let allowed = if INTEGER.contains(&encoding) { tolerance(encoding) / 3.0 } else { 0.0 };
                assert!(norm(&errors) <= allowed * norm(row), "{encoding:?}, row {index}");
            }
        }
    }
}

#[test]
fn every_instruction_set_passes_the_check_at_a_start() {
    for set in InstructionSet::available() {
        for encoding in EXACT.into_iter().chain(INTEGER) {
            assert_eq!(compare_with_portable(set, encoding), Ok(()), "{set:?}, {encoding:?}");
        }
    }
}

#[test]
fn every_f16_widens_exactly_in_every_instruction_set() {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    let block: Vec<Line> =
        all.as_chunks::<{ 2 * PANEL_ROWS }>().0.iter().copied().map(bytemuck::cast).collect();
    for set in InstructionSet::available() {
        let mut wide = vec![[0; PANEL_ROWS]; 2 * block.len()];
        widen_with(set, Encoding::Exact(Float::F16), &block, &mut wide);
        for (at, &bits) in all.iter().enumerate() {
            let word = at / 2;
            let ours = f32::from_bits(wide[2 * (word / PANEL_ROWS) + at % 2][word % PANEL_ROWS]);
            let reference = f16::from_bits(bits).to_f32();
            let is_same = ours.to_bits() == reference.to_bits() || ours.is_nan() && reference.is_nan();
            assert!(is_same, "{set:?}, {bits:#x}");
        }
    }
}

#[test]
fn every_tile_of_every_strip_is_finished_once_at_any_number_of_threads() {
    for (tokens, panels, strip_panels, matrices) in
        [(1_usize, 4, 4, 1), (97, 164, 4, 2), (288, 12, 1, 2), (180, 64, 1, 1)]
    {
        let of_strip = |panel| (0..tokens.div_ceil(TILE_TOKENS)).map(move |tile| (panel, tile));
        let all: Vec<_> = (0..panels).step_by(strip_panels).flat_map(of_strip).collect();
        for (threads, weight_bytes) in
            [1, 2, 3, 64].into_iter().flat_map(|threads| [(threads, 0), (threads, 1 << 30)])
        {
            let work = Work { tokens, matrices, panels, strip_panels, blocks: 3, weight_bytes };
            let (tasks, _) = work.tasks(threads);
            let last_steps = tasks.iter().flat_map(|task| work.steps(task)).filter(|step| step.is_last);
            let finished = last_steps.flat_map(|step| step.tiles.map(move |tile| (step.panel, tile)));
            let mut finished: Vec<_> = finished.collect();
            finished.sort_unstable();
            assert_eq!(finished, all, "{tokens} tokens, {threads} threads");
        }
    }
}
