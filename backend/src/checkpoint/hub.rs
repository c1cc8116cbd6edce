//! Downloads a repository's needed files into the Hugging Face cache.
//!
//! hf-hub gives the cache's layout and the saved token. The transfer is made here because its own has no
//! timeout, checks no hash, and fails on mirrors that name the commit only in answer to HEAD.
//! A file enters the cache only when it is whole, and an interrupted one resumes.

use std::env;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use gavel_protocol::link::Phase;
use hf_hub::{Cache, Repo, RepoType};
use serde::Deserialize;

use super::integrity::{is_hex, sha256};
use super::{part_prefixes, small_files, weight_files};
use crate::folder::Folder;
use crate::model::Blueprint;
use crate::progress;

/// Under the default stall timeout, so that a dead hub is reported as one.
const PATIENCE: Duration = Duration::from_secs(15);
const ATTEMPTS: usize = 4;

pub struct Repository {
    id: String,
    repo: Repo,
    cache: Cache,
    endpoint: String,
    token: Option<String>,
    agent: ureq::Agent,
}

#[derive(Deserialize)]
struct Listed {
    path: String,
    size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    /// Its SHA-256.
    oid: String,
}

/// The hub gave no answer, so the cache may stand in for it.
#[derive(Debug, thiserror::Error)]
#[error("the hub cannot be reached ({0}); check the network and HF_ENDPOINT, or give --model a folder")]
struct Unreachable(String);

impl Repository {
    pub fn parse(model: &str) -> Option<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if id.split('/').count() != 2 || !id.split('/').chain(revision.split('/')).all(is_name) {
            return None;
        }
        let home = variable("XDG_CACHE_HOME").filter(|_| variable("HF_HOME").is_none());
        let usual =
            home.map_or_else(Cache::from_env, |home| Cache::new(Path::new(&home).join("huggingface/hub")));
        Some(Self {
            id: id.into(),
            repo: Repo::with_revision(id.into(), RepoType::Model, revision.into()),
            token: variable("HF_TOKEN").or_else(|| usual.token()),
            cache: variable("HF_HUB_CACHE").map_or(usual, |path| Cache::new(path.into())),
            endpoint: variable("HF_ENDPOINT")
                .unwrap_or("https://huggingface.co".into())
                .trim_end_matches('/')
                .into(),
            agent: ureq::builder()
                .try_proxy_from_env(true)
                .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
                .timeout_connect(PATIENCE)
                .timeout_read(PATIENCE)
                .build(),
        })
    }

    pub fn name(&self) -> &str {
        self.id.rsplit('/').next().unwrap_or_default()
    }

    /// Gives the snapshot's folder and its commit.
    pub fn fetch(&self) -> Result<(PathBuf, String)> {
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if ["1", "true", "yes", "on"].contains(&offline.as_str()) {
            return self
                .cached()
                .context("it is not in the cache, and HF_HUB_OFFLINE is set; unset it to download");
        }
        let commit = match self.commit() {
            Ok(commit) => commit,
            Err(error) if error.is::<Unreachable>() => {
                let cached = self.cached().ok_or(error)?;
                eprintln!("the hub cannot be reached, so the cached copy of {} is used", self.id);
                return Ok(cached);
            }
            Err(error) => return Err(error),
        };

        let listing = self.list(&commit)?;
        let find = |path: &str| listing.iter().find(|file| file.path == path);
        let prefixes = part_prefixes(|path| find(path).is_some());
        let folders =
            prefixes.iter().map(|prefix| (prefix, Folder::new(self.snapshot(&commit).join(prefix))));
        // Weights come last, so a snapshot that has them has everything, and an unsupported model costs little.
        let mut weights = Vec::new();
        for (prefix, folder) in folders {
            for file in small_files().filter_map(|name| find(&format!("{prefix}{name}"))) {
                self.download(&commit, file)?;
            }
            Blueprint::read(&folder)?;
            for name in weight_files(&folder)? {
                let missing =
                    || format!("the repository has no {name}; Gavel needs its weights as safetensors");
                weights.push(find(&format!("{prefix}{name}")).with_context(missing)?);
            }
        }
        weights.into_iter().try_for_each(|file| self.download(&commit, file))?;
        if self.repo.revision() != commit && self.cached().is_none_or(|(_, cached)| cached != commit) {
            self.cache.repo(self.repo.clone()).create_ref(&commit).context("the cache cannot be written")?;
        }
        Ok((self.snapshot(&commit), commit))
    }

    fn folder(&self) -> PathBuf {
        self.cache.path().join(self.repo.folder_name())
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    fn cached(&self) -> Option<(PathBuf, String)> {
        let named = fs::read_to_string(self.folder().join("refs").join(self.repo.revision()));
        let commit = named.as_deref().unwrap_or(self.repo.revision()).trim();
        let snapshot = self.snapshot(commit);
        (is_hex(commit, 40) && snapshot.is_dir()).then(|| (snapshot, commit.to_owned()))
    }

    fn commit(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let response = self.get(&format!("{}/api/{}", self.endpoint, self.repo.api_url()), 0)?;
        let info: Info = response.into_json().map_err(|error| Unreachable(error.to_string()))?;
        ensure!(is_hex(&info.sha, 40), "the hub named no commit for this revision");
        Ok(info.sha)
    }

    fn list(&self, commit: &str) -> Result<Vec<Listed>> {
        let mut files = Vec::new();
        let mut page = Some(format!("{}/api/models/{}/tree/{commit}?recursive=true", self.endpoint, self.id));
        while let Some(url) = page {
            let response = self.get(&url, 0)?;
            let next = response
                .header("link")
                .and_then(|links| links.split(',').find(|link| link.contains("rel=\"next\"")));
            // The token goes with every request, so only the cursor is taken from the link.
            let query = next.and_then(|link| link.split_once('?')?.1.split_once('>')).map(|(query, _)| query);
            page = query.map(|query| format!("{}?{query}", url.split('?').next().unwrap_or_default()));
            files.extend(
                response.into_json::<Vec<Listed>>().context("the hub's list of files cannot be read")?,
            );
        }
        Ok(files)
    }

    fn download(&self, commit: &str, file: &Listed) -> Result<()> {
        let link = self.snapshot(commit).join(&file.path);
        if link.exists() {
            return Ok(());
        }
        let id = file.lfs.as_ref().map_or(&file.oid, |large| &large.oid);
        ensure!(is_hex(id, 40) || is_hex(id, 64), "the hub gave no hash for {}", file.path);
        let blob = self.folder().join("blobs").join(id);
        let unwritable =
            || format!("the cache at {} cannot be written; set HF_HOME", self.cache.path().display());
        let _lock = self.lock(id, file).with_context(unwritable)?;
        if !blob.exists() {
            self.transfer(commit, file, &blob)?;
        }
        if !link.exists() {
            fs::create_dir_all(link.parent().unwrap_or(&link)).with_context(unwritable)?;
            // A link may outlive a deleted blob.
            let _ = fs::remove_file(&link);
            let target = format!("{}blobs/{id}", "../".repeat(2 + file.path.matches('/').count()));
            std::os::unix::fs::symlink(target, &link).with_context(unwritable)?;
        }
        Ok(())
    }

    /// Takes the lock that Python's client takes, waiting for another process that has the same download.
    fn lock(&self, id: &str, file: &Listed) -> std::io::Result<File> {
        let locks = self.cache.path().join(".locks").join(self.repo.folder_name());
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.folder().join("blobs"))?;
        let lock = File::create(locks.join(format!("{id}.lock")))?;
        progress::enter(Phase::Downloading);
        while let Err(refusal) = lock.try_lock() {
            if let fs::TryLockError::Error(error) = refusal {
                return Err(error);
            }
            let partial = self.folder().join(format!("blobs/{id}.incomplete")).metadata();
            progress::file(&file.path, partial.map_or(0, |partial| partial.len()), file.size);
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(lock)
    }

    fn transfer(&self, commit: &str, file: &Listed, blob: &Path) -> Result<()> {
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.id, file.path);
        let path = blob.with_extension("incomplete");
        let mut partial = File::options().create(true).append(true).open(&path)?;
        let mut failures = 0;
        loop {
            let before = partial.metadata()?.len();
            if before >= file.size {
                break;
            }
            let result = self.append(&url, file, &mut partial);
            failures = if partial.metadata()?.len() > before { 0 } else { failures + 1 };
            match result {
                Err(error) if !error.is::<Unreachable>() || failures == ATTEMPTS => {
                    return Err(error.context(format!("{} could not be downloaded", file.path)));
                }
                Ok(()) if failures == ATTEMPTS => {
                    bail!("the hub keeps cutting {} short; try again later", file.path)
                }
                _ => std::thread::sleep(Duration::from_millis(250) * failures as u32),
            }
        }
        let mut whole = partial.metadata()?.len() == file.size;
        if let Some(large) = &file.lfs {
            progress::enter(Phase::Verifying);
            whole &= large.oid == sha256(&path, &file.path)?;
        }
        if !whole {
            fs::remove_file(&path)?;
            bail!(
                "the download of {} does not match the hub's size and SHA-256; start again to retry",
                file.path
            );
        }
        partial.sync_all()?;
        Ok(fs::rename(path, blob)?)
    }

    fn append(&self, url: &str, file: &Listed, partial: &mut File) -> Result<()> {
        let mut done = partial.metadata()?.len();
        let response = self.get(url, done)?;
        if response.status() != 206 {
            partial.set_len(0)?;
            done = 0;
        }
        let (mut body, mut buffer) = (response.into_reader().take(file.size - done), vec![0; 256 << 10]);
        loop {
            progress::file(&file.path, done, file.size);
            let count = body.read(&mut buffer).map_err(|error| Unreachable(error.to_string()))?;
            if count == 0 {
                return Ok(());
            }
            partial
                .write_all(&buffer[..count])
                .context("the cache cannot be written; free some space or set HF_HOME")?;
            done += count as u64;
        }
    }

    fn get(&self, url: &str, first_byte: u64) -> Result<ureq::Response> {
        progress::beat();
        let mut request = self.agent.get(url).set("accept-encoding", "identity");
        if let Some(token) = &self.token {
            request = request.set("authorization", &format!("Bearer {token}"));
        }
        if first_byte > 0 {
            request = request.set("range", &format!("bytes={first_byte}-"));
        }
        let result = request.call();
        progress::beat();
        result.map_err(|error| match error {
            ureq::Error::Status(status, response) => self.refusal(status, response.header("x-error-code")),
            ureq::Error::Transport(error) => {
                let detail = std::error::Error::source(&error).map(ToString::to_string);
                Unreachable(detail.unwrap_or_else(|| error.kind().to_string())).into()
            }
        })
    }

    fn refusal(&self, status: u16, code: Option<&str>) -> anyhow::Error {
        let access = format!("accept its terms at {}/{} and set HF_TOKEN", self.endpoint, self.id);
        match (status, code) {
            (_, Some("GatedRepo")) => anyhow!("the repository is gated; {access}"),
            (_, Some("RevisionNotFound")) => {
                anyhow!("the repository has no revision `{}`", self.repo.revision())
            }
            // Without a token the hub answers 401 for what does not exist.
            (401 | 404, _) => anyhow!(
                "it was not found, as a folder or on the hub ({status}); check the name and the revision, and set \
                 HF_TOKEN if it is private"
            ),
            (403, _) => anyhow!(
                "the hub refused access (403); if it is gated or private, {access}, or choose another --model"
            ),
            _ => Unreachable(format!("it answered {status}")).into(),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
