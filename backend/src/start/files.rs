//! From each source of a model to files that are on the disk and verified.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::excerpt;
use gavel_protocol::link::{ModelSettings, Pin, Purpose, Settings};

use crate::family::{self, Outline, Package};
use crate::folder::Folder;
use crate::report::Reporter;
use crate::source::{Hashing, Source, Sums, Verified};
use crate::weights::{Base, KEV_FILE, Weights};

/// What each source was found to be. A pin is this as JSON.
type Found = BTreeMap<String, Verified>;

/// The files of one model.
#[derive(Default)]
pub struct Files {
    /// One for each source.
    pub verified: Vec<Verified>,
    /// One for each part that is an adapter.
    pub bases: Vec<Verified>,
    /// Each part of an ensemble, with the index of its source.
    pub parts: Vec<(usize, Fetched)>,
}

/// One part whose files are all on the disk.
pub struct Fetched {
    pub subfolder: String,
    pub outline: Outline,
    pub weights: Weights,
}

/// What a part's small files say that it is.
enum Described {
    Whole(Box<Outline>),
    Adapter(Box<Package>, Base),
}

/// One part, as far as its own source has it.
enum Own {
    Whole(Box<Fetched>),
    Adapter { subfolder: String, package: Box<Package>, base: Base },
}

/// What one start knows of its sources.
struct Fetcher<'a> {
    pinned: Found,
    found: Found,
    hashing: Hashing,
    accept_changes: bool,
    reporter: &'a Reporter,
}

/// Where a name may lead.
#[derive(Clone, Copy)]
enum Reach {
    Anywhere,
    HubOnly,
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

        let accept_changes = settings.accept_changes;
        let mut fetcher = Fetcher { pinned, found: Found::new(), hashing, accept_changes, reporter };
        let mut all = Vec::new();
        for model in &settings.models {
            let mut files = Self::default();
            ensure!(!model.sources.is_empty(), "no model was given; pass --model");
            for source in &model.sources {
                files.add(source, &mut fetcher).with_context(|| failure_of(model, source))?;
            }
            all.push(files);
        }
        Ok((all, Pin(serde_json::to_value(fetcher.found).context("the model's path is not valid UTF-8")?)))
    }

    fn add(&mut self, source: &str, fetcher: &mut Fetcher) -> Result<()> {
        let (verified, parts) = fetcher.fetch(source, Reach::Anywhere)?;
        for part in parts {
            let fetched = match part {
                Own::Whole(fetched) => *fetched,
                Own::Adapter { subfolder, package, base } => {
                    let (base_files, Fetched { outline, weights, .. }) =
                        fetcher.fetch_base(&base, &package.folder, &verified).with_context(|| {
                            format!("its base `{}`, named in {KEV_FILE}", excerpt(&base.name))
                        })?;
                    self.bases.push(base_files);
                    Fetched { subfolder, outline: outline.adapted_by(*package), weights }
                }
            };
            self.parts.push((self.verified.len(), fetched));
        }
        self.verified.push(verified);
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.parts.iter().map(|(model, part)| self.verified[*model].model_name(&part.subfolder)).collect()
    }

    pub fn folders(&self) -> Vec<PathBuf> {
        // The link carries only UTF-8.
        let all = self.verified.iter().chain(&self.bases);
        all.map(|model| model.root().to_string_lossy().into_owned().into()).collect()
    }
}

impl Fetcher<'_> {
    fn fetch(&mut self, name: &str, reach: Reach) -> Result<(Verified, Vec<Own>)> {
        let take = |source: Source| fetch(source, self.hashing, self.reporter);
        let key = match reach {
            Reach::Anywhere => name.to_owned(),
            Reach::HubOnly => format!("hub:{name}"),
        };
        // Models that share a source share its revision, and its files are hashed once.
        let (verified, parts) = match (self.found.get(&key).or(self.pinned.get(&key)), reach) {
            (Some(earlier), _) => take(Source::reopen(earlier.clone(), self.accept_changes, self.reporter)?),
            (None, Reach::Anywhere) => Source::open(name, self.reporter, take),
            (None, Reach::HubOnly) => Source::open_on_hub(name, self.reporter, take),
        }?;
        self.found.insert(key, verified.clone());
        Ok((verified, parts))
    }

    fn fetch_base(
        &mut self,
        base: &Base,
        folder: &Folder,
        adapter: &Verified,
    ) -> Result<(Verified, Fetched)> {
        // A stranger's file must not choose what is read from this machine's disk.
        let (verified, mut parts) = match base.folder(folder).filter(|_| !adapter.is_from_the_hub()) {
            Some(path) => self.fetch(&path.to_string_lossy(), Reach::Anywhere)?,
            None => self.fetch(&base.repository(), Reach::HubOnly)?,
        };
        match (parts.pop(), parts.is_empty()) {
            (Some(Own::Whole(fetched)), true) => Ok((verified, *fetched)),
            _ => bail!("it is itself an adapter or an ensemble"),
        }
    }
}

pub fn failure_of(model: &ModelSettings, checkpoint: &str) -> String {
    match &model.name {
        Some(name) => format!("[models.{name}]: cannot load {checkpoint}"),
        None => format!("cannot load {checkpoint}"),
    }
}

fn fetch(source: Source, hashing: Hashing, reporter: &Reporter) -> Result<(Verified, Vec<Own>)> {
    let subfolders = family::part_folders(|file| source.offers(file));
    let sums = source.sums(&subfolders)?;
    // Weights come last, so a snapshot that has them has everything, and an unsupported model costs little.
    let mut outlines = Vec::new();
    for subfolder in &subfolders {
        fetch_small_files(&source, &sums, subfolder)?;
        outlines.push(read_outline(&source, subfolder)?);
    }

    let mut used = Vec::new();
    let mut parts = Vec::new();
    for (subfolder, outline) in subfolders.iter().cloned().zip(outlines) {
        let folder = source.folder(&subfolder);
        let present = |name: &str| folder.has(name).then(|| format!("{subfolder}{name}"));
        used.extend(family::small_files(|name| folder.has(name)).into_iter().filter_map(present));
        parts.push(match outline {
            Described::Adapter(package, base) => Own::Adapter { subfolder, package, base },
            Described::Whole(outline) => {
                for file in outline.weight_files.iter().map(|name| format!("{subfolder}{name}")) {
                    source.fetch(&file)?;
                    used.push(file);
                }
                let weights = outline.open_weights(&reporter.progress)?;
                Own::Whole(Box::new(Fetched { subfolder, outline: *outline, weights }))
            }
        });
    }
    Ok((source.verify(&used, &sums, hashing)?, parts))
}

fn read_outline(source: &Source, subfolder: &str) -> Result<Described> {
    let package = Package::open(source.folder(subfolder));
    if let Some(base) = package.named_base()? {
        return Ok(Described::Adapter(Box::new(package), base));
    }
    let outline = Outline::read(package)?;
    for name in outline.weight_files.iter().filter(|_| source.is_on_the_hub()) {
        let is_offered = source.offers(&format!("{subfolder}{name}"));
        ensure!(is_offered, "the repository has no {name}; Gavel needs its weights as safetensors");
    }
    Ok(Described::Whole(Box::new(outline)))
}

/// Fetches a part's small files. Most are optional, so one that is lost would change the answers without a sign.
fn fetch_small_files(source: &Source, sums: &Sums, subfolder: &str) -> Result<()> {
    let is_expected = |name: &str| {
        let file = format!("{subfolder}{name}");
        source.offers(&file) || sums.contains_key(&file)
    };
    for name in family::small_files(is_expected).into_iter().filter(|name| is_expected(name)) {
        let file = format!("{subfolder}{name}");
        ensure!(
            source.fetch(&file)?,
            "{file} is missing, though the checkpoint has it and it may change the answers; copy it again, or for a \
             model from the hub, run `gavel pull`"
        );
    }
    Ok(())
}
