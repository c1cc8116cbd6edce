//! The bearer keys. Only their digests are kept, which makes every comparison the same length.

use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

type KeyDigest = [u8; 32];

pub(crate) struct Keys {
    from_variable: Option<KeyDigest>,
    file: Option<PathBuf>,
    from_file: RwLock<Vec<KeyDigest>>,
}

impl Keys {
    pub fn load(variable: Option<String>, file: Option<PathBuf>) -> Result<Self, String> {
        // Compose and Kubernetes pass an unset variable as an empty one.
        let variable = variable.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let keys = Self { from_variable: variable.map(digest), file, from_file: RwLock::default() };
        keys.reload()?;
        Ok(keys)
    }

    /// On an error the old keys stay, so a botched rotation neither opens nor locks the server.
    pub fn reload(&self) -> Result<(), String> {
        if let Some(file) = &self.file {
            let keys = read_file(file)?;
            *self.from_file.write().unwrap_or_else(PoisonError::into_inner) = keys;
        }
        Ok(())
    }

    pub fn are_required(&self) -> bool {
        self.from_variable.is_some() || self.file.is_some()
    }

    /// Whether a request with this `Authorization` header may pass.
    pub fn accept(&self, header: Option<&[u8]>) -> bool {
        if !self.are_required() {
            return true;
        }
        let Some((scheme, key)) = header.and_then(|header| header.split_at_checked("bearer ".len())) else {
            return false;
        };
        let offered = digest(key.trim_ascii());
        let from_file = self.from_file.read().unwrap_or_else(PoisonError::into_inner);
        let known = self.from_variable.iter().chain(from_file.iter());
        let found = known.fold(Choice::from(0), |found, key| found | key.ct_eq(&offered));
        scheme.eq_ignore_ascii_case(b"bearer ") && found.into()
    }
}

fn read_file(file: &Path) -> Result<Vec<KeyDigest>, String> {
    let shown = file.display();
    let text = std::fs::read_to_string(file)
        .map_err(|error| format!("cannot read --api-key-file {shown}: {error}"))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let keys: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(digest).collect();
    if keys.is_empty() {
        return Err(format!("--api-key-file {shown} holds no key; write one key a line"));
    }
    Ok(keys)
}

fn digest(key: impl AsRef<[u8]>) -> KeyDigest {
    Sha256::digest(key).into()
}
