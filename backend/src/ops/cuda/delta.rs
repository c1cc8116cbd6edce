//! Launches the kernel of `delta.cuh`.

use bytemuck::{Pod, Zeroable, bytes_of};
use candle_core::{DType, Result, Tensor};

use super::{CudaPass, Launch, View};
use crate::ops::{DeltaInputs, DeltaRule, DeltaShape, Fault, Later};

const THREADS: usize = 128;
const COLUMNS: usize = 16;
const LARGEST_KEY: usize = 128;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Delta {
    out: View,
    queries: View,
    keys: View,
    values: View,
    a: View,
    b: View,
    rate: View,
    bias: View,
    slots: View,
    pieces: u64,
    steps: u64,
    walks: u64,
    before: u64,
    after: u64,
    key_size: u32,
    value_size: u32,
    heads_per_key: u32,
    padding: u32,
}

pub fn check_supported(shape: &DeltaShape) -> Result<()> {
    if shape.key_size > LARGEST_KEY || !shape.value_heads.is_multiple_of(shape.key_heads) {
        return Err(Fault::Unsupported(format!("{shape:?}, with keys over {LARGEST_KEY}")).into());
    }
    Ok(())
}

pub fn delta_rule(
    prepared: &CudaPass,
    rule: &DeltaRule,
    inputs: &DeltaInputs,
    before: &[Option<Tensor>],
) -> Result<(Tensor, Vec<Option<Tensor>>)> {
    let DeltaShape { key_heads, value_heads, key_size, value_size } = rule.shape;
    check_supported(&rule.shape)?;
    let CudaPass { cuda, pass, tables } = prepared;
    let height = pass.tokens().len();
    let state_height = value_heads * key_size;
    let states = |count: usize| cuda.output(count * state_height, value_size, DType::F32);
    let state_view = |state: &Tensor| cuda.wide_view(state, state_height, value_size);
    let kept = pass.pieces().iter().map(|piece| {
        (piece.later == Later::Resume)
            .then(|| states(1)?.0.reshape((value_heads, key_size, value_size)))
            .transpose()
    });
    let kept = kept.collect::<Result<Vec<_>>>()?;
    let before = cuda.upload_views(&before[..pass.pieces().len()], state_view)?;
    let after = cuda.upload_views(&kept, state_view)?;
    let slots = (tables.slot_count > 0).then(|| states(tables.slot_count)).transpose()?;

    let (result, out) = cuda.output(height, value_heads * value_size, cuda.gpu.narrow())?;
    let arguments = Delta {
        out,
        queries: cuda.narrow_view(&inputs.queries, height, key_heads * key_size)?,
        keys: cuda.narrow_view(&inputs.keys, height, key_heads * key_size)?,
        values: cuda.narrow_view(&inputs.values, height, value_heads * value_size)?,
        a: cuda.narrow_view(&inputs.a, height, value_heads)?,
        b: cuda.narrow_view(&inputs.b, height, value_heads)?,
        rate: cuda.wide_view(&rule.rate, 1, value_heads)?,
        bias: cuda.wide_view(&rule.bias, 1, value_heads)?,
        slots: slots.as_ref().map(|(_, view)| *view).unwrap_or_default(),
        pieces: tables.pieces.address,
        steps: tables.steps.address,
        walks: tables.walks.address,
        before: before.address,
        after: after.address,
        key_size: key_size as u32,
        value_size: value_size as u32,
        heads_per_key: (value_heads / key_heads) as u32,
        padding: 0,
    };
    let launch = Launch::new([value_size.div_ceil(COLUMNS), value_heads, tables.walk_count], THREADS);
    // SAFETY: every matrix and state has the rule's shape, and there are as many slots as the tables name.
    unsafe { cuda.gpu.launch("delta_rule", launch, bytes_of(&arguments)) }?;
    Ok((result, kept))
}
