//! `gavel ask`, `eval`, `fit`, `pick` and `completions`, against the real server and against stubs.

#[path = "../harness/mod.rs"]
mod harness;

mod ask;
mod batches;
mod eval;
mod exports;
mod files;
mod headed;
mod interruptions;
mod labels;
mod outputs;
mod refitting;
mod resume;
mod sources;
mod stored;
mod streams;
mod stub;
mod tables;
mod workbooks;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use harness::{assert_contains, gavel, repository};

/// A user's folder, with the project's examples in it, and the server that their commands reach.
struct Desk {
    folder: TempDir,
    url: String,
}

/// What a finished command left behind.
#[derive(Debug)]
struct Ran {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Desk {
    fn new(url: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for example in fs::read_dir(repository().join("examples")).unwrap().flatten() {
            fs::copy(example.path(), folder.path().join(example.file_name())).unwrap();
        }
        Self { folder, url }
    }

    /// Arguments are separated by spaces.
    fn command(&self, args: &str) -> Command {
        let mut command = gavel();
        command.args(args.split_whitespace()).env("GAVEL_URL", &self.url).current_dir(&self.folder);
        command.env("XDG_CACHE_HOME", self.folder.path().join("cache")).stdin(Stdio::null());
        command
    }

    fn run(&self, args: &str) -> Ran {
        Ran::of(&mut self.command(args))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let output = command
            .output()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        Self { code: output.status.code(), stdout, stderr }
    }

    /// Asserts success, and gives stdout.
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts a failure with these words on stderr, and gives stdout.
    #[track_caller]
    fn fails_saying(self, words: &str) -> String {
        assert_eq!(self.code, Some(1), "{self:?}");
        assert_contains(&self.stderr, words);
        self.stdout
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn every_command_has_examples_in_its_help() {
    for command in ["", "serve", "status", "restart", "reload", "ask", "eval", "fit", "pick", "completions"] {
        let help = Ran::of(gavel().args(command.split_whitespace()).arg("--help")).ok();
        assert_contains(help.split_once("Examples:").expect(command).1, &format!("gavel {command}"));
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = Ran::of(gavel().args(["completions", "bash"])).ok();
    let complete =
        r#"COMP_WORDS=(gavel eval --aga); COMP_CWORD=2; _gavel gavel --aga eval; echo "$COMPREPLY""#;
    let desk = Desk::new(String::new());
    desk.write("try.bash", script + complete);
    assert_eq!(Ran::of(Command::new("bash").arg("try.bash").current_dir(&desk.folder)).ok(), "--against\n");
}
