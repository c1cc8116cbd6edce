//! Asks the Hugging Face hub what a repository holds, and finds it in the cache.
//!
//! hf-hub gives the cache's layout and the saved token.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use gavel_protocol::link::Level;
use hf_hub::{Cache, Repo, RepoType};
use serde::Deserialize;

use super::integrity::is_hex;
use crate::report::Reporter;

/// Under the default stall timeout, so that a dead hub is reported as one.
const PATIENCE: Duration = Duration::from_secs(15);

pub struct Repository<'a> {
    pub(super) id: String,
    pub(super) repo: Repo,
    pub(super) cache: Cache,
    pub(super) endpoint: String,
    pub(super) reporter: &'a Reporter,
    token: Option<String>,
    agent: ureq::Agent,
}

/// One commit's folder in the cache.
pub struct Snapshot<'a> {
    pub root: PathBuf,
    pub commit: String,
    /// `None` when the cache stands in for the hub.
    pub listing: Option<Listing<'a>>,
}

/// The files that the hub has for one commit.
pub struct Listing<'a> {
    repository: Repository<'a>,
    commit: String,
    files: Vec<Listed>,
}

#[derive(Deserialize)]
pub struct Listed {
    pub path: String,
    pub size: u64,
    pub oid: String,
    pub lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
pub struct LargeFile {
    /// Its SHA-256.
    pub oid: String,
}

/// The hub gave no answer, so the cache may stand in for it.
#[derive(Debug, thiserror::Error)]
#[error("the hub cannot be reached ({0}); check the network and HF_ENDPOINT, or give --model a folder")]
pub struct Unreachable(pub String);

impl Listing<'_> {
    pub fn has(&self, path: &str) -> bool {
        self.files.iter().any(|file| file.path == path)
    }

    pub fn download(&self, path: &str) -> Result<()> {
        let file = self.files.iter().find(|file| file.path == path);
        self.repository.download(&self.commit, file.with_context(|| format!("the repository has no {path}"))?)
    }

    /// Lets the revision's name lead to this commit without the hub. Call it when every file is there.
    pub fn remember_commit(&self) -> Result<()> {
        let Repository { repo, cache, .. } = &self.repository;
        let is_known = self.repository.cached().is_some_and(|cached| cached.commit == self.commit);
        if repo.revision() != self.commit && !is_known {
            cache.repo(repo.clone()).create_ref(&self.commit).context("the cache cannot be written")?;
        }
        Ok(())
    }
}

impl<'a> Repository<'a> {
    pub fn parse(model: &str, reporter: &'a Reporter) -> Option<Self> {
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
            reporter,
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

    pub fn resolve(self) -> Result<Snapshot<'a>> {
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if ["1", "true", "yes", "on"].contains(&offline.as_str()) {
            return self
                .cached()
                .context("it is not in the cache, and HF_HUB_OFFLINE is set; check the name's spelling, or unset it to download");
        }
        let commit = match self.commit() {
            Ok(commit) => commit,
            Err(error) if error.is::<Unreachable>() => {
                let cached = self.cached().ok_or(error)?;
                let warning = format!("the hub cannot be reached, so the cached copy of {} is used", self.id);
                self.reporter.log(Level::Warn, warning);
                return Ok(cached);
            }
            Err(error) => return Err(error),
        };
        let files = self.list(&commit)?;
        let root = self.snapshot(&commit);
        let listing = Listing { repository: self, commit: commit.clone(), files };
        Ok(Snapshot { root, commit, listing: Some(listing) })
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.cache.path().join(self.repo.folder_name())
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    fn cached(&self) -> Option<Snapshot<'a>> {
        let named = fs::read_to_string(self.folder().join("refs").join(self.repo.revision()));
        let commit = named.as_deref().unwrap_or(self.repo.revision()).trim();
        let root = self.snapshot(commit);
        if !is_hex(commit, 40) || !root.is_dir() {
            return None;
        }
        Some(Snapshot { root, commit: commit.to_owned(), listing: None })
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

    pub(super) fn get(&self, url: &str, first_byte: u64) -> Result<ureq::Response> {
        self.reporter.progress.tick();
        let mut request = self.agent.get(url).set("accept-encoding", "identity");
        if let Some(token) = &self.token {
            request = request.set("authorization", &format!("Bearer {token}"));
        }
        if first_byte > 0 {
            request = request.set("range", &format!("bytes={first_byte}-"));
        }
        let result = request.call();
        self.reporter.progress.tick();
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
                "it was not found, as a folder or on the hub ({status}); check the name's spelling and the \
                 revision, and set HF_TOKEN if it is private"
            ),
            (403, _) => anyhow!(
                "the hub refused access (403); check the name's spelling, and if it is gated or private, {access}, \
                 or choose another --model"
            ),
            _ => Unreachable(format!("it answered {status}")).into(),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
