//! However a command is interrupted, running it again gives what an undisturbed run gives on the present server.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use walkdir::WalkDir;

use crate::Desk;
use crate::harness::wait_for;
use crate::headed::{ASK, EVAL, FIT, Headed, ROWS, rows};

/// More than `ask` and `eval` send. `fit` goes on to its examples of junk, and then to a sample.
const MOST_REQUESTS: usize = 1 + ROWS + 4;
const LATE_REQUESTS: std::ops::Range<usize> = 115..128;
/// About the length of a whole resume file.
const MOST_BYTES: usize = 3000;
/// Files of the user's whose names a command might take for its own.
const NEIGHBOURS: [&str; 5] = ["out.csv.new", "out.json.new", "out.fitted.new", "out.tmp", "out.resume"];

/// The text of each file in a folder, by name.
type Files = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug)]
enum Interruption {
    /// The process is killed after this many requests.
    Kill(usize),
    /// The server fails for good after this many requests.
    Outage(usize),
    /// The server gets another head after this many requests.
    Swap(usize),
    /// The process is killed as it writes this byte of any file.
    MidWrite(usize),
    /// The process is killed when its outputs are in place, and before it has removed its resume file.
    LastMoment,
}

#[derive(Clone, Debug)]
struct Job {
    args: String,
    /// Whether outputs of an earlier run, on fewer rows, are there to be replaced.
    replaces: bool,
}

fn interruption() -> impl Strategy<Value = Interruption> {
    prop_oneof![
        2 => (0..MOST_REQUESTS).prop_map(Interruption::Kill),
        1 => (0..MOST_REQUESTS).prop_map(Interruption::Outage),
        1 => (0..MOST_REQUESTS).prop_map(Interruption::Swap),
        1 => LATE_REQUESTS.prop_map(Interruption::Kill),
        2 => (0..MOST_BYTES).prop_map(Interruption::MidWrite),
        1 => Just(Interruption::LastMoment),
    ]
}

fn job() -> impl Strategy<Value = Job> {
    let commands = vec![
        format!("{ASK} -o out.csv"),
        format!("{EVAL} --save out.json --wrong out.csv"),
        format!("{EVAL} --wrong out.csv"),
        format!("{FIT} -o out.fitted"),
    ];
    (prop::sample::select(commands), 1..=4, any::<bool>()).prop_map(|(command, workers, replaces)| {
        let needs_overwrite = replaces && !command.starts_with("fit");
        Job {
            args: format!("{command} -j {workers} {}", if needs_overwrite { "--overwrite" } else { "" }),
            replaces,
        }
    })
}

impl Job {
    /// Starts a server, and fills its desk as the user has it before the run.
    fn prepare(&self) -> Headed {
        let server = Headed::new();
        let desk = &server.stub.desk;
        for name in NEIGHBOURS {
            desk.write(name, "the user's");
        }
        if self.replaces {
            desk.write("rows.csv", rows(ROWS - 2));
            desk.run(&self.args).ok();
            desk.write("rows.csv", rows(ROWS));
        }
        server
    }

    fn undisturbed(&self, head: u32) -> Files {
        let server = self.prepare();
        server.set(|state| state.head = head);
        server.stub.desk.run(&self.args).ok();
        files(&server.stub.desk)
    }

    /// Runs the command under an interruption, and gives whether it came to its end all the same.
    fn interrupt(&self, server: &Headed, step: usize, interruption: Interruption) -> bool {
        let desk = &server.stub.desk;
        let mut command = desk.command(&self.args);
        // A killed run's last requests may arrive late, and must not set off this run's interruption.
        let key = format!("key-of-step-{step}");
        command.env("GAVEL_API_KEY", &key);
        server.set(|state| state.watched_key = key);
        let process = Arc::new(Mutex::new(None::<Child>));
        // A second name for the resume file keeps all that is written to it, up to its removal.
        let spare = desk.path("spare");
        let spared = Arc::new(Mutex::new(None));
        match interruption {
            Interruption::Kill(requests) => {
                let process = process.clone();
                server.after(requests, move |_| process.lock().unwrap().as_mut().unwrap().kill().unwrap());
            }
            Interruption::Outage(requests) => server.after(requests, |state| state.is_down = true),
            Interruption::Swap(requests) => server.after(requests, |state| state.head += 1),
            Interruption::MidWrite(bytes) => command = with_file_size_limit(&command, bytes),
            Interruption::LastMoment => {
                let (folder, spare, spared) = (desk.path(""), spare.clone(), spared.clone());
                server.after(0, move |_| {
                    let resume_file = resume_files(folder).pop().unwrap();
                    fs::hard_link(&resume_file, spare).unwrap();
                    *spared.lock().unwrap() = Some(resume_file);
                });
            }
        }
        {
            // The lock is taken first, so that the kill waits until there is a process.
            let mut process = process.lock().unwrap();
            *process = Some(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        }
        let status = wait_for("the command to end", || process.lock().unwrap().as_mut()?.try_wait().unwrap());
        server.recover();
        let Some(resume_file) = spared.lock().unwrap().take() else { return status.success() };
        fs::rename(spare, resume_file).unwrap();
        false
    }
}

fn with_file_size_limit(command: &Command, bytes: usize) -> Command {
    let mut limited = Command::new("prlimit");
    limited
        .args(["--core=0", &format!("--fsize={bytes}")])
        .arg(command.get_program())
        .args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => limited.env(name, value),
            None => limited.env_remove(name),
        };
    }
    limited.current_dir(command.get_current_dir().unwrap());
    limited
}

fn resume_files(folder: PathBuf) -> Vec<PathBuf> {
    let paths = WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    paths
        .filter(|path| path.extension().is_some_and(|end| end == "resume") && !path.ends_with("out.resume"))
        .collect()
}

/// Reads every file but the resume files, without the lines about latency, which differ in every run.
fn files(desk: &Desk) -> Files {
    let resume_files = resume_files(desk.path(""));
    let paths = WalkDir::new(desk.path("")).into_iter().map(|entry| entry.unwrap().into_path());
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let steady = text.split_inclusive('\n').filter(|line| !line.contains("latency")).collect();
        (path.file_name().unwrap().to_str().unwrap().into(), steady)
    };
    paths.filter(|path| path.is_file() && !resume_files.contains(path)).map(read).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(22),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_same_command_again_gives_an_undisturbed_result_and_changes_no_file_of_the_users(
        job in job(),
        steps in prop::collection::vec((interruption(), any::<bool>()), 1..=3),
    ) {
        let server = job.prepare();
        let desk = &server.stub.desk;
        let before = files(desk);
        let mut snapshots = Vec::new();
        let mut is_finished = false;
        for (step, (interruption, swaps_head)) in steps.into_iter().enumerate() {
            is_finished = job.interrupt(&server, step, interruption);
            if is_finished {
                break;
            }
            snapshots.push(files(desk));
            if swaps_head {
                server.swap_head();
            }
        }
        if !is_finished {
            desk.run(&job.args).ok();
        }
        prop_assert_eq!(resume_files(desk.path("")), Vec::<PathBuf>::new());

        // At no time is a file missing, half written, or anything but what it was or a whole result.
        let mut results = Vec::from_iter((0..=server.head()).map(|head| job.undisturbed(head)));
        let mut now = files(desk);
        for snapshot in snapshots.iter().chain([&now]) {
            prop_assert!(before.keys().all(|name| snapshot.contains_key(name)));
            for (name, text) in snapshot {
                let is_in = |files: &Files, name: &str| files.get(name) == Some(text);
                let is_whole = |result| is_in(result, name) || is_in(result, name.trim_end_matches(".previous"));
                prop_assert!(is_in(&before, name) || results.iter().any(is_whole), "{name}: {text}");
            }
        }
        // A fit that was interrupted at the last moment has replaced a head once more than an undisturbed one.
        let mut expected = results.pop().unwrap();
        let had_previous = expected.remove("out.fitted.previous").is_some();
        prop_assert!(now.remove("out.fitted.previous").is_some() || !had_previous);
        prop_assert_eq!(now, expected);
    }
}
