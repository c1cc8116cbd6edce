//! From `--model` to folders whose files are present, whole and the ones that were meant.

mod hub;
mod integrity;
mod weights;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::link::Phase;
use serde::{Deserialize, Serialize};

pub use weights::{Stored, Weights, weight_files};

use crate::folder::Folder;
use crate::model::Blueprint;
use crate::{layout, progress};

/// The folders of an ensemble that ships as one checkpoint.
const PARTS: [&str; 2] = ["part-g", "part-q"];

/// One `--model`, resolved. A respawn is handed this and needs no network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    root: PathBuf,
    name: String,
    /// The hub's commit; a folder has none.
    commit: Option<String>,
    /// A hash of the contents of every file in use.
    digest: String,
    /// A hash of their sizes and times. While it holds, the contents need no second reading.
    stamp: String,
}

pub struct Part {
    /// `name@revision`.
    pub model: String,
    pub folder: Folder,
}

impl Checkpoint {
    pub fn resolve(model: &str) -> Result<Self> {
        progress::enter(Phase::Resolving);
        let path = Path::new(model);
        let (root, name, commit) = if path.is_dir() {
            let root = path.canonicalize()?;
            let name = root.file_name().unwrap_or_default().to_string_lossy().into_owned();
            (root, name, None)
        } else if path.exists() {
            bail!("it is a file; give the folder that holds config.json and the safetensors");
        } else {
            let repository = hub::Repository::parse(model).context(
                "there is no such folder, and a hub repository is written owner/name or owner/name@revision",
            )?;
            let (root, commit) = repository.fetch()?;
            (root, repository.name().to_owned(), Some(commit))
        };
        let mut checkpoint = Self { root, name, commit, digest: String::new(), stamp: String::new() };
        checkpoint.verify()?;
        Ok(checkpoint)
    }

    /// Checks that an earlier start's files are still what they were.
    pub fn reopen(mut self, accept_changes: bool) -> Result<Self> {
        let before = self.digest.clone();
        self.verify()?;
        ensure!(
            accept_changes || self.digest == before,
            "its files have changed since the server started; run `gavel restart` to serve the new ones"
        );
        Ok(self)
    }

    pub fn parts(&self) -> Vec<Part> {
        let revision = &self.commit.as_ref().unwrap_or(&self.digest)[..12];
        let part = |prefix: &String| Part {
            model: format!("{}@{revision}", format!("{}/{prefix}", self.name).trim_end_matches('/')),
            folder: Folder::new(self.root.join(prefix).components().as_path()),
        };
        part_prefixes(|name| self.root.join(name).exists()).iter().map(part).collect()
    }

    fn verify(&mut self) -> Result<()> {
        ensure!(self.root.is_dir(), "its folder is gone");
        let mut files = Vec::new();
        for prefix in part_prefixes(|name| self.root.join(name).exists()) {
            let folder = Folder::new(self.root.join(&prefix));
            // An unsupported or truncated checkpoint is told so before the wait for its hash.
            Blueprint::read(&folder)?;
            let weights = weight_files(&folder)?;
            Weights::open(&folder, &weights)?;
            let present = small_files().filter(|name| folder.has(name)).map(str::to_owned);
            files.extend(present.chain(weights).map(|name| format!("{prefix}{name}")));
        }
        let stamp = integrity::stamp(&self.root, &files)?;
        if stamp != self.stamp {
            progress::enter(Phase::Verifying);
            (self.digest, self.stamp) = (integrity::verify(&self.root, &files)?, stamp);
        }
        Ok(())
    }
}

/// What to put before a file's name to find it in each part.
fn part_prefixes(has_file: impl Fn(&str) -> bool) -> Vec<String> {
    let is_ensemble = PARTS.iter().any(|part| has_file(&format!("{part}/config.json")));
    if is_ensemble { PARTS.map(|part| format!("{part}/")).into() } else { vec![String::new()] }
}

/// Every file that may matter to an answer, other than the weights.
fn small_files() -> impl Iterator<Item = &'static str> {
    let own = ["config.json", weights::INDEX, "readout.safetensors"];
    own.into_iter().chain(layout::FILES.iter().copied().filter(move |name| !own.contains(name)))
}
