//! From each `--model` to its families: fetched, verified and read, with each file read once.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gavel_protocol::fitted::Basis;
use gavel_protocol::link::{self, Level, Phase, Pin, Precision, Purpose, Settings};
use gavel_protocol::sha256_hex;

use crate::family::{self, Family, Outline};
use crate::layout;
use crate::model::Model;
use crate::planner::{self, Heads};
use crate::report::Reporter;
use crate::source::{Hashing, Source, Used, Verified};
use crate::weights::Weights;

const FINGERPRINT_DIGITS: usize = 16;

/// The files of all that will be served, on the disk and verified.
pub struct Files {
    /// One for each `--model`.
    verified: Vec<Verified>,
    /// Each part of an ensemble, with the index of its `--model`.
    parts: Vec<(usize, Fetched)>,
}

/// All that will be served.
pub struct Checkpoints {
    /// One for each part of an ensemble, as are the names.
    pub families: Vec<Family>,
    /// Each `name@revision`.
    pub names: Vec<String>,
    pub pin: Pin,
    /// The hash of each `--model`'s files, joined.
    pub digests: String,
    further_digests: String,
    /// What heads are fitted on, or why there can be none.
    pub basis: Result<Basis, String>,
    pub heads: Heads,
}

/// One part whose files are all on the disk.
struct Fetched {
    subfolder: String,
    outline: Outline,
    weights: Weights,
}

impl Files {
    pub fn fetch(settings: &Settings, reporter: &Reporter) -> Result<Self> {
        ensure!(!settings.models.is_empty(), "no model was given; pass --model");
        let pinned: Vec<Verified> = match &settings.pin {
            Some(pin) => serde_json::from_value(pin.0.clone())?,
            None => Vec::new(),
        };
        let will_serve = settings.check_only.is_none_or(|check| check.purpose == Purpose::Swap);
        // A fitted file names its weights by their hash.
        let needs_digest = will_serve || !settings.fitted.is_empty();
        let hashing = if needs_digest { Hashing::Everything } else { Hashing::WhatCanBeChecked };
        let mut files = Self { verified: Vec::new(), parts: Vec::new() };
        for (index, model) in settings.models.iter().enumerate() {
            let take = |source: Source| fetch(source, hashing, reporter);
            let taken = match pinned.get(index) {
                Some(earlier) => {
                    Source::reopen(earlier.clone(), settings.accept_changes, reporter).and_then(take)
                }
                None => Source::open(model, reporter, take),
            };
            let (checkpoint, fetched) = taken.with_context(|| format!("cannot load {model}"))?;
            files.parts.extend(fetched.into_iter().map(|part| (index, part)));
            files.verified.push(checkpoint);
        }
        Ok(files)
    }

    pub fn names(&self) -> Vec<String> {
        self.parts.iter().map(|(model, part)| self.verified[*model].model_name(&part.subfolder)).collect()
    }

    pub fn folders(&self) -> Vec<PathBuf> {
        // The link carries only UTF-8.
        self.verified.iter().map(|model| model.root().to_string_lossy().into_owned().into()).collect()
    }
}

impl Checkpoints {
    /// Checks every tensor's name, shape and type, and loads none.
    pub fn read(settings: &Settings, reporter: &Reporter) -> Result<Self> {
        let files = Files::fetch(settings, reporter)?;
        reporter.enter(Phase::Loading);
        let options = layout::Options {
            layout: settings.layout.clone(),
            temperatures: settings.temperatures.clone(),
            max_tokens: settings.max_tokens,
        };
        let pin = Pin(serde_json::to_value(&files.verified).context("the model's path is not valid UTF-8")?);
        let digests: String = files.verified.iter().filter_map(Verified::digest).collect();
        let further_digests = files.verified.iter().map(Verified::further_digest).collect();
        let names = files.names();
        let mut families = Vec::new();
        for (model, Fetched { subfolder, outline, mut weights }) in files.parts {
            let name = files.verified[model].name(&subfolder);
            let failure = || format!("cannot load {name}");
            if settings.precision == Precision::Fp8 {
                weights.quantize_at_load();
            }
            let family =
                Family::read(outline, weights, &options, &reporter.progress).with_context(failure)?;
            Model::check(&family.blueprint, &family.weights).with_context(failure)?;
            if family.prompter.surface().layout == layout::GENERAL && options.layout.is_none() {
                reporter.log(Level::Warn, not_a_decision_model(&name));
            }
            families.push(family);
        }
        let basis = match planner::why_unfittable(&families) {
            Some(reason) => Err(reason),
            None => Ok(Basis {
                model: names.join("+"),
                digest: digests.clone(),
                layout: families[0].prompter.surface().layout.into(),
                precision: settings.precision.name().into(),
            }),
        };
        let width = families[0].blueprint.hidden;
        let heads = Heads::load(&settings.fitted, basis.as_ref().map_err(String::as_str), width)?;
        Ok(Self { families, names, pin, digests, further_digests, basis, heads })
    }

    pub fn fitting(&self) -> link::Fitting {
        link::Fitting {
            basis: self.basis.clone().ok(),
            files: self.heads.files.iter().map(|(name, _)| name.clone()).collect(),
            questions: self.heads.questions(),
        }
    }

    /// Two servers with the same fingerprint give the same answers, apart from their devices' rounding.
    pub fn fingerprint(&self, settings: &Settings) -> String {
        let readings: Vec<_> =
            self.parts().into_iter().map(|part| (part.layout, part.temperatures)).collect();
        // A file's name does not decide an answer, and neither does the order of the flags.
        let mut fitted: Vec<_> = settings.fitted.iter().map(|file| sha256_hex(&*file.text)).collect();
        fitted.sort();
        let all =
            serde_json::json!([self.digests, self.further_digests, readings, settings.precision, fitted]);
        sha256_hex(all.to_string())[..FINGERPRINT_DIGITS].into()
    }

    pub fn parts(&self) -> Vec<link::Part> {
        let mut parts = Vec::new();
        for (family, name) in self.families.iter().zip(&self.names) {
            let surface = family.prompter.surface();
            parts.push(link::Part {
                model: name.clone(),
                architecture: family.blueprint.architecture.into(),
                layout: surface.layout.into(),
                max_tokens: family.max_tokens,
                max_questions: surface.max_questions,
                max_options: surface.max_options,
                depends_on_siblings: surface.depends_on_siblings,
                temperatures: surface.temperatures.clone(),
            });
        }
        parts
    }
}

/// A decision model that has lost its family's mark would otherwise give poor answers without a word.
fn not_a_decision_model(name: &str) -> String {
    let layout = layout::GENERAL;
    format!(
        "{name} has no mark of a decision model, so it is read as a general chat model, in the `{layout}` layout; \
         if it was trained to decide, name its layout with --layout, and otherwise `--layout {layout}` ends this warning"
    )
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
