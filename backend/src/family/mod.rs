//! Reads a checkpoint's folder once: its blueprint, its head, its layout and its limits.
//!
//! Nothing here touches a device or the weights' data. It comes in two steps, so that an unsupported or
//! truncated checkpoint is told so before the wait for its download, its hash or its tokenizer.

mod packaging;

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use gavel_protocol::link::Precision;

pub use packaging::{Package, part_folders, small_files};

use crate::folder::Folder;
use crate::layout::embedding::Modules;
use crate::layout::{self, HeadKind, LAYA_CONFIG, Reader};
use crate::model::{Blueprint, FormSpec, HeadSpec, Model, PoolingSpec};
use crate::progress::Progress;
use crate::weights::{self, ADAPTER_CONFIG, Stored, Weights, weight_files};

const DEFAULT_MAX_TOKENS: usize = 36_864;

/// What `config.json` and the weights' index say.
pub struct Outline {
    package: Package,
    blueprint: Blueprint,
    pub weight_files: Vec<String>,
}

/// One checkpoint, known in full and not yet loaded.
pub struct Family {
    pub blueprint: Blueprint,
    pub weights: Weights,
    /// How its weights are held. Change it with [`Self::at_precision`].
    pub precision: Precision,
    /// All that decides its weights on a device. Families with the same packing share one copy of them.
    pub packing: String,
    pub head: HeadSpec,
    pub reader: Reader,
    pub max_tokens: usize,
    /// YYYY-MM-DD: the date that the checkpoint states, or else the day that its files were written here.
    pub release_date: String,
}

impl Outline {
    pub fn read(package: Package) -> Result<Self> {
        let folder = package.model_folder();
        let blueprint = Blueprint::read(folder, package.config_file())?;
        if !blueprint.is_causal && !folder.has(LAYA_CONFIG) {
            // A module that will be refused should not cost the download of the weights.
            Modules::read(folder, blueprint.hidden)?;
        }
        Ok(Self { blueprint, weight_files: weight_files(folder)?, package })
    }

    /// The adapter becomes the checkpoint that is served, and this its base.
    pub fn adapted_by(self, adapter: Package) -> Self {
        Self { package: adapter.over(self.package.folder), ..self }
    }

    pub fn open_weights(&self, progress: &Progress) -> Result<Weights> {
        Weights::open(self.package.model_folder(), &self.weight_files, progress)
    }
}

impl Family {
    pub fn read(
        outline: Outline,
        mut weights: Weights,
        options: &layout::Options,
        progress: &Progress,
    ) -> Result<Self> {
        let Outline { package, blueprint, .. } = outline;
        if package.is_adapter() {
            weights.merge_adapter(&package.folder)?;
        }
        ensure!(
            package.folder.has(LAYA_CONFIG) || !weights.names().any(|name| name == "type_emb.weight"),
            "it has Laya's head, but {LAYA_CONFIG} is missing; copy or download the whole checkpoint"
        );
        let reader = package.reader(options, &blueprint)?;
        progress.tick();
        Ok(Self {
            head: head(&package, &blueprint, &mut weights, &reader, progress)?,
            max_tokens: max_tokens(&blueprint, &reader, options.max_tokens)?,
            release_date: reader.surface().release_date.clone().unwrap_or_else(|| day_written(&package)),
            blueprint,
            weights,
            precision: Precision::Full,
            packing: String::new(),
            reader,
        })
    }

    /// Takes both steps, for a folder that is already here.
    pub fn read_folder(folder: Folder, options: &layout::Options) -> Result<Self> {
        let progress = Progress::default();
        let mut package = Package::open(folder);
        if let Some(base) = package.named_base()? {
            let path = base.folder(&package.folder).context("its base is not a folder")?;
            package = package.over(Folder::new(path));
        }
        let outline = Outline::read(package)?;
        let weights = outline.open_weights(&progress)?;
        Self::read(outline, weights, options, &progress)
    }

    pub fn at_precision(mut self, precision: Precision) -> Self {
        if precision == Precision::Fp8 {
            self.weights.quantize_at_load();
        }
        Self { precision, ..self }
    }

    /// Finds every fault that loading would find in the tensors' names, shapes and types. It reads no matrix.
    pub fn check(&self) -> Result<()> {
        Model::check(&self.blueprint, &self.weights)?;
        self.head.forms.as_ref().map_or(Ok(()), FormSpec::check)?;
        self.head.pooling.as_ref().map_or(Ok(()), PoolingSpec::check)
    }

    /// The most tokens in one row. An embedding model reads a longer text in several.
    pub fn longest_row(&self) -> usize {
        self.reader.embedder().map_or(self.max_tokens, |embedder| embedder.window.min(self.max_tokens))
    }

    /// How many values a fitted head reads.
    pub fn feature_width(&self) -> usize {
        self.reader.embedder().map_or(self.blueprint.hidden, |embedder| embedder.modules.width)
    }

    /// How many labels the head has a row for.
    pub fn label_count(&self) -> usize {
        self.head.weight.as_ref().map_or(self.blueprint.vocabulary, |weight| weight.height())
    }
}

fn head(
    package: &Package,
    blueprint: &Blueprint,
    weights: &mut Weights,
    reader: &Reader,
    progress: &Progress,
) -> Result<HeadSpec> {
    let surface = reader.surface();
    ensure!(
        blueprint.is_causal != matches!(surface.head, HeadKind::Laya | HeadKind::Pooled),
        "a {} model cannot be read in the `{}` layout",
        blueprint.architecture,
        surface.layout
    );
    let folder = &package.folder;
    let hidden = blueprint.hidden;
    let (weight, forms) = match surface.head {
        HeadKind::Language => (language_head(blueprint, weights)?, None),
        HeadKind::Readout(file) => {
            let readout = Weights::open(folder, &[file.into()], progress)?;
            ensure!(readout.names().eq(["weight"]), "{file} must hold one tensor, `weight`");
            (Some(readout.get("weight", &[surface.max_options, hidden])?), None)
        }
        HeadKind::Laya => (None, Some(FormSpec::laya(folder, weights, hidden)?)),
        HeadKind::Kev => {
            let file = package.head_file.kev()?;
            ensure!(
                file.base.is_none() || package.is_adapter(),
                "{ADAPTER_CONFIG} is missing; copy or download the whole checkpoint"
            );
            (None, Some(FormSpec::kev(file, hidden)))
        }
        HeadKind::Clef => {
            (language_head(blueprint, weights)?, Some(FormSpec::clef(folder, hidden, progress)?))
        }
        HeadKind::Pooled => {
            ensure!(
                package.folder.has(layout::embedding::MODULES)
                    || !weights.names().any(|name| name.starts_with("classifier.")),
                "it is a classifier or a reranker, whose head is not supported; use an embedding model"
            );
            weights.split_off(is_of_a_task_head);
            (None, None)
        }
    };
    let pooling = reader.embedder().map(|embedder| PoolingSpec::open(&embedder.modules, folder, progress));
    Ok(HeadSpec {
        weight,
        round_to_bf16: surface.round_readout_to_bf16,
        softcap: blueprint.softcap,
        forms,
        pooling: pooling.transpose()?,
    })
}

/// Whether an encoder's tensor belongs to a head that it was trained with, which no vector depends on.
fn is_of_a_task_head(name: &str) -> bool {
    let heads = ["cls.", "lm_head.", "head.", "decoder.", "classifier."];
    name.contains("pooler.") || heads.iter().any(|head| name.starts_with(head))
}

/// `None` if it is the embedding.
fn language_head(blueprint: &Blueprint, weights: &Weights) -> Result<Option<Stored>> {
    let Some(name) = weights.names().find(|name| weights::is_language_head(name)) else {
        ensure!(blueprint.tied, "the weights have no `lm_head.weight`, and it is not tied");
        return Ok(None);
    };
    weights.get(name, &[blueprint.vocabulary, blueprint.hidden]).map(Some)
}

fn max_tokens(blueprint: &Blueprint, reader: &Reader, asked: Option<usize>) -> Result<usize> {
    if reader.embedder().is_some() {
        return Ok(asked.unwrap_or(DEFAULT_MAX_TOKENS));
    }
    let surface = reader.surface();
    let context = blueprint.context.min(surface.token_ceiling.unwrap_or(usize::MAX));
    let max_tokens = asked.unwrap_or(surface.default_max_tokens.unwrap_or(DEFAULT_MAX_TOKENS).min(context));
    ensure!(
        max_tokens <= context,
        "--max-tokens is {max_tokens}, but its context is {context} tokens; lower it"
    );
    Ok(max_tokens)
}

fn day_written(package: &Package) -> String {
    let config = package.model_folder().path().join(package.config_file());
    let written = config.metadata().and_then(|file| file.modified());
    let written = written.unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH);
    humantime::format_rfc3339_seconds(written).to_string()[.."YYYY-MM-DD".len()].into()
}
