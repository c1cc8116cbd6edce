//! Kev's `head.pt`: its settings, the name of its base, and its head's tensors.
//!
//! The defaults are those of `Meta` in Kev's checkpoint.py.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::Weights;
use super::pickle::Value;
use super::torch::TorchFile;
use crate::folder::Folder;

pub const KEV_FILE: &str = "head.pt";

/// What a folder's `head.pt` turns out to be. Other programs use that name too.
pub enum HeadFile {
    Absent,
    AnotherPrograms,
    /// The file cannot be read, for this reason. It counts as Kev's, so that the reason is reported.
    Unusable(String),
    Kev(KevFile),
}

pub struct KevFile {
    /// `None` if the checkpoint holds all its weights itself.
    pub base: Option<Base>,
    pub head: Weights,
    pub head_dim: usize,
    pub temperature: f64,
}

/// The checkpoint that an adapter was trained on.
#[derive(Clone)]
pub struct Base {
    /// A hub repository or a folder.
    pub name: String,
    pub revision: Option<String>,
}

impl HeadFile {
    pub fn read(folder: &Folder) -> Self {
        if !folder.has(KEV_FILE) {
            return Self::Absent;
        }
        let read = |file: TorchFile| {
            let keys = file.pickle.entries(file.pickle.root).unwrap_or_default();
            if !keys.is_empty() && !["base", "head", "head_dim"].iter().any(|key| keys.contains_key(key)) {
                return Ok(Self::AnotherPrograms);
            }
            KevFile::of(&file).map(Self::Kev)
        };
        let found = TorchFile::open(&folder.path().join(KEV_FILE)).and_then(read);
        found.unwrap_or_else(|error| Self::Unusable(format!("{error:#}")))
    }

    pub fn is_kevs(&self) -> bool {
        matches!(self, Self::Kev(_) | Self::Unusable(_))
    }

    pub fn kev(&self) -> Result<&KevFile> {
        match self {
            Self::Absent => bail!("{KEV_FILE} is missing; copy or download the whole checkpoint"),
            Self::AnotherPrograms => bail!("{KEV_FILE} is another program's: it has no `base` and no `head`"),
            Self::Unusable(cause) => bail!("{KEV_FILE} cannot be read as Kev's head: {cause}"),
            Self::Kev(file) => Ok(file),
        }
    }
}

impl KevFile {
    fn of(file: &TorchFile) -> Result<Self> {
        let pickle = &file.pickle;
        let mut settings = pickle.entries(pickle.root).context("it is not a dict")?;
        settings.retain(|_, id| !matches!(pickle.get(*id), Value::None));
        let value = |name: &str| settings.get(name).map(|&id| pickle.get(id));
        let text = |name: &str| {
            let text = |&id| pickle.text(id).with_context(|| format!("`{name}` is not text"));
            settings.get(name).map(text).transpose()
        };
        for name in ["option_isolation", "special_embeddings"] {
            let is_off = matches!(value(name), None | Some(Value::Bool(false) | Value::Integer(0)));
            ensure!(is_off, "`{name}` is not supported");
        }
        let base = match text("weights")?.unwrap_or("lora") {
            "lora" => {
                let name = text("base")?.filter(|name| !name.is_empty()).context("it names no `base`")?;
                Some(Base { name: name.into(), revision: text("base_revision")?.map(String::from) })
            }
            "full" => None,
            _ => bail!("`weights` is neither `lora` nor `full`"),
        };
        let temperature = match value("temperature") {
            None => 1.0,
            Some(&Value::Float(number)) => number,
            Some(&Value::Integer(number)) => number as f64,
            Some(_) => bail!("`temperature` is not a number"),
        };
        let head_dim = settings.get("head_dim").map_or(Some(256), |&id| pickle.size(id));
        let head_dim = head_dim
            .filter(|&size| u16::try_from(size).is_ok())
            .context("`head_dim` is not a usable size")?;
        let head = file.weights(*settings.get("head").context("it has no `head`")?).context("`head`")?;
        Ok(Self { base, head, head_dim, temperature })
    }
}

impl Base {
    /// Finds the local folder that it names, relative to the adapter's folder or to the working directory.
    pub fn folder(&self, adapter: &Folder) -> Option<PathBuf> {
        [adapter.path().join(&self.name), self.name.clone().into()].into_iter().find(|path| path.is_dir())
    }

    /// Gives its name on the hub, as `--model` takes it.
    pub fn repository(&self) -> String {
        self.revision.as_ref().map_or(self.name.clone(), |revision| format!("{}@{revision}", self.name))
    }
}

#[cfg(test)]
mod tests;
