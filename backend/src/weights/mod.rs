//! A checkpoint's safetensors files: which are needed, and where each tensor lies in them.

mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use safetensors::tensor::Metadata;
use serde::Deserialize;

pub use stored::Stored;

use crate::folder::Folder;
use crate::progress::Progress;

pub const INDEX: &str = "model.safetensors.index.json";
const SINGLE_FILE: &str = "model.safetensors";
const MAX_HEADER_BYTES: u64 = 100 << 20;

/// Tensors by name. Only their headers have been read.
pub struct Weights {
    tensors: BTreeMap<String, Entry>,
    progress: Progress,
}

struct Entry {
    file: Arc<File>,
    offset: u64,
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
}

/// The weight files that hold any of the text model.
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
    /// Reading the tensors will count towards `progress`.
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
                tensors.insert(
                    name,
                    Entry { file: file.clone(), offset, dtype: info.dtype, shape: info.shape.clone() },
                );
            }
        }
        Ok(Self { tensors, progress: progress.clone() })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Each tensor's name and shape, and the bytes that one of its values takes on disk.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, &[usize], usize)> {
        self.tensors
            .iter()
            .map(|(name, entry)| (name.as_str(), &entry.shape[..], entry.dtype.bitsize().div_ceil(8)))
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        let entry = self.tensors.get(name).with_context(|| format!("the weights have no tensor `{name}`"))?;
        ensure!(
            entry.shape == shape,
            "`{name}` has the shape {:?}, but config.json implies {shape:?}",
            entry.shape
        );
        ensure!(!shape.contains(&0), "`{name}` is empty");
        let dtype = match entry.dtype {
            safetensors::Dtype::BF16 => DType::BF16,
            safetensors::Dtype::F16 => DType::F16,
            safetensors::Dtype::F32 => DType::F32,
            other => bail!("`{name}` is stored as {other}; use a bf16, f16 or f32 checkpoint"),
        };
        let height = shape.first().copied().unwrap_or(1);
        let width = shape.iter().skip(1).product();
        Ok(Stored {
            file: entry.file.clone(),
            offset: entry.offset,
            dtype,
            height,
            width,
            progress: self.progress.clone(),
        })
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
