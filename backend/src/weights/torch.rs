//! A file that `torch.save` wrote: a zip of one pickle, and of the bytes of each storage that it names.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::excerpt;
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Pickle, Value};
use super::{Entry, Weights};
use crate::progress::Progress;

const PICKLE: &str = "data.pkl";
const MAX_PICKLE_BYTES: u64 = 4 << 20;
const TENSOR: &str = "torch._utils._rebuild_tensor_v2";
/// A head has few tensors. The limit keeps a hostile file from taking much time or memory.
const MAX_TENSORS: usize = 64;
const MAX_DIMENSIONS: usize = 8;

pub struct TorchFile {
    pub pickle: Pickle,
    file: Arc<File>,
    archive: ZipArchive<Arc<File>>,
    /// What every name in the archive begins with.
    folder: String,
}

/// The arguments of [`TENSOR`].
struct View<'a> {
    storage_type: &'a str,
    storage: &'a str,
    /// The offset and the strides count values, not bytes.
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl TorchFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(File::open(path)?);
        let mut archive =
            ZipArchive::new(file.clone()).context("it is truncated, or is not from `torch.save`")?;
        let folder =
            archive.file_names().flatten().find_map(|name| name.strip_suffix(PICKLE).map(String::from));
        let folder = folder.with_context(|| format!("it holds no {PICKLE}"))?;
        let mut read = |name: &str| {
            let mut bytes = Vec::new();
            archive.by_name(&format!("{folder}{name}"))?.take(MAX_PICKLE_BYTES).read_to_end(&mut bytes)?;
            anyhow::Ok(bytes)
        };
        ensure!(
            !read("byteorder").is_ok_and(|order| order == b"big"),
            "it was saved on a big-endian machine"
        );
        let is_known = |name: &str| name == TENSOR || is_storage_type(name);
        let pickle = read(PICKLE).and_then(|bytes| Pickle::parse(&bytes, is_known)).context(PICKLE)?;
        Ok(Self { pickle, file, archive, folder })
    }

    /// Gives the tensors of a state dict.
    pub fn weights(&self, dict: Id) -> Result<Weights> {
        let entries = self.pickle.entries(dict).context("it is not a dict")?;
        ensure!(entries.len() <= MAX_TENSORS, "it has {} tensors", entries.len());
        let mut tensors = BTreeMap::new();
        for (name, id) in entries {
            tensors.insert(name.into(), self.entry(id).with_context(|| format!("`{}`", excerpt(name)))?);
        }
        Ok(Weights { tensors, quantizes: false, progress: Progress::default() })
    }

    fn entry(&self, tensor: Id) -> Result<Entry> {
        let View { storage_type, storage, offset, shape, strides } =
            self.view(tensor).context("it is not a tensor")?;
        let dtype = match storage_type {
            "torch.FloatStorage" => Dtype::F32,
            "torch.HalfStorage" => Dtype::F16,
            "torch.BFloat16Storage" => Dtype::BF16,
            other => bail!("it lies in a {}; use f32, f16 or bf16", excerpt(other)),
        };
        let mut count: usize = 1;
        for (&size, &stride) in shape.iter().zip(&strides).rev() {
            ensure!(size > 0, "it is empty");
            ensure!(
                size == 1 || stride == count,
                "it is not contiguous; save it again after `.contiguous()`"
            );
            count = count.saturating_mul(size);
        }
        let (start, stored_bytes) = self.storage(storage)?;
        let value_bytes = dtype.bitsize() / 8;
        let end = offset.saturating_add(count).saturating_mul(value_bytes);
        ensure!(end as u64 <= stored_bytes, "it reaches past the end of its storage");
        Ok(Entry {
            file: self.file.clone(),
            offset: start + (offset * value_bytes) as u64,
            dtype,
            shape,
            update: None,
        })
    }

    fn view(&self, tensor: Id) -> Option<View<'_>> {
        let pickle = &self.pickle;
        let global = |id| match pickle.get(id) {
            Value::Global(name) => Some(name.as_str()),
            _ => None,
        };
        let sizes = |id| {
            let items = pickle.sequence(id).filter(|items| items.len() <= MAX_DIMENSIONS)?;
            items.iter().map(|&item| pickle.size(item)).collect::<Option<Vec<_>>>()
        };
        let &Value::Call(function, arguments) = pickle.get(tensor) else { return None };
        let &[storage, offset, shape, strides, ..] = pickle.sequence(arguments)? else { return None };
        let &Value::Persistent(storage) = pickle.get(storage) else { return None };
        let &[_, storage_type, storage, ..] = pickle.sequence(storage)? else { return None };
        let view = View {
            storage_type: global(storage_type)?,
            storage: pickle.text(storage)?,
            offset: pickle.size(offset)?,
            shape: sizes(shape)?,
            strides: sizes(strides)?,
        };
        (global(function)? == TENSOR && view.shape.len() == view.strides.len()).then_some(view)
    }

    /// Finds where a storage begins in the file, and its length.
    fn storage(&self, key: &str) -> Result<(u64, u64)> {
        let mut archive = self.archive.clone();
        let mut member =
            archive.by_name(&format!("{}data/{key}", self.folder)).context("its storage is missing")?;
        ensure!(member.compression() == CompressionMethod::Stored, "its storage is compressed");
        // Reading it to its end compares its checksum.
        let length = io::copy(&mut member, &mut io::sink()).context("its storage is damaged")?;
        Ok((member.data_start().context("its storage is damaged")?, length))
    }
}

fn is_storage_type(global: &str) -> bool {
    let kind = global.strip_prefix("torch.").and_then(|name| name.strip_suffix("Storage"));
    kind.is_some_and(|kind| kind.chars().all(|c| c.is_ascii_alphanumeric()))
}
