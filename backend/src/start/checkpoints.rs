//! From each `--model` to its families: fetched, verified and read, with each file read once.

use anyhow::{Context, Result, ensure};
use gavel_protocol::link::{Phase, Pin, Settings};

use crate::family::{self, Family, Outline};
use crate::layout;
use crate::report::Reporter;
use crate::source::{Source, Verified};
use crate::weights::Weights;

/// All that will be served.
pub struct Checkpoints {
    /// One for each part of an ensemble, as are the names.
    pub families: Vec<Family>,
    /// Each `name@revision`.
    pub names: Vec<String>,
    pub pin: Pin,
    /// The hash of each `--model`'s files, joined.
    pub digests: String,
}

/// One part whose files are all on the disk.
struct Fetched {
    subfolder: String,
    outline: Outline,
    weights: Weights,
}

impl Checkpoints {
    pub fn read(settings: &Settings, reporter: &Reporter) -> Result<Self> {
        ensure!(!settings.models.is_empty(), "no model was given; pass --model");
        let pinned: Vec<Verified> = match &settings.pin {
            Some(pin) => serde_json::from_value(pin.0.clone())?,
            None => Vec::new(),
        };
        let mut verified = Vec::new();
        let mut parts = Vec::new();
        for (index, model) in settings.models.iter().enumerate() {
            let source = match pinned.get(index) {
                Some(earlier) => Source::reopen(earlier.clone(), settings.accept_changes, reporter),
                None => Source::find(model, reporter),
            };
            let (checkpoint, fetched) = source
                .and_then(|source| fetch(source, reporter))
                .with_context(|| format!("cannot load {model}"))?;
            parts.extend(fetched.into_iter().map(|part| (checkpoint.model_name(&part.subfolder), part)));
            verified.push(checkpoint);
        }

        reporter.enter(Phase::Loading);
        let options = layout::Options {
            layout: settings.layout.clone(),
            temperatures: settings.temperatures.clone(),
            max_tokens: settings.max_tokens,
        };
        let pin = Pin(serde_json::to_value(&verified).context("the model's path is not valid UTF-8")?);
        let digests = verified.iter().map(Verified::digest).collect();
        let mut checkpoints = Self { families: Vec::new(), names: Vec::new(), pin, digests };
        for (name, Fetched { outline, weights, .. }) in parts {
            let family = Family::read(outline, weights, &options, &reporter.progress);
            checkpoints.families.push(family.with_context(|| format!("cannot load {name}"))?);
            checkpoints.names.push(name);
        }
        Ok(checkpoints)
    }
}

fn fetch(source: Source, reporter: &Reporter) -> Result<(Verified, Vec<Fetched>)> {
    let subfolders = family::part_folders(|file| source.offers(file));
    // Weights come last, so a snapshot that has them has everything, and an unsupported model costs little.
    let mut outlines = Vec::new();
    for subfolder in &subfolders {
        for file in family::small_files().map(|name| format!("{subfolder}{name}")) {
            if source.offers(&file) {
                source.fetch(&file)?;
            }
        }
        let outline = Outline::read(source.folder(subfolder))?;
        for name in outline.weight_files.iter().filter(|_| source.is_on_the_hub()) {
            let is_offered = source.offers(&format!("{subfolder}{name}"));
            ensure!(is_offered, "the repository has no {name}; Gavel needs its weights as safetensors");
        }
        outlines.push(outline);
    }

    let mut files = Vec::new();
    let mut parts = Vec::new();
    for (subfolder, outline) in subfolders.iter().zip(outlines) {
        let folder = source.folder(subfolder);
        files.extend(
            family::small_files().filter(|name| folder.has(name)).map(|name| format!("{subfolder}{name}")),
        );
        for file in outline.weight_files.iter().map(|name| format!("{subfolder}{name}")) {
            source.fetch(&file)?;
            files.push(file);
        }
        let weights = outline.open_weights(&reporter.progress)?;
        parts.push(Fetched { subfolder: subfolder.clone(), outline, weights });
    }
    Ok((source.verify(&files, &subfolders)?, parts))
}
