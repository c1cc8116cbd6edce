//! FP8 checkpoints against their twins, in which each weight is torch's value for its code times its scale.

use std::collections::HashMap;
use std::fs;

use candle_core::{Device, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use super::*;
use crate::ops::cuda::shim;
use crate::weights::weight_files;

const BLOCK_WEIGHT: &str = "model.layers.1.mlp.up_proj.weight";

pub type Tensors = HashMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn torch_values() -> Vec<f32> {
    fixture("").json::<Vec<u32>>("fp8-codes.json").unwrap().into_iter().map(f32::from_bits).collect()
}

/// Copies a fixture, and applies `change` to its tensors.
pub fn changed(name: &str, change: impl FnOnce(&mut Tensors)) -> TempDir {
    let source = fixture(name);
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(source.path()).unwrap().flatten() {
        if !file.file_name().to_string_lossy().contains(".safetensors") {
            fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
        }
    }
    let mut tensors = Tensors::new();
    for file in weight_files(&source).unwrap() {
        let bytes = fs::read(source.path().join(file)).unwrap();
        for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
            tensors.insert(name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()));
        }
    }
    change(&mut tensors);
    let views = tensors
        .iter()
        .map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &copy.path().join("model.safetensors")).unwrap();
    copy
}

fn dequantize(tensors: &mut Tensors) {
    let values = torch_values();
    let names: Vec<_> = tensors.keys().filter(|name| name.contains(".weight_scale")).cloned().collect();
    assert!(!names.is_empty());
    for name in names {
        let (_, grid, scales) = tensors.remove(&name).unwrap();
        let scales: Vec<_> = scales.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let (dtype, shape, bytes) = tensors.get_mut(name.split("_scale").next().unwrap()).unwrap();
        let [rows, columns] = grid.try_into().unwrap_or([1, 1]);
        let weight = |(at, &code): (usize, &u8)| {
            let row = at / shape[1] * rows / shape[0];
            let column = at % shape[1] * columns / shape[1];
            values[usize::from(code)] * scales[row * columns + column]
        };
        *bytes = bytes.iter().enumerate().map(weight).flat_map(f32::to_le_bytes).collect();
        *dtype = Dtype::F32;
    }
}

pub fn read(folder: &TempDir) -> Family {
    Family::read_folder(Folder::new(folder.path()), &Default::default()).unwrap()
}

/// Computes logits on the CPU at `full` and `int8`, and through the shim in both of its types.
fn logits(family: &Family) -> Vec<Logits> {
    let cpu = |precision| engine_with(Cpu::with(InstructionSet::fastest(), precision), family, 64);
    let cuda = |narrow| engine_with(shim::ops(narrow), family, 64);
    let engines = [cpu(Precision::Full), cpu(Precision::Int8), cuda(DType::F16), cuda(DType::BF16)];
    engines.map(|engine| run_one(engine, &line(3, 70))).into()
}

#[test]
fn every_code_has_torch_s_value() {
    let values = torch_values();
    assert_eq!(values.len(), 256);
    for (code, expected) in (0..=u8::MAX).zip(values) {
        let value = gavel_kernels::fp8::decode(code.into());
        assert_eq!(gavel_kernels::fp8::is_nan(code), expected.is_nan());
        assert!(value.to_bits() == expected.to_bits() || value.is_nan() && expected.is_nan(), "{code}");
    }
}

#[test]
fn each_format_gives_the_bits_of_its_dequantised_twin() {
    for name in ["fp8-block", "fp8-channel"] {
        assert_eq!(logits(family(name)), logits(&read(&changed(name, dequantize))), "{name}");
    }
}

#[test]
fn one_scale_may_serve_a_whole_matrix() {
    let one_scale = |tensors: &mut Tensors| {
        tensors
            .insert(format!("{BLOCK_WEIGHT}_scale_inv"), (Dtype::F32, vec![], 0.001f32.to_le_bytes().into()));
    };
    let twin = changed("fp8-block", |tensors| {
        one_scale(tensors);
        dequantize(tensors);
    });
    assert_eq!(logits(&read(&changed("fp8-block", one_scale))), logits(&read(&twin)));
}

#[test]
fn quantising_the_twin_at_load_gives_torch_s_codes_again() {
    let mut twin = read(&changed("fp8-block", dequantize));
    twin.weights.quantize_at_load();
    let stored = |family: &Family| family.weights.get(BLOCK_WEIGHT, &[256, 128]).unwrap().rows(100..200);
    let [again, original] = [&twin, family("fp8-block")]
        .map(|family| crate::weights::Stored::read_fp8(&[stored(family)]).unwrap());
    assert_eq!(again.codes, original.codes);
    assert_close(&vec![again.scales], &vec![original.scales], 1e-9, "scales");
}

#[test]
fn quantising_at_load_leaves_tables_and_the_delta_rule_s_gates_alone() {
    let weights = &family_at(Precision::Fp8, "decider-chat").weights;
    let matrices = weights.sizes().filter(|(name, size)| size.width > 1 && !name.contains("conv1d"));
    for (name, size) in matrices {
        let is_left =
            ["embed_tokens", "lm_head", "in_proj_a", "in_proj_b"].iter().any(|part| name.contains(part));
        assert_eq!(size.is_fp8, !is_left, "{name}");
    }
    // A tensor that the checkpoint keeps in floats is not quantised.
    let count = |family: &Family| family.weights.sizes().filter(|(_, size)| size.is_fp8).count();
    assert_eq!(count(family_at(Precision::Fp8, "fp8-channel")), count(family("fp8-channel")));
}

#[test]
fn weights_quantised_at_load_give_the_shim_the_bits_of_their_twin() {
    let quantized = family_at(Precision::Fp8, "decider");
    let twin = changed("decider", |tensors| {
        for (name, (dtype, shape, bytes)) in tensors {
            let values: Tensor = quantized.weights.get(name, shape).unwrap().load(&Device::Cpu).unwrap();
            *dtype = values.dtype().into();
            bytes.clear();
            values.write_bytes(bytes).unwrap();
        }
    });
    assert_eq!(logits(quantized), logits(&read(&twin)));
    assert_ne!(logits(quantized), logits(family("decider")));
}

#[test]
fn damaged_fp8_is_refused_by_the_tensor_s_name() {
    let scales = format!("{BLOCK_WEIGHT}_scale_inv");
    let refusal = |change: &dyn Fn(&mut Tensors)| {
        let family = read(&changed("fp8-block", change));
        let ops: [Rc<dyn Ops>; 2] = [Rc::new(Cpu::default()), Rc::new(shim::ops(DType::F16))];
        let [on_cpu, on_cuda] =
            ops.map(|ops| format!("{:#}", Part::load(ops, &family, Footprint::default()).err().unwrap()));
        assert!(on_cpu.contains(BLOCK_WEIGHT) && on_cuda.contains(BLOCK_WEIGHT), "{on_cpu}, {on_cuda}");
        on_cpu
    };
    for code in [0x7f, 0xff] {
        assert!(
            refusal(&|tensors| tensors.get_mut(BLOCK_WEIGHT).unwrap().2[30_000] = code)
                .contains("not a number")
        );
    }
    assert!(refusal(&|tensors| drop(tensors.remove(&scales))).contains("have no"));
    assert!(refusal(&|tensors| tensors.get_mut(&scales).unwrap().1.reverse()).contains("block of 128"));
    assert!(
        refusal(&|tensors| tensors.get_mut(BLOCK_WEIGHT).unwrap().0 = Dtype::F8_E5M2).contains("F8_E5M2")
    );
    let widened = (Dtype::BF16, vec![256, 128], vec![0; 2 * 256 * 128]);
    assert!(
        refusal(&|tensors| drop(tensors.insert(BLOCK_WEIGHT.into(), widened.clone()))).contains("is not FP8")
    );
}
