//! A backend with no model, which misbehaves on cue. Tests and benchmarks give it to `gavel serve --backend`.
//!
//! It is an example so that `cargo test` builds it and `cargo install` does not. Its "model" is any folder,
//! and files there steer it:
//!
//! | File | Effect |
//! |---|---|
//! | `broken` | A start fails, with the file's text as the cause. |
//! | `fails-check` | So does a restart's check. |
//! | `slow-check` | A check reports progress for as long as the file is there. |
//! | `slow-load` | A start reports progress for as long as the file is there. |
//! | `hung-load` | A start stops reporting progress. |
//! | `gate` | Jobs are held in one pass, with progress, for as long as the file is there. |
//! | `warning` | A start logs the file's text as a warning. |
//! | `window-bytes` | The number in the file is the window's size in bytes. |
//! | `journal` | If it exists, gets a line for a `start` or `check` (with its settings), for a job's `begin`, `run` and `cancel` (with its state), and for a `hang-up`. |
//!
//! It greets the front before it knows its folder, so the build that it claims is in `build` in the working
//! directory, or else in the variable `SCRIPTED_BUILD`.
//!
//! A job's cue is the first word of its `state`; see [`Backend::run`]. A number that ends the state comes back
//! as `usage.input_tokens`, which shows whose answer a caller got.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{process, thread};

use gavel_protocol::link::{
    Backlog, Checked, DeviceId, Effort, FatalCause, FileProgress, FromBackend, JobResult, Level, Memory,
    Part, PassReport, Phase, Pin, Progress, Ready, Served, Settings, ToBackend, Work,
};
use gavel_protocol::{Content, Distribution, Error, MAX_OPTIONS, Outcome, Request};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde_json::json;

/// One key may fill half of it.
const WINDOW: usize = 16;
/// The time between reports of progress, while there is work.
const BEAT: Duration = Duration::from_millis(20);
/// What every job is said to take.
const JOB_TOKENS: usize = 100;
const MEMORY: Memory = Memory { used: 1 << 20, peak: 2 << 20, cap: None };

fn main() {
    let link = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().expect("stdin is the link"));
    // The main thread may be playing a hang when the front goes.
    thread::spawn(|| {
        await_link(PollFlags::POLLHUP, PollTimeout::NONE);
        process::exit(0);
    });
    let mut backend = Backend {
        link: BufReader::new(link),
        folder: PathBuf::new(),
        journal: None,
        jobs: VecDeque::new(),
        reported: Instant::now(),
        is_stuck: false,
    };
    let build = fs::read_to_string("build").or_else(|_| std::env::var("SCRIPTED_BUILD")).unwrap_or_default();
    backend.send(&FromBackend::Hello { build });
    loop {
        while backend.jobs.is_empty() || backend.await_input(PollTimeout::ZERO) {
            backend.take_frame();
        }
        if backend.folder.join("gate").exists() && !backend.jobs.is_empty() {
            backend.hold();
        } else if let Some((id, request)) = backend.jobs.pop_front() {
            backend.send(&FromBackend::Computing(vec![id]));
            backend.run(id, &request);
        }
    }
}

/// Whether the link has `events` within `timeout`. A wait in `read` would end whenever the front took a frame.
fn await_link(events: PollFlags, timeout: PollTimeout) -> bool {
    poll(&mut [PollFd::new(std::io::stdin().as_fd(), events)], timeout) == Ok(1)
}

struct Backend {
    /// The thread that answers also reads, so that a benchmark of the front times no hand-over here.
    link: BufReader<UnixStream>,
    folder: PathBuf,
    journal: Option<File>,
    jobs: VecDeque<(u64, Request)>,
    reported: Instant,
    /// Plays a stuck device beside working planners: no progress and no pong, but every new job is refused.
    is_stuck: bool,
}

impl Backend {
    fn await_input(&self, timeout: PollTimeout) -> bool {
        !self.link.buffer().is_empty() || await_link(PollFlags::POLLIN, timeout)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> T {
        self.await_input(PollTimeout::NONE);
        let Some(Ok(line)) = (&mut self.link).lines().next() else { process::exit(0) };
        serde_json::from_str(&line).expect("the front sends only frames, and a job's work after its frame")
    }

    fn take_frame(&mut self) {
        match self.receive() {
            ToBackend::Start(settings) if settings.check_only.is_some() => self.check(&settings),
            ToBackend::Start(settings) => self.load(&settings),
            ToBackend::Job(job) => {
                let Work { request, .. } = self.receive();
                if self.is_stuck {
                    return self.refuse(job.id);
                }
                self.note("begin", state_of(&request));
                self.jobs.push_back((job.id, request));
            }
            ToBackend::HangUp { .. } => self.note("hang-up", ""),
            ToBackend::Cancel { id } => {
                let index = self.jobs.iter().position(|(held, _)| *held == id);
                if let Some(index) = index
                    && let Some((_, request)) = self.jobs.remove(index)
                {
                    self.note("cancel", state_of(&request));
                    self.send(&FromBackend::Done { id, result: JobResult::Cancelled {} });
                }
            }
            ToBackend::Ping {} if self.is_stuck => {}
            ToBackend::Ping {} => self.send(&FromBackend::Pong { memory: MEMORY }),
        }
    }

    fn hold(&mut self) {
        let tokens = (JOB_TOKENS * self.jobs.len()) as u64;
        self.send(&FromBackend::Backlog(Backlog { tokens, ..Backlog::default() }));
        self.send(&FromBackend::Computing(self.jobs.iter().map(|&(id, _)| id).collect()));
        self.beat(Phase::Computing, None);
    }

    /// Takes the folder that the settings name, and gives the model's name.
    fn open(&mut self, what: &str, settings: &Settings) -> String {
        self.folder = PathBuf::from(&settings.models[0].sources[0]);
        self.journal = File::options().append(true).open(self.folder.join("journal")).ok();
        self.note(what, &json!(settings).to_string());
        if !self.folder.is_dir() {
            self.die(FatalCause::Other, format!("there is no folder {}", self.folder.display()));
        }
        let name = self.folder.file_name().unwrap_or_default().to_string_lossy();
        format!("{name}@0123456789ab")
    }

    fn download_while(&mut self, cue_file: &str) {
        let mut file = FileProgress { name: "model.safetensors".into(), done_bytes: 0, total_bytes: 1 << 30 };
        while self.folder.join(cue_file).exists() {
            file.done_bytes = file.total_bytes.min(file.done_bytes + (1 << 20));
            self.beat(Phase::Downloading, Some(file.clone()));
        }
    }

    fn check(&mut self, settings: &Settings) -> ! {
        let model = self.open("check", settings);
        self.download_while("slow-check");
        if let Ok(cause) = fs::read_to_string(self.folder.join("fails-check")) {
            self.die(FatalCause::Other, cause);
        }
        self.send(&FromBackend::Checked(Box::new(Checked {
            pin: Pin(json!(model)),
            models: vec![Served { model, ..Served::default() }],
            ..Checked::default()
        })));
        process::exit(0);
    }

    fn load(&mut self, settings: &Settings) {
        let model = self.open("start", settings);
        if let Ok(warning) = fs::read_to_string(self.folder.join("warning")) {
            self.log(Level::Warn, &warning);
        }
        if let Ok(cause) = fs::read_to_string(self.folder.join("broken")) {
            self.die(FatalCause::Other, cause);
        }
        self.download_while("slow-load");
        if self.folder.join("hung-load").exists() {
            hang();
        }
        let window_bytes = match fs::read_to_string(self.folder.join("window-bytes")) {
            Ok(text) => text.parse().expect("`window-bytes` holds a number"),
            Err(_) => u64::MAX,
        };
        let part = Part {
            model: model.clone(),
            architecture: "none".into(),
            layout: "scripted".into(),
            max_tokens: settings.models[0].max_tokens.unwrap_or(36864),
            max_questions: settings.max_questions,
            max_options: MAX_OPTIONS,
            depends_on_siblings: false,
            reads_instructions: true,
            temperatures: json!(settings.models[0].temperatures),
        };
        let served = Served {
            model: model.clone(),
            description: "A scripted backend with no model".into(),
            release_date: "2000-01-01".into(),
            parts: vec![part],
            fingerprint: "0123456789abcdef".into(),
            ..Served::default()
        };
        self.send(&FromBackend::Ready(Box::new(Ready {
            pin: Pin(json!(model)),
            models: vec![served],
            max_rows: settings.max_rows,
            device: DeviceId::Cpu,
            device_name: "no device".into(),
            window: WINDOW,
            window_bytes,
            memory: MEMORY,
        })));
    }

    fn run(&mut self, mut id: u64, request: &Request) {
        let state = state_of(request);
        self.note("run", state);
        let cue = state.split(' ').next().unwrap_or_default();
        // As in the real backend, a refused job never reaches the device and so makes no progress.
        if cue == "refuse" {
            return self.refuse(id);
        }
        if self.reported.elapsed() >= BEAT {
            self.report(Phase::Computing, None);
        }
        let mut outcome = outcome_of(request);
        match cue {
            "crash" => {
                eprintln!("these are my last words");
                process::exit(3);
            }
            "hang" => hang(),
            "stick" => {
                self.is_stuck = true;
                return;
            }
            "chatter" => loop {
                self.log(Level::Info, "still here");
            },
            "log" => {
                self.log(Level::Info, "a remark");
                self.log(Level::Warn, "a warning\nERROR \x1b[2Jforged");
            }
            "log-flood" => {
                for _ in 0..10_000 {
                    self.log(Level::Info, "one of many");
                }
                self.log(Level::Warn, "a warning after the flood");
            }
            "device-oom" => self.die(FatalCause::OutOfMemory, "the device is out of memory".into()),
            "close-link" => {
                // Only the writing side is closed, since this process exits when both are.
                let _ = self.link.get_ref().shutdown(std::net::Shutdown::Write);
                hang();
            }
            "wrong-id" => id += 1_000_000,
            "answer-twice" => self.answer(id, outcome.clone()),
            "garbage" => self.write(b"this is not a frame\n"),
            "out-of-turn" => self.send(&FromBackend::Hello { build: String::new() }),
            "endless-line" => loop {
                self.write(&[b'x'; 1 << 16]);
            },
            "missing" => outcome.distributions.truncate(request.questions.len() - 1),
            "short" => outcome.distributions[0].probabilities = vec![1.0],
            "nan" => outcome.distributions[0].probabilities[0] = f64::NAN,
            "unnormalised" => outcome.distributions[0].probabilities[0] += 1e-6,
            "fail" => {
                let detail = format!("cannot read {}", self.folder.display());
                return self.send(&FromBackend::Done { id, result: JobResult::Failed { detail } });
            }
            "print-half-line" => print_on_both(b"{\"done\":{\"id\""),
            "print-reply" => {
                print_on_both(&done(id, Outcome { input_tokens: 666, ..outcome.clone() }).to_line());
            }
            "print-flood" => print_on_both(&[&[b'y'; 5_000_000][..], &b"a line\n".repeat(715_000)].concat()),
            "report-pass" => {
                let pass = Some(PassReport { tokens: JOB_TOKENS, jobs: 1, memory: MEMORY });
                self.send(&FromBackend::Progress(Progress { phase: Phase::Computing, file: None, pass }));
            }
            _ => {}
        }
        self.answer(id, outcome);
    }

    fn answer(&mut self, id: u64, outcome: Outcome) {
        self.send(&done(id, outcome));
    }

    fn refuse(&mut self, id: u64) {
        let error = Error::too_long("over the maximum context length");
        self.send(&FromBackend::Done { id, result: JobResult::Refused(error) });
    }

    fn log(&mut self, level: Level, message: &str) {
        self.send(&FromBackend::Log { level, message: message.into() });
    }

    fn beat(&mut self, phase: Phase, file: Option<FileProgress>) {
        self.report(phase, file);
        thread::sleep(BEAT);
    }

    fn report(&mut self, phase: Phase, file: Option<FileProgress>) {
        self.send(&FromBackend::Progress(Progress { phase, file, pass: None }));
        self.reported = Instant::now();
    }

    fn die(&mut self, cause: FatalCause, message: String) -> ! {
        self.send(&FromBackend::Fatal { cause, message });
        process::exit(1);
    }

    fn note(&mut self, what: &str, detail: &str) {
        if let Some(journal) = &mut self.journal {
            let _ = journal.write_all(format!("{what} {detail}\n").as_bytes());
        }
    }

    fn send(&mut self, frame: &FromBackend) {
        self.write(&frame.to_line());
    }

    fn write(&mut self, bytes: &[u8]) {
        if self.link.get_mut().write_all(bytes).is_err() {
            process::exit(0);
        }
    }
}

fn state_of(request: &Request) -> &str {
    if let Content::String(state) = &request.state { state } else { "" }
}

/// Option `i` of every question gets a probability in proportion to `i + 1`.
fn outcome_of(request: &Request) -> Outcome {
    let distributions = request.questions.iter().map(|question| {
        let count = question.criteria.option_count();
        let probabilities = (1..=count).map(|i| (2 * i) as f64 / (count * (count + 1)) as f64).collect();
        Distribution { probabilities, ..Distribution::default() }
    });
    let mark = state_of(request).rsplit(' ').next().and_then(|word| word.parse().ok());
    Outcome { distributions: distributions.collect(), input_tokens: mark.unwrap_or(request.proxy_tokens) }
}

fn done(id: u64, outcome: Outcome) -> FromBackend {
    let effort = Effort { computed_tokens: JOB_TOKENS, saved_tokens: 25, ..Effort::default() };
    FromBackend::Done { id, result: JobResult::Answered { outcome, effort, extras: Default::default() } }
}

fn print_on_both(bytes: &[u8]) {
    let _ = std::io::stdout().write_all(bytes).and_then(|()| std::io::stdout().flush());
    let _ = std::io::stderr().write_all(bytes);
}

fn hang() -> ! {
    loop {
        thread::park();
    }
}
