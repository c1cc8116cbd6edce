//! The one place that decides whether a command may replace a file, and that replaces it in one step.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::sheet::Sink;

/// What any program asks for when it creates a file. The umask then takes its share.
const NEW_FILE_MODE: u32 = 0o666;
const GROUP_BITS: u32 = 0o070;

/// A file that a command has been allowed to write.
pub struct Destination {
    /// As messages give it.
    name: String,
    /// Links are resolved, so that a link stays one and its target is replaced.
    path: PathBuf,
    /// The digest of what the file held when it was claimed, if it held anything.
    found: Option<String>,
    overwrite: bool,
}

/// A file's next contents. It has no name until it is whole, so an interruption leaves nothing behind.
pub struct Draft {
    file: BufWriter<File>,
    hasher: Sha256,
}

impl Destination {
    /// Checks that `path` is a place for a result, and notes what it holds. Nothing is written yet.
    pub fn new(flag: &str, path: &Path, inputs: &[&Path], overwrite: bool) -> Result<Self> {
        let name = path.display().to_string();
        let cannot_write = || format!("cannot write {name}");
        let existing = if_present(path.metadata()).with_context(cannot_write)?;
        let is_file = path != Path::new("-") && existing.as_ref().is_none_or(Metadata::is_file);
        ensure!(is_file, "{flag} needs a file, and {name} is not one");
        let is_input = inputs.iter().any(|input| is_same_file(path, input));
        ensure!(!is_input, "{name} is an input of this command; write the results to another file");
        let path = resolve(path).with_context(cannot_write)?;
        let found = digest_of(&path).with_context(|| format!("cannot read {name}"))?;
        let destination = Self { name, path, found, overwrite };
        // A folder that cannot be written should be known before a long run, not after it.
        destination.draft()?;
        Ok(destination)
    }

    /// Fails if the file holds something, unless it is the command's own or `--overwrite` was given.
    ///
    /// `otherwise` says what is wrong with a file that is not its own, such as `is not a fitted file`.
    pub fn ensure_replaceable(&self, is_own: bool, otherwise: &str) -> Result<()> {
        let is_free = self.found.is_none() || is_own || self.overwrite;
        ensure!(is_free, "{} exists and {otherwise}; --overwrite replaces it", self.name);
        Ok(())
    }

    /// The digest of what the file held when the command began.
    pub fn digest(&self) -> Option<&str> {
        self.found.as_deref()
    }

    /// Reads the file, if it holds text.
    pub fn read(&self) -> Option<String> {
        fs::read_to_string(&self.path).ok()
    }

    /// The file itself, whatever name it was given by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn sink(&self) -> Result<Sink> {
        Ok(Sink::of_draft(self.draft()?, &self.name))
    }

    fn draft(&self) -> Result<Draft> {
        let file = tempfile::tempfile_in(self.folder()).with_context(|| self.cannot_write())?;
        Ok(Draft { file: BufWriter::new(file), hasher: Sha256::new() })
    }

    pub fn draft_of(&self, text: &str) -> Result<Draft> {
        let mut draft = self.draft()?;
        draft.write_all(text.as_bytes()).with_context(|| self.cannot_write())?;
        Ok(draft)
    }

    /// Puts the draft in the file's place, unless the file has changed since the command began.
    ///
    /// `loss` says how the draft is worse than an earlier result, if it is. Replacing one then takes `--overwrite`.
    pub fn replace(&self, draft: Draft, loss: Option<&str>) -> Result<()> {
        self.replace_keeping(draft, loss, None)
    }

    /// The same, but what the file held is first copied to `backup`.
    pub fn replace_keeping(&self, draft: Draft, loss: Option<&str>, backup: Option<&Self>) -> Result<()> {
        // The same result again must not push the earlier one out of the backup.
        if self.ensure_unchanged()? == Some(draft.digest()) {
            return Ok(());
        }
        if let Some(loss) = loss.filter(|_| self.found.is_some() && !self.overwrite) {
            bail!("{} stays as it was, because {loss}; --overwrite replaces it", self.name);
        }
        let existing = if_present(self.path.metadata()).with_context(|| self.cannot_write())?;
        if let Some(backup) = backup.filter(|_| existing.is_some()) {
            backup.ensure_unchanged()?;
            let copied = File::open(&self.path).and_then(|file| backup.install(file, existing.as_ref()));
            copied.with_context(|| backup.cannot_write())?;
        }
        let installed = draft.into_file().and_then(|file| self.install(file, existing.as_ref()));
        installed.with_context(|| self.cannot_write())
    }

    /// Fails if someone has written the file meanwhile, and otherwise gives its digest.
    ///
    /// `--overwrite` was about what the file held at the start, so it is no excuse here.
    fn ensure_unchanged(&self) -> Result<Option<String>> {
        let present = digest_of(&self.path).with_context(|| format!("cannot read {}", self.name))?;
        ensure!(
            present.is_none() || present == self.found,
            "{} changed while this command ran, so it was not replaced; move it away, or give --overwrite \
             next time",
            self.name
        );
        Ok(present)
    }

    /// Renames a whole copy of `contents` onto the file, with the owner and permissions of `like`.
    fn install(&self, mut contents: File, like: Option<&Metadata>) -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        if like.is_none() {
            builder.permissions(Permissions::from_mode(NEW_FILE_MODE));
        }
        let mut copy = builder.prefix(".gavel-").tempfile_in(self.folder())?;
        io::copy(&mut contents, copy.as_file_mut())?;
        if let Some(like) = like {
            // Only root may give a file away, and anyone else may keep only a group of their own.
            let keeps_group = fchown(&copy, Some(like.uid()), Some(like.gid()))
                .or_else(|_| fchown(&copy, None, Some(like.gid())))
                .is_ok();
            let mode = if keeps_group { like.mode() } else { like.mode() & !GROUP_BITS };
            copy.as_file().set_permissions(Permissions::from_mode(mode))?;
        }
        // Without this, a power cut could leave the new name on an empty file.
        copy.as_file().sync_all()?;
        copy.persist(&self.path)?;
        Ok(())
    }

    fn folder(&self) -> &Path {
        self.path.parent().expect("a resolved path has a folder")
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.name)
    }
}

impl Draft {
    /// The SHA-256 of all that has been written, in hex.
    pub fn digest(&self) -> String {
        hex::encode(self.hasher.clone().finalize())
    }

    fn into_file(self) -> io::Result<File> {
        let mut file = self.file.into_inner()?;
        file.rewind()?;
        Ok(file)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Whether two names lead to one existing file, by any kind of link. `-` is standard input.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| {
        let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        path.metadata().ok().map(|file| (file.dev(), file.ino()))
    };
    identity(a).is_some_and(|a| identity(b) == Some(a))
}

/// Follows links, even to a file that does not exist yet. The caller has already ruled out a loop of them.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    while let Ok(target) = fs::read_link(&path) {
        path.pop();
        path.push(target);
    }
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::IsADirectory)?;
    Ok(folder.canonicalize()?.join(name))
}

/// Gives a file's SHA-256, or `None` if it is missing or empty and so has nothing to lose.
fn digest_of(path: &Path) -> io::Result<Option<String>> {
    let Some(file) = if_present(File::open(path))? else { return Ok(None) };
    let mut reader = BufReader::new(file);
    let mut hasher = None;
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hasher.get_or_insert_with(Sha256::new).update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
    Ok(hasher.map(|hasher| hex::encode(hasher.finalize())))
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
