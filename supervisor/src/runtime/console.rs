//! What a person watching a start sees: its phases, a bar for each file, and then how to call the server.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use gavel_protocol::link::{FileProgress, Phase, Progress, Ready};
use indicatif::{ProgressBar, ProgressStyle};

/// The time between the log lines that stand in for a bar when stderr is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left";
const EXAMPLE: &str = concat!(
    r#"{"state": "A parcel arrived late.", "questions": {"route": {"type": "choice", "#,
    r#""instructions": "Which team?", "criteria": {"delivery": "Delivery", "billing": "Billing"}}}}"#
);

#[derive(Default)]
pub(crate) struct Console {
    url: String,
    needs_key: bool,
    announced: bool,
    phase: Option<Phase>,
    transfer: Option<Transfer>,
}

struct Transfer {
    name: String,
    /// It is hidden where stderr is not a terminal.
    bar: ProgressBar,
    logged: Instant,
}

impl Console {
    pub fn new(url: String, needs_key: bool) -> Self {
        Self { url, needs_key, announced: false, phase: None, transfer: None }
    }

    pub fn show(&mut self, progress: &Progress) {
        let doing = match progress.phase {
            Phase::Compiling => "opening the GPU, whose driver may first compile the kernels",
            Phase::Resolving => "finding the model",
            Phase::Downloading => "downloading",
            Phase::Verifying => "verifying",
            Phase::Loading => "loading",
            Phase::WarmingUp => "warming up",
            Phase::Computing => return,
        };
        if self.phase != Some(progress.phase) {
            self.clear();
            self.phase = Some(progress.phase);
            // A bar says the same, and a log line would tear it.
            if progress.file.is_none() || !std::io::stderr().is_terminal() {
                tracing::info!("{doing}");
            }
        }
        if let Some(file) = &progress.file {
            self.show_file(doing, file);
        }
    }

    pub fn clear(&mut self) {
        self.phase = None;
        self.transfer = None;
    }

    pub fn announce(&mut self, ready: &Ready, pid: u32, took: Duration) {
        self.clear();
        let seconds = took.as_millis() as f64 / 1e3;
        tracing::info!(
            model = ready.main().model,
            device = ready.device_name,
            pid,
            seconds,
            "the backend is ready"
        );
        if !self.announced {
            self.announced = true;
            let Self { url, needs_key, .. } = self;
            let key = if *needs_key { r#" -H "Authorization: Bearer $GAVEL_API_KEY""# } else { "" };
            // A closed stdout is no reason to stop serving.
            let _ = writeln!(
                std::io::stdout(),
                "Gavel is serving {} at {url}\n\n  curl {url}/v1/systemone{key} -d '{EXAMPLE}'\n",
                ready.main().model
            );
        }
    }

    fn show_file(&mut self, doing: &str, file: &FileProgress) {
        self.transfer.take_if(|transfer| transfer.name != file.name);
        let transfer = self.transfer.get_or_insert_with(|| Transfer::new(doing, file));
        transfer.bar.set_length(file.total_bytes);
        transfer.bar.set_position(file.done_bytes);
        if transfer.bar.is_hidden() && transfer.logged.elapsed() >= LOG_INTERVAL {
            transfer.logged = Instant::now();
            let done = ByteSize(file.done_bytes);
            let total = ByteSize(file.total_bytes);
            tracing::info!(file = file.name, %done, %total, "{doing}");
        }
    }
}

impl Transfer {
    fn new(doing: &str, file: &FileProgress) -> Self {
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::new(file.total_bytes).with_style(style).with_position(file.done_bytes);
        // A resumed download's first bytes took no time, and would flatter the rate.
        bar.reset_eta();
        bar.set_message(format!("{doing} {}", file.name));
        Self { name: file.name.clone(), bar, logged: Instant::now() }
    }
}
