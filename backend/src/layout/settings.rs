//! Reading a JSON file of settings into a struct, with errors that name the file and the setting.

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use crate::folder::Folder;

/// A setting that may have any other shape without making its file invalid.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Lenient<T> {
    Valid(T),
    Other(IgnoredAny),
}

impl<T> Lenient<T> {
    pub fn valid(&self) -> Option<&T> {
        match self {
            Self::Valid(value) => Some(value),
            Self::Other(_) => None,
        }
    }
}

pub fn read<T: DeserializeOwned>(folder: &Folder, file: &str) -> Result<T> {
    typed(file, folder.json(file)?)
}

pub fn read_optional<T: DeserializeOwned>(folder: &Folder, file: &str) -> Result<Option<T>> {
    folder.optional_json(file)?.map(|settings| typed(file, settings)).transpose()
}

/// The settings pass through a map so that the last of a repeated key counts, as in Python's `json.load`.
fn typed<T: DeserializeOwned>(file: &str, settings: Map<String, Value>) -> Result<T> {
    let error = match serde_path_to_error::deserialize(Value::Object(settings)) {
        Ok(typed) => return Ok(typed),
        Err(error) => error,
    };
    let mut place = file.to_owned();
    for step in error.path() {
        if let Segment::Map { key } = step {
            place += &format!(": `{key}`");
        }
    }
    Err(anyhow!(error.into_inner())).context(format!("{place} is not valid"))
}

impl<T: Default> Default for Lenient<T> {
    fn default() -> Self {
        Self::Valid(T::default())
    }
}
