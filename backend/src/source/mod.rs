//! Resolves `--model` to local files, and verifies that they are complete and of the right revision.
//!
//! This module is told which files to fetch and check. It does not know what any of them means.

mod hub;
mod integrity;
mod sums;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use gavel_protocol::link::Phase;
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::report::Reporter;
use integrity::Hashed;
pub use integrity::Hashing;
pub use sums::Sums;

/// How many digits of a commit or digest name a revision.
const REVISION_DIGITS: usize = 12;

/// One `--model` that has been found, and whose files may still be on the hub.
pub struct Source<'a> {
    place: Place,
    /// The commit of a hub model. It is `None` for a folder, and when an earlier start has fetched the files.
    snapshot: Option<&'a hub::Snapshot<'a>>,
    earlier: Option<EarlierStart>,
    reporter: &'a Reporter,
}

/// One `--model`, verified. A respawn is handed this and needs no network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verified {
    place: Place,
    /// Every file that is read, unless [`Hashing`] left some out.
    files: Option<Vec<Hashed>>,
    /// A hash of the files' sizes and times. While it stays the same, their contents are not hashed again.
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
struct EarlierStart {
    verified: Verified,
    may_have_changed: bool,
}

impl<'a> Source<'a> {
    /// Gives `take` the files of `model`. If that fails for a hub model, it is given the cached copy next.
    pub fn open<T>(model: &str, reporter: &Reporter, take: impl Fn(Source) -> Result<T>) -> Result<T> {
        reporter.enter(Phase::Resolving);
        let path = Path::new(model);
        if path.is_dir() {
            let root = path.canonicalize()?;
            let name = root.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let place = Place { root, name, commit: None };
            return take(Source { place, snapshot: None, earlier: None, reporter });
        }
        if path.exists() {
            bail!("it is a file; give the folder that holds config.json and the safetensors");
        }
        Self::open_on_hub(model, reporter, take)
    }

    /// Does as [`Self::open`] does, but never takes `model` for a folder.
    pub fn open_on_hub<T>(model: &str, reporter: &Reporter, take: impl Fn(Source) -> Result<T>) -> Result<T> {
        reporter.enter(Phase::Resolving);
        let repository = hub::Repository::parse(model, reporter)?;
        repository.open(|snapshot| {
            let commit = Some(snapshot.commit.clone());
            let place = Place { root: snapshot.root(), name: repository.name().into(), commit };
            take(Source { place, snapshot: Some(snapshot), earlier: None, reporter })
        })
    }

    /// Opens the files of an earlier start. They must be unchanged, unless `may_have_changed`.
    pub fn reopen(verified: Verified, may_have_changed: bool, reporter: &'a Reporter) -> Result<Self> {
        let place = verified.place.clone();
        ensure!(place.root.is_dir(), "its folder is gone");
        Ok(Self {
            place,
            snapshot: None,
            earlier: Some(EarlierStart { verified, may_have_changed }),
            reporter,
        })
    }

    /// Gives one of the checkpoint's folders. `subfolder` is empty, or ends with a slash.
    pub fn folder(&self, subfolder: &str) -> Folder {
        Folder::new(self.place.root.join(subfolder).components().as_path())
    }

    /// Whether the checkpoint has this file: here, on the hub, or as a link whose target is gone.
    pub fn offers(&self, file: &str) -> bool {
        let is_on_the_hub = self.snapshot.is_some_and(|snapshot| snapshot.hash_of(file).is_some());
        is_on_the_hub || self.place.root.join(file).symlink_metadata().is_ok()
    }

    pub fn is_on_the_hub(&self) -> bool {
        self.snapshot.is_some_and(hub::Snapshot::can_download)
    }

    /// Downloads a file if need be, and tells whether it is now on the disk.
    pub fn fetch(&self, file: &str) -> Result<bool> {
        if let Some(snapshot) = self.snapshot {
            snapshot.download(file)?;
        }
        Ok(self.place.root.join(file).exists())
    }

    /// Reads the lists of hashes at the root and in `subfolders`.
    pub fn sums(&self, subfolders: &[String]) -> Result<Sums> {
        sums::read(&self.place.root, subfolders)
    }

    /// Checks files against their published hashes. A folder's revision is a hash of them, in this order.
    pub fn verify(self, used: &[String], sums: &Sums, hashing: Hashing) -> Result<Verified> {
        let stamp = integrity::stamp(&self.place.root, used)?;
        if let Some(earlier) = &self.earlier
            && earlier.verified.stamp == stamp
        {
            return Ok(earlier.verified.clone());
        }
        self.reporter.enter(Phase::Verifying);
        let files = integrity::verify(&self, used, sums, hashing)?;
        if let Some(earlier) = self.earlier.filter(|earlier| earlier.verified.files != files) {
            // Other files under the same commit would give other answers under the same revision.
            ensure!(
                self.place.commit.is_none(),
                "its files in the cache have changed since the server started; run `gavel pull` to mend them"
            );
            ensure!(
                earlier.may_have_changed,
                "its files have changed since the server started; run `gavel restart` to serve the new ones"
            );
        }
        if let Some(snapshot) = self.snapshot {
            snapshot.remember();
        }
        Ok(Verified { place: self.place, files, stamp })
    }
}

impl Verified {
    pub fn root(&self) -> &Path {
        &self.place.root
    }

    pub fn is_from_the_hub(&self) -> bool {
        self.place.commit.is_some()
    }

    /// Gives one hash of every file that is read.
    pub fn digest(&self) -> Option<String> {
        self.digest_without(&[])
    }

    /// Gives the digest that the checkpoint would have without the files at these paths.
    pub fn digest_without(&self, left_out: &[&str]) -> Option<String> {
        let files = self.files.as_ref()?;
        Some(integrity::digest(files.iter().filter(|file| !left_out.contains(&file.name.as_str()))))
    }

    /// Gives the name of the part in `subfolder`.
    pub fn name(&self, subfolder: &str) -> String {
        format!("{}/{subfolder}", self.place.name).trim_end_matches('/').into()
    }

    /// Gives `name@revision` for the part in `subfolder`, or only its name if the revision is unknown.
    pub fn model_name(&self, subfolder: &str) -> String {
        let name = self.name(subfolder);
        match self.place.commit.clone().or_else(|| self.digest()) {
            Some(revision) => format!("{name}@{}", &revision[..REVISION_DIGITS]),
            None => name,
        }
    }
}
