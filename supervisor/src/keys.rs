//! The bearer keys and their names. Only digests of the keys are kept, which makes every comparison the same
//! length.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use gavel_protocol::link::Owner;
use gavel_protocol::{Code, Error, KeyLine, key_lines};
use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use crate::config::Access;

/// The name of every caller of a server that has no key.
const ANONYMOUS: &str = "anonymous";
/// The name of a key that was given none.
const UNNAMED: &str = "unnamed";
/// The name of a key whose own name cannot be shown.
const WITHHELD: &str = "withheld";
/// A name is a label in the metrics, and must stay short.
const MAX_NAME_CHARS: usize = 64;

/// The keys that are accepted now. With none, everyone is.
pub(crate) struct Keys(RwLock<Accepted>);

struct Accepted {
    callers: Vec<Caller>,
    no_auth: bool,
}

/// Who sent a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Caller {
    pub owner: Owner,
    /// Short and on one line, so it is fit for a log or a label.
    pub name: Arc<str>,
    is_operator: bool,
}

/// Whose usage a caller may see.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    Everything,
    /// Only that of the keys with this name.
    Key(&'a str),
}

impl Keys {
    /// Reads the keys that `access` names. `address` is where the server listens.
    pub fn load(access: &Access, address: SocketAddr) -> Result<Self> {
        // Compose and Kubernetes pass an unset variable as an empty one.
        let variable = access.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let mut callers = match &access.api_key_file {
            Some(file) => read_file(file, variable, &access.operators)?,
            None => Vec::new(),
        };
        // The first match wins, so a key that is also in the file has its name from there.
        callers.extend(variable.map(|key| Caller {
            owner: digest(key),
            name: UNNAMED.into(),
            is_operator: true,
        }));
        ensure!(
            address.ip().to_canonical().is_loopback() || !callers.is_empty() || access.no_auth,
            "--host {} can be reached from other machines; set GAVEL_API_KEY or --api-key-file, or pass \
             --no-auth if something else guards it",
            address.ip()
        );
        Ok(Self(RwLock::new(Accepted { callers, no_auth: access.no_auth })))
    }

    /// Accepts `new` from now on. A slip in a file must not open the server, so it refuses to go from keys to none.
    pub fn replace(&self, new: Self) -> Result<()> {
        ensure!(
            new.are_required() || !self.are_required(),
            "no key is configured any more; to serve without keys, stop the server and start it again"
        );
        *self.0.write() = new.0.into_inner();
        Ok(())
    }

    pub fn are_required(&self) -> bool {
        self.count() > 0
    }

    /// Whether nothing but listening on loopback keeps strangers out.
    pub fn rely_on_loopback(&self) -> bool {
        !self.are_required() && !self.0.read().no_auth
    }

    pub fn count(&self) -> usize {
        self.0.read().callers.len()
    }

    /// Gives the caller with this `Authorization` header, or why it may not pass.
    pub fn identify(&self, header: Option<&[u8]>) -> Result<Caller, Error> {
        self.find(header).ok_or_else(|| {
            let problem = if header.is_some() { "the key is not valid" } else { "this server needs a key" };
            Error::new(Code::Unauthorized, format!("{problem}; send `Authorization: Bearer KEY`"))
        })
    }

    fn find(&self, header: Option<&[u8]>) -> Option<Caller> {
        let callers = &self.0.read().callers;
        if callers.is_empty() {
            return Some(Caller { owner: Owner::default(), name: ANONYMOUS.into(), is_operator: true });
        }
        let (scheme, offered) = header?.split_at_checked("bearer ".len())?;
        if !scheme.eq_ignore_ascii_case(b"bearer ") {
            return None;
        }
        let offered = digest(offered.trim_ascii());
        // Every key is compared, so the time taken does not tell which one matched.
        let mut found = u64::MAX;
        for (index, caller) in callers.iter().enumerate().rev() {
            found.conditional_assign(&(index as u64), caller.owner.ct_eq(&offered));
        }
        callers.get(usize::try_from(found).ok()?).cloned()
    }
}

impl Caller {
    pub fn scope(&self) -> Scope<'_> {
        if self.is_operator { Scope::Everything } else { Scope::Key(&self.name) }
    }
}

fn read_file(file: &Path, from_variable: Option<&str>, operators: &[String]) -> Result<Vec<Caller>> {
    let shown = file.display();
    let text =
        std::fs::read_to_string(file).with_context(|| format!("cannot read --api-key-file {shown}"))?;
    let lines: Vec<_> = key_lines(&text).collect();
    ensure!(!lines.is_empty(), "--api-key-file {shown} holds no key; write one key a line");
    let secrets: HashSet<_> = lines.iter().map(|line| line.key).chain(from_variable).map(digest).collect();

    let mut callers = Vec::new();
    for KeyLine { number, key, mut name } in lines {
        let is_operator =
            name.is_empty() || operators.iter().any(|operator| showable(operator) == showable(name));
        if quotes_a_key(name, &secrets) {
            tracing::warn!(line = number, "a name in --api-key-file holds a key, so the name is not shown");
            name = WITHHELD;
        }
        callers.push(Caller { owner: digest(key), name: showable(name).into(), is_operator });
    }
    Ok(callers)
}

/// A name such as `replaces OLD-KEY` would put that key in the log.
fn quotes_a_key(name: &str, secrets: &HashSet<Owner>) -> bool {
    let mut words = name.split(|c: char| c.is_whitespace() || "()[]<>\"'`,;:".contains(c));
    words.any(|word| secrets.contains(&digest(word)) || secrets.contains(&digest(word.trim_end_matches('.'))))
}

fn showable(name: &str) -> String {
    let name = name.replace(char::is_control, " ");
    let words: Vec<_> = name.split_whitespace().collect();
    if words.is_empty() {
        return UNNAMED.into();
    }
    words.join(" ").chars().take(MAX_NAME_CHARS).collect()
}

fn digest(key: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(key).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn callers<const N: usize>(file: &str, offered: [&str; N]) -> [Option<Caller>; N] {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&path, file).unwrap();
        let access = Access {
            api_key: Some("from-variable".into()),
            api_key_file: Some(path.to_path_buf()),
            ..Access::default()
        };
        let keys = Keys::load(&access, ([127, 0, 0, 1], 0).into()).unwrap();
        offered.map(|key| keys.find(Some(format!("Bearer {key}").as_bytes())))
    }

    fn name_on(line: &str) -> String {
        let [caller] = callers(&format!("old-key\n{line}"), ["k1"]);
        caller.unwrap().name.to_string()
    }

    #[test]
    fn a_name_is_no_part_of_a_key_and_keys_that_share_one_are_two_owners() {
        let [key, line, other, name] =
            callers("k1 # support\nk2\t#support", ["k1", "k1 # support", "k2", "support"]);
        assert_eq!([line, name], [None, None]);
        let [key, other] = [key, other].map(Option::unwrap);
        assert_eq!(key.name, other.name);
        assert_ne!(key.owner, other.owner);
    }

    #[test]
    fn a_mark_inside_a_key_is_part_of_it() {
        let [whole, part] = callers("k#1 # team #2", ["k#1", "k"]);
        assert_eq!(&*whole.unwrap().name, "team #2");
        assert_eq!(part, None);
    }

    #[test]
    fn a_name_is_short_on_one_line_and_free_of_keys() {
        assert_eq!(name_on("k1 #  fraud\t\u{1b}\rteam"), "fraud team");
        assert_eq!(name_on(&format!("k1 # {}", "é".repeat(1000))), "é".repeat(MAX_NAME_CHARS));
        for line in ["k1", "k1 #"] {
            assert_eq!(name_on(line), UNNAMED, "{line}");
        }
        for line in ["k1 # k1", "k1 # (was old-key)", "k1 # replaces from-variable."] {
            assert_eq!(name_on(line), WITHHELD, "{line}");
        }
    }

    #[test]
    fn a_key_whose_name_is_withheld_or_imitates_none_is_no_operator() {
        let callers = callers("k1\nk2 # was k1\nk3 # unnamed", ["k1", "k2", "k3"]);
        assert_eq!(callers.map(|caller| caller.unwrap().is_operator), [true, false, false]);
    }
}
