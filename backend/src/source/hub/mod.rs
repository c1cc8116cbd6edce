//! A repository on the Hugging Face hub: its latest commit, and the copy in the cache that can stand in for it.

mod cache;
mod client;
mod environment;
mod transfer;
mod waiting;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gavel_protocol::link::Level;
use serde::Deserialize;

use super::integrity::is_hex;
use crate::report::Reporter;
use cache::{Cache, Listed, Tree};
use client::{Busy, Client, WhenBusy};
use environment::Environment;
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
    /// Only a cached copy may be without one.
    tree: Option<Tree>,
    /// `None` for a cached copy, which is used as it is.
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
        let cached = self.cached();
        if self.environment.is_offline {
            let absent = "it is not in the cache, and HF_HUB_OFFLINE is set; check the name's spelling, or unset it \
                          to download";
            return take(&cached.context(absent)?);
        }
        let Some(mut cached) = cached else { return take(&self.latest(WhenBusy::Wait)?) };

        let error = match self.latest(WhenBusy::GiveUp) {
            Err(error) => error,
            Ok(latest) => match take(&latest) {
                Ok(taken) => return Ok(taken),
                Err(error) if latest.commit != cached.commit => error,
                Err(error) if error.is::<NotDownloaded>() => {
                    cached.tree = latest.tree;
                    error
                }
                // The same files would fail in the same way.
                Err(error) => return Err(error),
            },
        };
        if let Ok(taken) = take(&cached) {
            let copy = format!("the cached copy of {} at {}", self.id, cached.commit);
            self.reporter.log(Level::Warn, format!("{copy} is used, because {error:#}"));
            return Ok(taken);
        }
        if error.is::<Busy>() { take(&self.latest(WhenBusy::Wait)?) } else { Err(error) }
    }

    fn is_pinned(&self) -> bool {
        is_hex(&self.revision, 40)
    }

    fn cached(&self) -> Option<Snapshot<'_>> {
        let commit = self.cache.commit_of(&self.revision).unwrap_or(self.revision.clone());
        if !is_hex(&commit, 40) || !self.cache.snapshot(&commit).is_dir() {
            return None;
        }
        Some(Snapshot { tree: self.cache.tree(&commit), commit, repository: self, client: None })
    }

    /// A pinned commit that has been listed before takes no request.
    fn latest(&self, when_busy: WhenBusy) -> Result<Snapshot<'_>> {
        let client = Client::new(self, when_busy)?;
        let known = if self.is_pinned() { self.cache.tree(&self.revision) } else { None };
        let commit = if known.is_some() { self.revision.clone() } else { self.ask_for_commit(&client)? };
        let tree = match known {
            Some(tree) => tree,
            None => self.ask_for_tree(&client, &commit)?,
        };
        Ok(Snapshot { commit, repository: self, tree: Some(tree), client: Some(client) })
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
                    tree.insert(path, Listed { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash });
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

    pub fn was_chosen_offline(&self) -> bool {
        self.repository.environment.is_offline
    }

    /// Whether the hub is known to have this file.
    pub fn lists(&self, path: &str) -> bool {
        self.tree.as_ref().is_some_and(|tree| tree.contains_key(path))
    }

    /// Lets a later start find this commit without the hub. Call it when every file is there and sound.
    pub fn remember(&self) {
        let repository @ Repository { revision, cache, reporter, .. } = self.repository;
        let Some(tree) = self.tree.as_ref().filter(|_| self.can_download()) else { return };
        // The list only saves requests, and a cache may well be read-only.
        let _ = cache.add_tree(&self.commit, tree);
        let is_known = repository.is_pinned() || cache.commit_of(revision).as_ref() == Some(&self.commit);
        if !is_known && let Err(error) = cache.set_commit_of(revision, &self.commit) {
            let consequence = "so a start without the hub will not find this commit";
            reporter.log(Level::Warn, format!("the cache cannot be written ({error}), {consequence}"));
        }
    }
}
