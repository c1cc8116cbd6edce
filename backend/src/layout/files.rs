//! A checkpoint's small files. Recognising a layout and loading it share them, so each is read once.

use std::cell::OnceCell;

use anyhow::Result;

use super::{clef, d3, decider, intern, knowline, settings, template, tokenizer};
use crate::folder::Folder;
use crate::weights::HeadFile;

/// The small files that a layout or a tokenizer reads, or is recognised by. A folder's digest is a hash of those
/// that it has, in this order. Fitted files hold that digest, so a change that alters it for a checkpoint that
/// is already served needs a migration.
pub const FILES: &[&str] = &[
    tokenizer::ADDED_TOKENS,
    template::JINJA_FILE,
    template::JSON_FILE,
    template::SPECIAL_TOKENS,
    tokenizer::FILE,
    tokenizer::CONFIG,
    d3::CONFIG,
    decider::CONFIG,
    intern::SCRIPT,
    knowline::SCRIPT,
    knowline::TEMPERATURES,
    knowline::LAUNCHER,
    knowline::SERVER,
];

/// Only decision models have these files. If no layout recognises a folder that has one, the checkpoint is
/// incomplete.
const FAMILY_FILES: [&str; 4] = [d3::READOUT, clef::WEIGHTS, knowline::LAUNCHER, knowline::TEMPERATURES];

/// Most files are read when they are first needed, so that a damaged one stops only the layouts that use it.
pub struct Files<'a> {
    pub folder: &'a Folder,
    /// The number of tokens in the model's embedding table.
    pub vocabulary: usize,
    pub head_file: &'a HeadFile,
    pub tokenizer_folder: Folder,
    pub tokenizer_config: tokenizer::Config,
    decider_config: OnceCell<decider::Config>,
    template_source: OnceCell<Option<String>>,
}

impl<'a> Files<'a> {
    pub fn open(
        folder: &'a Folder,
        tokenizer_folder: Folder,
        head_file: &'a HeadFile,
        vocabulary: usize,
    ) -> Result<Self> {
        Ok(Self {
            folder,
            head_file,
            vocabulary,
            tokenizer_config: settings::read_optional(&tokenizer_folder, tokenizer::CONFIG)?
                .unwrap_or_default(),
            tokenizer_folder,
            decider_config: OnceCell::new(),
            template_source: OnceCell::new(),
        })
    }

    /// Finds a file that only a decision model has.
    pub fn decision_model_file(&self) -> Option<&'static str> {
        FAMILY_FILES.into_iter().find(|name| self.folder.has(name))
    }

    /// Reads Decider's settings. Every setting is at its default if there is no such file.
    pub fn decider_config(&self) -> Result<&decider::Config> {
        read_once(&self.decider_config, || {
            Ok(settings::read_optional(self.folder, decider::CONFIG)?.unwrap_or_default())
        })
    }

    /// Gives the Jinja text of the chat template, if there is one.
    pub fn template_source(&self) -> Result<Option<&str>> {
        let read = || template::read_source(self.folder, &self.tokenizer_config);
        Ok(read_once(&self.template_source, read)?.as_deref())
    }
}

fn read_once<T>(cell: &OnceCell<T>, read: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = read()?;
    Ok(cell.get_or_init(|| value))
}
