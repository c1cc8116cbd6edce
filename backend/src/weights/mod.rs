//! A checkpoint's files of weights: which are needed, and where each tensor lies in them.

mod adapter;
mod fp8;
mod kev;
mod pickle;
mod raw;
mod stored;
mod torch;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

pub use adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, check_adapter};
pub use kev::{Base, HeadFile, KEV_FILE, KevFile};
pub use stored::Stored;

use crate::folder::Folder;
use crate::progress::Progress;
use adapter::Update;
use fp8::Scales;
use raw::Raw;

pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE_FILE: &str = "model.safetensors";
const MAX_HEADER_BYTES: u64 = 100 << 20;
/// The suffix that turns a weight's name into the name of its scales, in each published format. Both kinds of
/// scale multiply.
const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];
/// The matrices of a layer that REAX's engine leaves as they are.
const NEVER_QUANTIZED: [&str; 2] = ["in_proj_a.weight", "in_proj_b.weight"];

/// Tensors by name. Only their headers have been read.
#[derive(Clone)]
pub struct Weights {
    tensors: BTreeMap<String, Entry>,
    quantizes: bool,
    progress: Progress,
}

/// What decides how much memory a tensor takes.
#[derive(Clone, Copy)]
pub struct Size {
    pub height: usize,
    pub width: usize,
    /// The size of one value, unless the tensor is FP8.
    pub float_bytes: usize,
    pub is_fp8: bool,
}

#[derive(Clone)]
struct Entry {
    file: Arc<File>,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
    update: Option<Arc<Update>>,
}

/// Lists the weight files that hold any part of the text model.
pub fn weight_files(folder: &Folder) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Some(index) = folder.optional_json::<Index>(INDEX)? else { return Ok(vec![SINGLE_FILE.into()]) };
    let text_files = index.weight_map.into_iter().filter(|(tensor, _)| is_text_tensor(tensor));
    let files: BTreeSet<_> = text_files.map(|(_, file)| file).collect();
    for file in &files {
        let inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "{INDEX} names `{file}`, which is outside the checkpoint");
    }
    Ok(files.into_iter().collect())
}

pub fn is_language_head(name: &str) -> bool {
    name.ends_with("lm_head.weight")
}

fn is_text_tensor(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    let others =
        ["visual.", "vision_", "audio_", "embed_vision.", "embed_audio.", "multi_modal_projector.", "mtp."];
    !others.iter().any(|prefix| name.starts_with(prefix))
}

impl Weights {
    /// Reads the files' headers. Reading the tensors will count towards `progress`.
    pub fn open(folder: &Folder, files: &[String], progress: &Progress) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for name in files {
            ensure!(
                folder.has(name),
                "{name} is missing; Gavel needs the checkpoint's weights as safetensors"
            );
            let file = Arc::new(
                File::open(folder.path().join(name)).with_context(|| format!("{name} cannot be read"))?,
            );
            let (start, header) = read_header(&file).map_err(|cause| {
                anyhow::anyhow!("{name} {cause}; delete it and copy or download it again")
            })?;
            for (name, info) in header.tensors().into_iter().filter(|(name, _)| is_text_tensor(name)) {
                let offset = start + info.data_offsets.0 as u64;
                let (dtype, shape) = (info.dtype, info.shape.clone());
                // The first BERTs have TensorFlow's names, which transformers replaces too.
                let name = name.replace("LayerNorm.gamma", "LayerNorm.weight");
                let name = name.replace("LayerNorm.beta", "LayerNorm.bias");
                tensors.insert(name, Entry { file: file.clone(), offset, dtype, shape, update: None });
            }
        }
        Ok(Self { tensors, quantizes: false, progress: progress.clone() })
    }

    /// Makes later reads give the layers' matrices as FP8. A checkpoint that is FP8 already is left as it is.
    pub fn quantize_at_load(&mut self) {
        self.quantizes = self.tensors.values().all(|entry| entry.dtype != Dtype::F8_E4M3);
    }

    /// Takes out the tensors with these names.
    pub fn split_off(&mut self, is_taken: impl Fn(&str) -> bool) -> Self {
        let tensors = self.tensors.extract_if(.., |name, _| is_taken(name)).collect();
        Self { tensors, quantizes: false, progress: self.progress.clone() }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Gives the size of each tensor but the scales, which count with their weights.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, Size)> {
        let is_scales = |name: &str| SCALE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        self.tensors.iter().filter(move |(name, _)| !is_scales(name)).map(|(name, entry)| {
            let is_fp8 = entry.dtype == Dtype::F8_E4M3 || self.is_quantized_at_load(name, entry);
            let is_widened = is_fp8 || entry.update.is_some();
            let float_bytes = if is_widened { size_of::<f32>() } else { entry.dtype.bitsize().div_ceil(8) };
            (name.as_str(), Size { height: entry.height(), width: entry.width(), float_bytes, is_fp8 })
        })
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        let entry = self.tensors.get(name).with_context(|| format!("the weights have no tensor `{name}`"))?;
        ensure!(
            entry.shape == shape,
            "`{name}` has the shape {:?}, but config.json implies {shape:?}",
            entry.shape
        );
        ensure!(!shape.contains(&0), "`{name}` is empty");
        let raw = self.raw(name, entry)?;
        let beside =
            SCALE_SUFFIXES.iter().find_map(|suffix| self.tensors.get_key_value(&format!("{name}{suffix}")));
        let scales = match (entry.dtype == Dtype::F8_E4M3, beside) {
            (true, Some((name, entry))) => Some(self.scales(name, entry, &raw)?),
            (true, None) => {
                bail!("`{name}` is FP8, but the weights have no `{name}_scale_inv` or `{name}_scale`")
            }
            (false, Some((scales, _))) => bail!("the weights have `{scales}`, but `{name}` is not FP8"),
            (false, None) => self.is_quantized_at_load(name, entry).then(|| Scales::at_load(raw.height)),
        };
        Ok(Stored::new(raw, scales))
    }

    fn is_quantized_at_load(&self, name: &str, entry: &Entry) -> bool {
        let is_in_a_layer = name.contains("layers.") || name.contains("encoder.layer.");
        let is_matrix_of_a_layer = entry.shape.len() == 2 && is_in_a_layer;
        self.quantizes && is_matrix_of_a_layer && !NEVER_QUANTIZED.iter().any(|end| name.ends_with(end))
    }

    fn scales(&self, name: &str, entry: &Entry, weights: &Raw) -> Result<Scales> {
        ensure!(entry.dtype != Dtype::F8_E4M3, "`{name}` is itself FP8; scales must be bf16, f16 or f32");
        let matrix = [weights.height, weights.width];
        Scales::stored(self.raw(name, entry)?, &entry.shape, matrix).with_context(|| {
            format!(
                "`{name}` has the shape {:?}, but a matrix of {matrix:?} takes one scale, one for each row, or one \
                 for each block of 128 by 128",
                entry.shape
            )
        })
    }

    fn raw(&self, name: &str, entry: &Entry) -> Result<Raw> {
        let dtype = match entry.dtype {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            Dtype::F8_E4M3 => DType::U8,
            other => bail!("`{name}` is stored as {other}; use a bf16, f16, f32 or FP8 (e4m3) checkpoint"),
        };
        Ok(Raw {
            name: name.into(),
            file: entry.file.clone(),
            offset: entry.offset,
            dtype,
            height: entry.height(),
            width: entry.width(),
            update: entry.update.clone(),
            progress: self.progress.clone(),
        })
    }
}

impl Entry {
    fn height(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    fn width(&self) -> usize {
        self.shape.iter().skip(1).product()
    }
}

impl Size {
    pub fn of(stored: &Stored) -> Self {
        let float_bytes = stored.dtype().size_in_bytes();
        Self { height: stored.height(), width: stored.width(), float_bytes, is_fp8: stored.is_fp8() }
    }
}

/// Gives the offset of the data, and the header. An error completes a sentence about the file.
fn read_header(file: &File) -> Result<(u64, Metadata)> {
    let actual = file.metadata()?.len();
    let mut start = [0; 8];
    ensure!(file.read_exact_at(&mut start, 0).is_ok(), "is truncated: it has {actual} bytes");
    ensure!(&start != b"version ", "is a Git LFS pointer, not the weights");
    let length = u64::from_le_bytes(start);
    ensure!(length <= MAX_HEADER_BYTES, "is not a safetensors file");
    let mut header = vec![0; length as usize];
    ensure!(file.read_exact_at(&mut header, 8).is_ok(), "is truncated: it has {actual} bytes");
    let header: Metadata = match serde_json::from_slice(&header) {
        Ok(header) => header,
        Err(error) => bail!("has a damaged header ({error})"),
    };
    let expected = 8 + length + header.data_len() as u64;
    ensure!(actual >= expected, "is truncated: it has {actual} of {expected} bytes");
    Ok((8 + length, header))
}
