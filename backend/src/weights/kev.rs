//! Kev's `head.pt`: its settings, the name of its base, and its head's tensors.
//!
//! The defaults are those of `Meta` in Kev's checkpoint.py.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::Weights;
use super::adapter::{self, ADAPTER_CONFIG};
use super::pickle::Value;
use super::torch::TorchFile;
use crate::folder::Folder;

pub const KEV_FILE: &str = "head.pt";

pub struct KevFile {
    /// `None` if the checkpoint holds all its weights itself.
    pub base: Option<Base>,
    pub head: Weights,
    pub head_dim: usize,
    pub temperature: f64,
}

/// The checkpoint that an adapter was trained on.
pub struct Base {
    /// A hub repository or a folder.
    pub name: String,
    pub revision: Option<String>,
}

impl KevFile {
    /// Other programs use the name too. A file that cannot be read counts, so that its damage is reported.
    pub fn is_in(folder: &Folder) -> bool {
        let is_anothers = |file: TorchFile| {
            let keys = file.pickle.entries(file.pickle.root).unwrap_or_default();
            !keys.is_empty() && !["base", "head", "head_dim"].iter().any(|key| keys.contains_key(key))
        };
        folder.has(KEV_FILE) && !TorchFile::open(&folder.path().join(KEV_FILE)).is_ok_and(is_anothers)
    }

    pub fn read(folder: &Folder) -> Result<Self> {
        ensure!(folder.has(KEV_FILE), "{KEV_FILE} is missing; copy or download the whole checkpoint");
        let file = TorchFile::open(&folder.path().join(KEV_FILE)).and_then(|file| Self::of(&file));
        let file = file.with_context(|| format!("{KEV_FILE} cannot be read as Kev's head"))?;
        if file.base.is_some() {
            // An adapter that will be refused should not cost the download of its base.
            adapter::Settings::read(folder)?;
        } else if folder.has(ADAPTER_CONFIG) {
            bail!("{KEV_FILE} says that the weights are whole, but there is an {ADAPTER_CONFIG}");
        }
        Ok(file)
    }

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
    /// The base of the checkpoint in `folder`, if that is an adapter.
    pub fn of(folder: &Folder) -> Result<Option<Self>> {
        let may_be_adapter =
            KevFile::is_in(folder) && (folder.has(ADAPTER_CONFIG) || !folder.has("config.json"));
        if may_be_adapter { Ok(KevFile::read(folder)?.base) } else { Ok(None) }
    }

    /// The folder that it names, from the adapter's own or from the working directory, if there is one.
    pub fn folder(&self, adapter: &Folder) -> Option<PathBuf> {
        [adapter.path().join(&self.name), self.name.clone().into()].into_iter().find(|path| path.is_dir())
    }

    /// As `--model` would name it on the hub.
    pub fn repository(&self) -> String {
        self.revision.as_ref().map_or(self.name.clone(), |revision| format!("{}@{revision}", self.name))
    }
}

#[cfg(test)]
mod tests;
