//! The memory that one model takes on one kind of device, by what it grows with.

use crate::device::Profile;
use crate::family::Family;
use crate::model::{
    AttentionSpec, Blueprint, KeySource, LOGITS_AT_ONCE, MixerSpec, POSITIONS, Sliding, TENSOR_OVERHEAD_BYTES,
};
use crate::ops::cpu::Use;
use crate::tree::Extent;
use crate::weights::{Size, Weights, is_language_head};

const F32_BYTES: u64 = 4;
const NARROW_BYTES: u64 = 2;

/// Upper bounds on what running takes, beyond the weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// For each token of a pass that is under way.
    pub token_bytes: u64,
    /// For each position that a job keeps, in the layers that see every position.
    global_position_bytes: u64,
    /// The same in the sliding layers, and the longest of their windows.
    sliding_position_bytes: u64,
    window: usize,
    /// For each fork, in the recurrent layers.
    recurrence_bytes: u64,
    /// A layer holds a job's old forks beside its new ones until it is done. These are the most that one
    /// fork can so take twice, in windows and in recurrent states.
    doubled_window_bytes: u64,
    doubled_recurrence_bytes: u64,
    /// The layers that keep every position, and those that can resume only at a point. Each keeps two tensors.
    global_layers: u64,
    point_layers: u64,
    /// For each state that a head of forms sees, and the most that it sees of one form.
    form_state_bytes: u64,
    form_states: usize,
}

/// What a job that spans passes holds, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobMemory {
    pub bytes: u64,
    pub sliding: Sliding,
}

impl Footprint {
    pub fn of(family: &Family, profile: &Profile) -> Self {
        let layers = Self::of_layers(&family.blueprint, profile);
        let Some(forms) = &family.head.forms else { return layers };
        let form_state_bytes = forms.floats_per_state as u64 * F32_BYTES;
        Self {
            // The head runs when the layers' buffers are free, on no more states than the pass had tokens.
            token_bytes: layers.token_bytes.max(form_state_bytes),
            form_state_bytes,
            form_states: forms.most_states.unwrap_or(usize::MAX),
            ..layers
        }
    }

    pub(super) fn of_layers(blueprint: &Blueprint, profile: &Profile) -> Self {
        let value_bytes = if profile.is_narrow() { NARROW_BYTES } else { F32_BYTES };
        let mut footprint = Self::default();
        // The most activations that one token has at once, in any layer.
        let mut widest = 0;
        let mut largest_window_bytes = 0;
        for (index, layer) in blueprint.layers.iter().enumerate() {
            widest = widest.max(4 * layer.intermediate);
            match layer.mixer {
                MixerSpec::Attention(AttentionSpec { shape, key_source, .. }) => {
                    widest = widest.max(6 * (shape.heads + shape.kv_heads) * shape.head_size);
                    // No pass of an encoder looks back on another.
                    if !blueprint.is_causal || matches!(key_source, KeySource::Layer(_)) {
                        continue;
                    }
                    let position_bytes = 2 * (shape.kv_heads * shape.head_size) as u64 * value_bytes;
                    let Some(window) = shape.window else {
                        footprint.global_position_bytes += position_bytes;
                        footprint.global_layers += 1;
                        continue;
                    };
                    footprint.point_layers += 1;
                    footprint.sliding_position_bytes += position_bytes;
                    footprint.window = footprint.window.max(window);
                    largest_window_bytes = largest_window_bytes.max(window as u64 * position_bytes);
                    // A layer that lends its keys is done only when the whole pass is.
                    if blueprint.lends_keys(index) {
                        footprint.doubled_window_bytes += window as u64 * position_bytes;
                    }
                }
                MixerSpec::DeltaNet { shape, kernel } => {
                    let keys = shape.key_heads * shape.key_size;
                    let values = shape.value_heads * shape.value_size;
                    widest = widest.max(6 * (keys + values));
                    let state_bytes = (values * shape.key_size) as u64 * F32_BYTES;
                    let bytes = state_bytes + ((kernel - 1) * (2 * keys + values)) as u64 * value_bytes;
                    footprint.point_layers += 1;
                    footprint.recurrence_bytes += bytes;
                    footprint.doubled_recurrence_bytes = footprint.doubled_recurrence_bytes.max(bytes);
                }
            }
        }
        footprint.doubled_window_bytes += largest_window_bytes;
        // The residual stream is f32 everywhere. Half as much again is for the gaps between buffers.
        footprint.token_bytes =
            (widest as u64 * value_bytes + 6 * blueprint.hidden as u64 * F32_BYTES) * 3 / 2;
        footprint
    }

    /// The most that a job holds, beyond an ordinary pass's buffers. It grows with every field of `extent`.
    pub fn job(&self, extent: Extent) -> JobMemory {
        let forks = u64::from(extent.leaves.max(1).ilog2()) + 1;
        let positions = extent.longest_row as u64;
        let as_windows =
            forks * (self.window as u64 * self.sliding_position_bytes + self.doubled_window_bytes);
        let by_position = positions * self.sliding_position_bytes;
        let block = extent.largest_block as u64 * self.token_bytes;
        let form = extent.longest_row.min(self.form_states) as u64 * self.form_state_bytes;
        let bytes = positions * self.global_position_bytes
            + as_windows.min(by_position)
            + forks * (self.recurrence_bytes + self.doubled_recurrence_bytes)
            + block.max(form);
        JobMemory {
            bytes,
            sliding: if as_windows < by_position { Sliding::Windows } else { Sliding::ByPosition },
        }
    }

    /// Whether it has sliding or recurrent layers, which can resume only where a point was saved.
    pub fn needs_points(&self) -> bool {
        self.point_layers > 0
    }

    /// What the prefix cache holds for a point at this position.
    pub fn point_bytes(&self, position: usize) -> u64 {
        let windows = self.window.min(position) as u64 * self.sliding_position_bytes;
        windows + self.recurrence_bytes + 2 * self.point_layers * TENSOR_OVERHEAD_BYTES
    }

    /// What the prefix cache holds for a prompt's first `count` positions.
    pub fn positions_bytes(&self, count: usize) -> u64 {
        count as u64 * self.global_position_bytes + 2 * self.global_layers * TENSOR_OVERHEAD_BYTES
    }
}

/// The weights as the device holds them.
pub fn weight_bytes(family: &Family, profile: &Profile) -> u64 {
    let mut total = 0;
    // The language head is counted below, and only if it is the head in use.
    let forms = family.head.forms.iter().flat_map(|forms| forms.weights.sizes());
    let dense = family.head.pooling.iter().flat_map(|pooling| pooling.weights()).flat_map(Weights::sizes);
    let embedding = family.blueprint.embedding_name();
    for (name, size) in
        family.weights.sizes().filter(|(name, _)| !is_language_head(name)).chain(forms).chain(dense)
    {
        total += if name.ends_with(POSITIONS) {
            (size.height * size.width) as u64 * F32_BYTES
        } else {
            let usage = if name.ends_with(&embedding) { Use::Table } else { Use::Product };
            profile.tensor_bytes(size, usage, family.precision)
        };
    }
    if let Some(head) = &family.head.weight {
        total += profile.tensor_bytes(Size::of(head), Use::Table, family.precision);
    }
    total
}

/// What CUDA takes to widen the largest FP8 matrix, as it does in every pass.
pub fn widening_bytes(family: &Family, profile: &Profile) -> u64 {
    if !profile.is_narrow() || !family.weights.sizes().any(|(_, size)| size.is_fp8) {
        return 0;
    }
    let mut tallest = 0;
    for layer in &family.blueprint.layers {
        let mixer = match layer.mixer {
            MixerSpec::Attention(AttentionSpec { shape, .. }) => {
                2 * (shape.heads + shape.kv_heads) * shape.head_size
            }
            MixerSpec::DeltaNet { shape, .. } => {
                2 * (shape.key_heads * shape.key_size + shape.value_heads * (shape.value_size + 1))
            }
        };
        tallest = tallest.max(mixer).max(2 * layer.intermediate);
    }
    (tallest * family.blueprint.hidden) as u64 * NARROW_BYTES
}

/// What single ops take for themselves in the largest request, beyond the buffers of its tokens.
pub fn scratch_bytes(family: &Family, profile: &Profile) -> u64 {
    let blueprint = &family.blueprint;
    let pass_tokens = profile.pass_tokens;
    // The head holds states, weights, rounded weights and products. It runs when the pass's buffers are free.
    let head = (4 * LOGITS_AT_ONCE * blueprint.hidden) as u64 * F32_BYTES;
    let mut most = head.saturating_sub(pass_tokens as u64 * Footprint::of(family, profile).token_bytes);
    for layer in &blueprint.layers {
        let values = match layer.mixer {
            // Keys and values are copied for every query head, and each step of softmax is a new tensor.
            MixerSpec::Attention(AttentionSpec { shape, .. }) if profile.plain_ops => {
                shape.heads * family.longest_row() * (6 * shape.head_size + 6 * pass_tokens)
            }
            MixerSpec::DeltaNet { shape, .. } if profile.plain_ops => {
                2 * pass_tokens * shape.value_heads * shape.key_size * shape.value_size
            }
            // The kernel walks up to 16 trees side by side, and each has up to 8 forks waiting.
            MixerSpec::DeltaNet { shape, .. } if profile.is_narrow() => {
                16 * 8 * shape.value_heads * shape.key_size * shape.value_size
            }
            _ => 0,
        };
        // A plain product first widens its matrix.
        let widened = if profile.plain_ops { 2 * layer.intermediate * blueprint.hidden } else { 0 };
        most = most.max(values.max(widened) as u64 * F32_BYTES);
    }
    most
}
