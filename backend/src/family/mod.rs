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
use crate::layout::{self, HeadKind, LAYA_CONFIG, Prompter, Surface};
use crate::model::{Blueprint, FormSpec, HeadSpec, Model};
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
    pub head: HeadSpec,
    pub prompter: Prompter,
    pub max_tokens: usize,
    /// YYYY-MM-DD: the date that the checkpoint states, or else the day that its files were written here.
    pub release_date: String,
}

impl Outline {
    pub fn read(package: Package) -> Result<Self> {
        let folder = package.model_folder();
        let blueprint = Blueprint::read(folder, package.config_file())?;
        ensure!(
            !blueprint.is_encoder || folder.has(LAYA_CONFIG),
            "the architecture `{}` is an encoder, which answers only with Laya's head, and {LAYA_CONFIG} is missing",
            blueprint.architecture
        );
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
        let prompter = package.prompter(options, blueprint.vocabulary)?;
        progress.tick();
        let surface = prompter.surface();
        Ok(Self {
            head: head(&package, &blueprint, &mut weights, surface, progress)?,
            max_tokens: max_tokens(&blueprint, surface, options.max_tokens)?,
            release_date: surface.release_date.clone().unwrap_or_else(|| day_written(&package)),
            blueprint,
            weights,
            precision: Precision::Full,
            prompter,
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
        self.head.forms.as_ref().map_or(Ok(()), FormSpec::check)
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
    surface: &Surface,
    progress: &Progress,
) -> Result<HeadSpec> {
    ensure!(
        blueprint.is_encoder == (surface.head == HeadKind::Laya),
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
    };
    Ok(HeadSpec { weight, round_to_bf16: surface.round_readout_to_bf16, softcap: blueprint.softcap, forms })
}

/// `None` if it is the embedding.
fn language_head(blueprint: &Blueprint, weights: &Weights) -> Result<Option<Stored>> {
    let Some(name) = weights.names().find(|name| weights::is_language_head(name)) else {
        ensure!(blueprint.tied, "the weights have no `lm_head.weight`, and it is not tied");
        return Ok(None);
    };
    weights.get(name, &[blueprint.vocabulary, blueprint.hidden]).map(Some)
}

fn max_tokens(blueprint: &Blueprint, surface: &Surface, asked: Option<usize>) -> Result<usize> {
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
