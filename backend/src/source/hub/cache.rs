//! One repository's folder in the cache, laid out as Python's client lays it out.
//!
//! ```text
//! refs/main                  a commit
//! trees/COMMIT.json          the files that the hub has for it
//! snapshots/COMMIT/NAME      a link to a blob
//! blobs/HASH                 a file, or a link into a store that repositories share
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

const TREE_VERSION: u32 = 1;

/// The files of one commit, by path.
pub type Tree = BTreeMap<String, ListedFile>;

#[derive(Clone, Deserialize, Serialize)]
pub struct ListedFile {
    pub size: u64,
    /// Git's hash. For a large file it is that of a pointer, and not of the contents.
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    /// Only Python's client reads this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct TreeFile {
    format_version: u32,
    files: Tree,
}

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl ListedFile {
    /// Gives the hash of its contents, which names its blob.
    pub fn hash(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// Opens the file that Python's client locks while it downloads this blob.
    pub fn open_lock(&self, hash: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        fs::create_dir_all(self.folder.join("blobs"))?;
        File::create(self.locks.join(format!("{hash}.lock")))
    }

    pub fn link(&self, commit: &str, path: &str, hash: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(path);
        fs::create_dir_all(link.parent().unwrap_or(&link))?;
        // A link may outlive a deleted blob.
        let _ = fs::remove_file(&link);
        let target = format!("{}blobs/{hash}", "../".repeat(2 + path.matches('/').count()));
        std::os::unix::fs::symlink(target, link)
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().into())
    }

    pub fn set_commit_of(&self, revision: &str, commit: &str) -> io::Result<()> {
        replace(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    /// Reads a commit's list of files. A file that is damaged or of a later version counts as absent, since
    /// the hub can list the commit again.
    pub fn tree(&self, commit: &str) -> Option<Tree> {
        let file: TreeFile = serde_json::from_slice(&fs::read(self.tree_path(commit)).ok()?).ok()?;
        (file.format_version == TREE_VERSION).then_some(file.files)
    }

    pub fn add_tree(&self, commit: &str, tree: &Tree) -> io::Result<()> {
        let path = self.tree_path(commit);
        // A valid file is kept even if its version is later than ours, because a newer client needs it.
        if fs::read(&path).is_ok_and(|text| serde_json::from_slice::<IgnoredAny>(&text).is_ok()) {
            return Ok(());
        }
        replace(&path, &serde_json::to_vec(&TreeFile { format_version: TREE_VERSION, files: tree.clone() })?)
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }
}

/// Writes a file atomically. Replicas share a cache, so none may see a file half written.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    io::Write::write_all(&mut file, contents)?;
    file.persist(path).map(drop).map_err(|refusal| refusal.error)
}
