//! From each source of a model to files that are on the disk and verified.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gavel_protocol::link::{Level, ModelSettings, Pin, Purpose, Settings};

use crate::family::{self, Outline};
use crate::layout;
use crate::report::Reporter;
use crate::source::{Hashing, Source, Used, Verified};
use crate::weights::Weights;

/// What each source was found to be. A pin is this as JSON.
type Found = BTreeMap<String, Verified>;

/// The files of one model.
pub struct Files {
    /// One for each source.
    pub verified: Vec<Verified>,
    /// Each part of an ensemble, with the index of its source.
    pub parts: Vec<(usize, Fetched)>,
}

/// One part whose files are all on the disk.
pub struct Fetched {
    pub subfolder: String,
    pub outline: Outline,
    pub weights: Weights,
}

impl Files {
    /// By model, with the pin that leads to the same files again.
    pub fn fetch_all(settings: &Settings, reporter: &Reporter) -> Result<(Vec<Self>, Pin)> {
        let mut pinned: Found = match &settings.pin {
            Some(pin) => serde_json::from_value(pin.0.clone())?,
            None => Found::new(),
        };
        pinned.retain(|source, _| !settings.unpinned.contains(source));
        let will_serve = settings.check_only.is_none_or(|check| check.purpose == Purpose::Swap);
        // A fitted file names its weights by their hash.
        let needs_digest = will_serve || settings.models.iter().any(|model| !model.fitted.is_empty());
        let hashing = if needs_digest { Hashing::Everything } else { Hashing::WhatCanBeChecked };

        let mut found = Found::new();
        let mut all = Vec::new();
        for model in &settings.models {
            let mut files = Self { verified: Vec::new(), parts: Vec::new() };
            ensure!(!model.sources.is_empty(), "no model was given; pass --model");
            for (index, source) in model.sources.iter().enumerate() {
                let take = |source: Source| fetch(source, hashing, reporter);
                // Models that share a source share its revision, and its files are hashed once.
                let taken = match found.get(source).or(pinned.get(source)) {
                    Some(earlier) => {
                        Source::reopen(earlier.clone(), settings.accept_changes, reporter).and_then(take)
                    }
                    None => Source::open(source, reporter, take),
                };
                let (verified, fetched) = taken.with_context(|| failure_of(model, source))?;
                files.parts.extend(fetched.into_iter().map(|part| (index, part)));
                files.verified.push(verified.clone());
                found.insert(source.clone(), verified);
            }
            all.push(files);
        }
        Ok((all, Pin(serde_json::to_value(found).context("the model's path is not valid UTF-8")?)))
    }

    pub fn names(&self) -> Vec<String> {
        self.parts.iter().map(|(model, part)| self.verified[*model].model_name(&part.subfolder)).collect()
    }

    pub fn folders(&self) -> Vec<PathBuf> {
        // The link carries only UTF-8.
        self.verified.iter().map(|model| model.root().to_string_lossy().into_owned().into()).collect()
    }
}

pub fn failure_of(model: &ModelSettings, checkpoint: &str) -> String {
    match &model.name {
        Some(name) => format!("[models.{name}]: cannot load {checkpoint}"),
        None => format!("cannot load {checkpoint}"),
    }
}

fn fetch(source: Source, hashing: Hashing, reporter: &Reporter) -> Result<(Verified, Vec<Fetched>)> {
    let subfolders = family::part_folders(|file| source.offers(file));
    // Weights come last, so a snapshot that has them has everything, and an unsupported model costs little.
    let mut outlines = Vec::new();
    for subfolder in &subfolders {
        fetch_small_files(&source, subfolder, reporter)?;
        let outline = Outline::read(source.folder(subfolder))?;
        for name in outline.weight_files.iter().filter(|_| source.is_on_the_hub()) {
            let is_offered = source.offers(&format!("{subfolder}{name}"));
            ensure!(is_offered, "the repository has no {name}; Gavel needs its weights as safetensors");
        }
        outlines.push(outline);
    }

    let mut used = Used::default();
    let mut parts = Vec::new();
    for (subfolder, outline) in subfolders.iter().zip(outlines) {
        let folder = source.folder(subfolder);
        let present = |name: &str| folder.has(name).then(|| format!("{subfolder}{name}"));
        used.revision.extend(family::small_files().filter_map(present));
        used.further.extend(layout::FURTHER_FILES.iter().copied().filter_map(present));
        for file in outline.weight_files.iter().map(|name| format!("{subfolder}{name}")) {
            source.fetch(&file)?;
            used.revision.push(file);
        }
        let weights = outline.open_weights(&reporter.progress)?;
        parts.push(Fetched { subfolder: subfolder.clone(), outline, weights });
    }
    Ok((source.verify(&used, &subfolders, hashing)?, parts))
}

fn fetch_small_files(source: &Source, subfolder: &str, reporter: &Reporter) -> Result<()> {
    for name in family::small_files().chain(layout::FURTHER_FILES.iter().copied()) {
        let file = format!("{subfolder}{name}");
        if !source.offers(&file) || source.fetch(&file)? {
            continue;
        }
        let lack =
            format!("the cached copy lacks {file}, which the hub has and which may change the answers");
        // A cache that an earlier release filled has none of the further files, and must go on working.
        ensure!(source.is_offline() || layout::FURTHER_FILES.contains(&name), lack);
        reporter.log(Level::Warn, format!("{lack}; `gavel pull` fetches it"));
    }
    Ok(())
}
