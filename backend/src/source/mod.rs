//! From `--model` to files that are present, whole and the ones that were meant.
//!
//! This module is told which files to fetch and check. It does not know what any of them means.

mod hub;
mod integrity;
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::link::Phase;
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::report::Reporter;
pub use integrity::Hashing;

/// How many digits of a commit or digest name a revision.
const REVISION_DIGITS: usize = 12;

/// One `--model` that has been found, and whose files may still be on the hub.
pub struct Source<'a> {
    place: Place,
    /// Present when the hub was asked.
    listing: Option<hub::Listing<'a>>,
    earlier: Option<Earlier>,
    reporter: &'a Reporter,
}

/// One `--model`, verified. A respawn is handed this and needs no network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verified {
    place: Place,
    /// A hash of the contents of every file in use, unless [`Hashing`] left some out.
    digest: Option<String>,
    /// A hash of their sizes and times. While it holds, the contents need no second reading.
    stamp: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Place {
    root: PathBuf,
    name: String,
    /// The hub's commit; a folder has none.
    commit: Option<String>,
}

/// What an earlier start found in the same place.
struct Earlier {
    verified: Verified,
    may_have_changed: bool,
}

impl<'a> Source<'a> {
    pub fn find(model: &str, reporter: &'a Reporter) -> Result<Self> {
        reporter.enter(Phase::Resolving);
        let path = Path::new(model);
        if path.is_dir() {
            let root = path.canonicalize()?;
            let name = root.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let place = Place { root, name, commit: None };
            return Ok(Self { place, listing: None, earlier: None, reporter });
        }
        if path.exists() {
            bail!("it is a file; give the folder that holds config.json and the safetensors");
        }
        let repository = hub::Repository::parse(model, reporter).context(
            "there is no such folder, and a hub repository is written owner/name or owner/name@revision",
        )?;
        let name = repository.name().to_owned();
        let hub::Snapshot { root, commit, listing } = repository.resolve()?;
        Ok(Self { place: Place { root, name, commit: Some(commit) }, listing, earlier: None, reporter })
    }

    /// Goes back to the files of an earlier start, which must be what they were unless `may_have_changed`.
    pub fn reopen(verified: Verified, may_have_changed: bool, reporter: &'a Reporter) -> Result<Self> {
        let place = verified.place.clone();
        ensure!(place.root.is_dir(), "its folder is gone");
        Ok(Self { place, listing: None, earlier: Some(Earlier { verified, may_have_changed }), reporter })
    }

    /// `subfolder` is empty, or ends with a slash.
    pub fn folder(&self, subfolder: &str) -> Folder {
        Folder::new(self.place.root.join(subfolder).components().as_path())
    }

    /// Whether the checkpoint has this file, here or on the hub.
    pub fn offers(&self, file: &str) -> bool {
        match &self.listing {
            Some(listing) => listing.has(file),
            None => self.place.root.join(file).exists(),
        }
    }

    pub fn is_on_the_hub(&self) -> bool {
        self.listing.is_some()
    }

    /// Brings a file to the disk, if it is still on the hub.
    pub fn fetch(&self, file: &str) -> Result<()> {
        match &self.listing {
            Some(listing) => listing.download(file),
            None => Ok(()),
        }
    }

    /// Checks `files` against their published hashes, which may be listed at the root or in `subfolders`.
    pub fn verify(self, files: &[String], subfolders: &[String], hashing: Hashing) -> Result<Verified> {
        if let Some(listing) = &self.listing {
            listing.remember_commit()?;
        }
        let stamp = integrity::stamp(&self.place.root, files)?;
        if let Some(earlier) = &self.earlier
            && earlier.verified.stamp == stamp
        {
            return Ok(earlier.verified.clone());
        }
        self.reporter.enter(Phase::Verifying);
        let digest = integrity::verify(&self.place.root, files, subfolders, hashing, self.reporter)?;
        if let Some(earlier) = &self.earlier {
            ensure!(
                earlier.may_have_changed || earlier.verified.digest == digest,
                "its files have changed since the server started; run `gavel restart` to serve the new ones"
            );
        }
        Ok(Verified { place: self.place, digest, stamp })
    }
}

impl Verified {
    pub fn root(&self) -> &Path {
        &self.place.root
    }

    pub fn digest(&self) -> Option<&str> {
        self.digest.as_deref()
    }

    /// The name of the part in `subfolder`.
    pub fn name(&self, subfolder: &str) -> String {
        format!("{}/{subfolder}", self.place.name).trim_end_matches('/').into()
    }

    /// `name@revision` for that part, or only its name if the revision is unknown.
    pub fn model_name(&self, subfolder: &str) -> String {
        let name = self.name(subfolder);
        match self.place.commit.as_deref().or(self.digest()) {
            Some(revision) => format!("{name}@{}", &revision[..REVISION_DIGITS]),
            None => name,
        }
    }
}
