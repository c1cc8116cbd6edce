//! A checkpoint's small files, read with errors that name them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    pub fn optional_text(&self, name: &str) -> Result<Option<String>> {
        match std::fs::read_to_string(self.0.join(name)) {
            // Windows editors put a byte order mark first.
            Ok(text) if text.starts_with('\u{feff}') => Ok(Some(text['\u{feff}'.len_utf8()..].to_owned())),
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("{name} cannot be read")),
        }
    }

    pub fn text(&self, name: &str) -> Result<String> {
        self.optional_text(name)?
            .with_context(|| format!("{name} is missing; copy or download the whole checkpoint"))
    }

    pub fn optional_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.optional_text(name)?.map(|text| parse(name, &text)).transpose()
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        parse(name, &self.text(name)?)
    }
}

fn parse<T: DeserializeOwned>(name: &str, text: &str) -> Result<T> {
    serde_json::from_str(text).with_context(|| format!("{name} is not valid; correct it or fetch it again"))
}
