//! A repository on the Hugging Face hub: its latest commit, and the copy in the cache that can stand in for it.

mod cache;
mod client;
mod environment;
mod http;
mod proxy;
mod transfer;
mod waiting;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use gavel_protocol::link::Level;
use serde::Deserialize;

use super::integrity::is_hex;
use crate::report::Reporter;
use cache::{Cache, ListedFile, Tree};
use client::{Busy, Client, RetryPolicy};
use environment::Environment;
use http::Unreachable;
use transfer::NotDownloaded;

pub struct Repository<'a> {
    id: String,
    revision: String,
    environment: Environment,
    cache: Cache,
    reporter: &'a Reporter,
}

/// One commit of a repository.
pub struct Snapshot<'a> {
    pub commit: String,
    repository: &'a Repository<'a>,
    tree: Tree,
    /// This is `None` for a cached copy, which is used as it is.
    client: Option<Client<'a>>,
}

/// An entry of the hub's list of a commit.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    r#type: Option<String>,
    path: String,
    size: u64,
    oid: String,
    lfs: Option<LargeFile>,
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl<'a> Repository<'a> {
    pub fn parse(model: &str, reporter: &'a Reporter) -> Result<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            id.split('/').count() == 2 && id.split('/').chain(revision.split('/')).all(is_name),
            "there is no such folder, and a hub repository is written owner/name or owner/name@revision"
        );
        let environment = Environment::read()?;
        let cache = Cache::new(&environment.cache, id);
        Ok(Self { id: id.into(), revision: revision.into(), environment, cache, reporter })
    }

    pub fn name(&self) -> &str {
        self.id.rsplit('/').next().unwrap_or_default()
    }

    /// Gives `take` the latest commit, and if that fails, the cached copy.
    pub fn open<T>(&self, take: impl Fn(&Snapshot) -> Result<T>) -> Result<T> {
        let cached_commit = self.cached_commit();
        if let Some(offline) = self.environment.offline_variable {
            let commit = cached_commit.with_context(|| {
                format!(
                    "it is not in the cache, and {offline} is set; check the name's spelling, or unset it to download"
                )
            })?;
            return take(&self.cached(commit)?);
        }
        let Some(commit) = cached_commit else { return take(&self.latest(RetryPolicy::Retry)?) };

        let error = match self.latest(RetryPolicy::GiveUp) {
            Err(error) => error,
            Ok(latest) => match take(&latest) {
                Ok(taken) => return Ok(taken),
                Err(error) if latest.commit != commit || error.is::<NotDownloaded>() => error,
                // The same files would fail in the same way.
                Err(error) => return Err(error),
            },
        };
        let copy = format!("the cached copy of {} at {commit}", self.id);
        let flaw = match self.cached(commit).and_then(|cached| take(&cached)) {
            Ok(taken) => {
                self.reporter.log(Level::Warn, format!("{copy} is used, because {error:#}"));
                return Ok(taken);
            }
            Err(flaw) => flaw,
        };
        let may_pass = error.is::<Busy>() || error.is::<Unreachable>();
        let retried = if may_pass {
            self.latest(RetryPolicy::Retry).and_then(|latest| take(&latest))
        } else {
            Err(error)
        };
        retried.map_err(|error| anyhow!("{error:#}. Nor can {copy} be used: {flaw:#}"))
    }

    fn is_pinned(&self) -> bool {
        is_hex(&self.revision, 40)
    }

    fn cached_commit(&self) -> Option<String> {
        let commit = self.cache.commit_of(&self.revision).unwrap_or(self.revision.clone());
        (is_hex(&commit, 40) && self.cache.snapshot(&commit).is_dir()).then_some(commit)
    }

    /// Opens the cached copy of a commit, which must have the commit's list of files. Other programs fetch
    /// only the files that they read. Without the list, a missing file of settings would go unnoticed.
    fn cached(&self, commit: String) -> Result<Snapshot<'_>> {
        let tree = self.cache.tree(&commit).with_context(|| {
            format!(
                "the cache has no list of the commit's files, so one that changes the answers may be missing; run \
                 `gavel pull` once with the hub in reach, or if the copy is whole, give --model {}",
                self.cache.snapshot(&commit).display()
            )
        })?;
        Ok(Snapshot { commit, repository: self, tree, client: None })
    }

    /// Asks the hub for the commit and its files. A pinned commit that has been listed before takes no
    /// request.
    fn latest(&self, retry_policy: RetryPolicy) -> Result<Snapshot<'_>> {
        let client = Client::new(self, retry_policy)?;
        let known = if self.is_pinned() { self.cache.tree(&self.revision) } else { None };
        let commit = if known.is_some() { self.revision.clone() } else { self.ask_for_commit(&client)? };
        let tree = match known {
            Some(tree) => tree,
            None => self.ask_for_tree(&client, &commit)?,
        };
        Ok(Snapshot { commit, repository: self, tree, client: Some(client) })
    }

    fn ask_for_commit(&self, client: &Client) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let url = format!("{}/revision/{}", self.api(), self.revision.replace('/', "%2F"));
        let (Info { sha }, _) = client.ask(&url)?;
        ensure!(is_hex(&sha, 40), "the hub named no commit for this revision");
        Ok(sha)
    }

    fn ask_for_tree(&self, client: &Client, commit: &str) -> Result<Tree> {
        let mut tree = Tree::new();
        let mut next_page = Some("recursive=true".to_owned());
        while let Some(query) = next_page {
            let entries: Vec<Entry>;
            (entries, next_page) = client.ask(&format!("{}/tree/{commit}?{query}", self.api()))?;
            for Entry { r#type, path, size, oid, lfs, xet_hash } in entries {
                if r#type.as_deref() != Some("directory") {
                    let lfs_size = lfs.is_some().then_some(size);
                    let lfs_sha256 = lfs.map(|large| large.oid);
                    tree.insert(path, ListedFile { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash });
                }
            }
        }
        Ok(tree)
    }

    fn api(&self) -> String {
        format!("{}/api/models/{}", self.environment.endpoint, self.id)
    }
}

impl Snapshot<'_> {
    pub fn root(&self) -> PathBuf {
        self.repository.cache.snapshot(&self.commit)
    }

    pub fn can_download(&self) -> bool {
        self.client.is_some()
    }

    /// Gives the hub's hash of a file, or `None` if the commit has no such file.
    pub fn hash_of(&self, path: &str) -> Option<&str> {
        self.tree.get(path).map(ListedFile::hash)
    }

    /// Records this commit, so that a later start can find it without the hub. Call it when every file is
    /// verified.
    pub fn remember(&self) {
        let repository @ Repository { revision, cache, reporter, .. } = self.repository;
        if !self.can_download() {
            return;
        }
        let is_known = repository.is_pinned() || cache.commit_of(revision).as_ref() == Some(&self.commit);
        let set_commit = |()| if is_known { Ok(()) } else { cache.set_commit_of(revision, &self.commit) };
        if let Err(error) = cache.add_tree(&self.commit, &self.tree).and_then(set_commit) {
            let consequence = "so a start without the hub will not find this commit";
            reporter.log(Level::Warn, format!("the cache cannot be written ({error}), {consequence}"));
        }
    }
}
