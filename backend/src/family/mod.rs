//! Reads a checkpoint's folder once: its blueprint, its head, its layout and its limits.
//!
//! Nothing here touches a device or the weights' data. It comes in two steps, so that an unsupported or
//! truncated checkpoint is told so before the wait for its download, its hash or its tokenizer.

use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use gavel_protocol::link::Precision;

use crate::folder::Folder;
use crate::layout::{self, Prompter, Surface};
use crate::model::{self, Blueprint, HeadSpec};
use crate::progress::Progress;
use crate::weights::{self, Weights, weight_files};

const DEFAULT_MAX_TOKENS: usize = 36_864;
/// The folders of an ensemble that ships as one checkpoint.
const PART_FOLDERS: [&str; 2] = ["part-g/", "part-q/"];
const READOUT: &str = "readout.safetensors";

/// What `config.json` and the weights' index say.
pub struct Outline {
    folder: Folder,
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

/// The folder of each part of a checkpoint, as it is put before a file's name.
pub fn part_folders(has_file: impl Fn(&str) -> bool) -> Vec<String> {
    let is_ensemble = PART_FOLDERS.iter().any(|folder| has_file(&format!("{folder}{}", model::CONFIG)));
    if is_ensemble { PART_FOLDERS.map(String::from).into() } else { vec![String::new()] }
}

/// Every file that may matter to an answer, other than the weights. A revision is a hash of them in this order.
pub fn small_files() -> impl Iterator<Item = &'static str> {
    [model::CONFIG, weights::INDEX, READOUT].into_iter().chain(layout::FILES.iter().copied())
}

impl Outline {
    pub fn read(folder: Folder) -> Result<Self> {
        Ok(Self { blueprint: Blueprint::read(&folder)?, weight_files: weight_files(&folder)?, folder })
    }

    pub fn open_weights(&self, progress: &Progress) -> Result<Weights> {
        Weights::open(&self.folder, &self.weight_files, progress)
    }
}

impl Family {
    pub fn read(
        outline: Outline,
        weights: Weights,
        options: &layout::Options,
        progress: &Progress,
    ) -> Result<Self> {
        let Outline { folder, blueprint, .. } = outline;
        let prompter = Prompter::load(&folder, options, blueprint.vocabulary)?;
        progress.tick();
        let surface = prompter.surface();
        Ok(Self {
            head: head(&folder, &blueprint, &weights, surface, progress)?,
            max_tokens: max_tokens(&blueprint, surface, options.max_tokens)?,
            release_date: surface.release_date.clone().unwrap_or_else(|| day_written(&folder)),
            blueprint,
            weights,
            precision: Precision::Full,
            prompter,
        })
    }

    /// Takes both steps, for a folder that is already here.
    pub fn read_folder(folder: Folder, options: &layout::Options) -> Result<Self> {
        let progress = Progress::default();
        let outline = Outline::read(folder)?;
        let weights = outline.open_weights(&progress)?;
        Self::read(outline, weights, options, &progress)
    }

    pub fn at_precision(mut self, precision: Precision) -> Self {
        if precision == Precision::Fp8 {
            self.weights.quantize_at_load();
        }
        Self { precision, ..self }
    }

    /// How many labels the head has a row for.
    pub fn label_count(&self) -> usize {
        self.head.weight.as_ref().map_or(self.blueprint.vocabulary, |weight| weight.height())
    }
}

fn head(
    folder: &Folder,
    blueprint: &Blueprint,
    weights: &Weights,
    surface: &Surface,
    progress: &Progress,
) -> Result<HeadSpec> {
    let weight = if let Some(file) = surface.readout_head {
        let readout = Weights::open(folder, &[file.into()], progress)?;
        ensure!(readout.names().eq(["weight"]), "{file} must hold one tensor, `weight`");
        Some(readout.get("weight", &[surface.max_options, blueprint.hidden])?)
    } else if let Some(name) = weights.names().find(|name| weights::is_language_head(name)) {
        Some(weights.get(name, &[blueprint.vocabulary, blueprint.hidden])?)
    } else {
        ensure!(blueprint.tied, "the weights have no `lm_head.weight`, and it is not tied");
        None
    };
    Ok(HeadSpec { weight, round_to_bf16: surface.round_readout_to_bf16, softcap: blueprint.softcap })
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

fn day_written(folder: &Folder) -> String {
    let written = folder.path().join(model::CONFIG).metadata().and_then(|file| file.modified());
    let written = written.unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH);
    humantime::format_rfc3339_seconds(written).to_string()[.."YYYY-MM-DD".len()].into()
}
