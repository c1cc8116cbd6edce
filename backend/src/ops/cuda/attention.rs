//! Launches the kernels of `attention.cuh`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of};
use candle_core::{Result, Tensor};

use super::launch::Table;
use super::tables::Tables;
use super::{Cuda, CudaPass, Launch, View};
use crate::ops::{AttentionShape, Fault, History, Pass};

const THREADS: usize = 128;
const SLOTS: usize = 64;

/// A kernel and its template's arguments. It takes any head up to its size.
pub struct Variant {
    pub kernel: &'static str,
    pub head: usize,
    keys: usize,
    outputs: usize,
}

pub const VARIANTS: [Variant; 4] = [
    Variant { kernel: "attention_64", head: 64, keys: 64, outputs: 64 },
    Variant { kernel: "attention_128", head: 128, keys: 64, outputs: 128 },
    Variant { kernel: "attention_256", head: 256, keys: 32, outputs: 256 },
    Variant { kernel: "attention_512", head: 512, keys: 16, outputs: 256 },
];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Attention {
    out: View,
    queries: View,
    keys: View,
    values: View,
    pieces: u64,
    tiles: u64,
    past_keys: u64,
    past_values: u64,
    head_size: u32,
    group: u32,
    window: i32,
    scale: f32,
    first_row: u32,
    end_row: u32,
}

pub fn attention(
    prepared: &CudaPass,
    shape: &AttentionShape,
    queries: &Tensor,
    history: &History,
    span: Range<usize>,
) -> Result<Tensor> {
    let CudaPass { cuda, pass, tables } = prepared;
    let History { present, past } = history;
    history.check(pass, shape, &span)?;
    let size = shape.head_size;
    let Some(variant) = VARIANTS.iter().find(|variant| size <= variant.head) else {
        return Err(Fault::Unsupported(format!("attention for heads of {size}")).into());
    };
    let height = pass.tokens().len();
    let group = shape.heads / shape.kv_heads;
    let kv_width = shape.kv_heads * size;
    let (tiles, tile_count) = tiles(cuda, tables, pass, group, &span)?;
    let past_view = |past: &Tensor| cuda.narrow_view(past, past.dim(0)?, kv_width);
    let past_keys = cuda.upload_views(past, |past| past_view(&past.keys))?;
    let past_values = cuda.upload_views(past, |past| past_view(&past.values))?;

    let (result, out) = cuda.output(span.len(), group * kv_width, cuda.gpu.narrow())?;
    let arguments = Attention {
        out,
        queries: cuda.narrow_view(&queries.narrow(0, 0, span.end)?, span.end, group * kv_width)?,
        keys: cuda.narrow_view(&present.keys, height, kv_width)?,
        values: cuda.narrow_view(&present.values, height, kv_width)?,
        pieces: tables.pieces.address,
        tiles: tiles.address,
        past_keys: past_keys.address,
        past_values: past_values.address,
        head_size: size as u32,
        group: group as u32,
        window: shape.window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
        scale: shape.scale,
        first_row: span.start as u32,
        end_row: span.end as u32,
    };
    let launch = Launch {
        shared_bytes: variant.shared_bytes(),
        ..Launch::new([tile_count, shape.kv_heads, size.div_ceil(variant.outputs)], THREADS)
    };
    // SAFETY: the matrices have the heads' shapes, and each piece that resumes has a past of its own.
    unsafe { cuda.gpu.launch(variant.kernel, launch, bytes_of(&arguments)) }?;
    Ok(result)
}

/// Each a piece and its first slot. Those that see most come first, so that the last to start end soon.
fn tiles(
    cuda: &Cuda,
    tables: &Tables,
    pass: &Pass,
    group: usize,
    span: &Range<usize>,
) -> Result<(Table, usize)> {
    if let Some(known) = tables.tiles.borrow().get(&(group, span.clone())) {
        return Ok(known.clone());
    }
    let mut tiles = Vec::new();
    for (piece, index) in pass.pieces().iter().zip(0u32..) {
        let offsets = piece.offsets_in(span);
        tiles.extend(
            (offsets.start * group..offsets.end * group).step_by(SLOTS).map(|slot| [index, slot as u32]),
        );
    }
    tiles.sort_by_key(|&[piece, slot]| {
        std::cmp::Reverse(pass.pieces()[piece as usize].position + slot as usize / group)
    });
    let uploaded = (cuda.upload(&tiles)?, tiles.len());
    tables.tiles.borrow_mut().insert((group, span.clone()), uploaded.clone());
    Ok(uploaded)
}

impl Variant {
    /// The size of `Shared`.
    fn shared_bytes(&self) -> u32 {
        const PADDING: usize = 8;
        let values = (SLOTS + self.keys) * (self.head + PADDING) + self.keys * (self.outputs + PADDING);
        2 * values as u32
    }
}
