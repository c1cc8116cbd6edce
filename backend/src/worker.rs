//! The backend's end of the link, and its job loop.
//!
//! The main thread loads, drives the device and writes every frame. A second thread only reads, and ends
//! the process when the front's end closes, whatever the first is doing.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Result, bail};
use gavel_protocol::link::{self, FatalCause, FromBackend, JobResult, Phase, Progress, ToBackend};

use crate::service::Service;
use crate::{host, progress, startup};

/// The `main` of a backend that does not know its build.
pub fn run() -> ExitCode {
    run_as(None)
}

/// The `main` of `gavel-backend`.
pub fn run_build(build: &str) -> ExitCode {
    run_as(Some(build.into()))
}

fn run_as(build: Option<String>) -> ExitCode {
    let Some(link) = Link::on_stdin() else {
        eprintln!("gavel-backend is started by `gavel serve`; run that instead");
        return ExitCode::from(2);
    };
    host::volunteer_for_the_oom_killer();
    let link = Rc::new(link);
    let Err(error) = serve(&link, build) else { return ExitCode::SUCCESS };
    let message = format!("{error:#}");
    let cause = if is_out_of_memory(&message) { FatalCause::OutOfMemory } else { FatalCause::Other };
    link.send(&FromBackend::Fatal { cause, message });
    ExitCode::FAILURE
}

fn serve(link: &Rc<Link>, build: Option<String>) -> Result<()> {
    let frames = link.read_in_background()?;
    link.send(&FromBackend::Hello { protocol: link::VERSION, build });
    let ToBackend::Start(settings) = frames.recv()?? else {
        bail!("the front's first frame was not `start`")
    };
    let reporter = link.clone();
    progress::report_to(move |progress| reporter.send(&FromBackend::Progress(progress)));
    let (mut service, ready) = startup::start(&settings)?;
    link.send(&FromBackend::Ready(Box::new(ready)));
    progress::enter(Phase::Computing);

    loop {
        let awaited = if service.is_idle() { Some(frames.recv()?) } else { None };
        for frame in awaited.into_iter().chain(frames.try_iter()) {
            handle(link, &mut service, frame?)?;
        }
        if !service.is_idle() {
            let (pass, results) = service.step()?;
            link.send(&FromBackend::Progress(Progress {
                phase: Phase::Computing,
                file: None,
                pass: Some(pass),
            }));
            results.into_iter().for_each(|(id, result)| link.send(&FromBackend::Done { id, result }));
        }
    }
}

fn handle(link: &Link, service: &mut Service, frame: ToBackend) -> Result<()> {
    match frame {
        ToBackend::Job { id, request } => {
            if let Err(error) = service.submit(id, &request) {
                link.send(&FromBackend::Done { id, result: JobResult::Refused(error) });
            }
        }
        ToBackend::Cancel { id } => {
            if service.cancel(id) {
                link.send(&FromBackend::Done { id, result: JobResult::Cancelled {} });
            }
        }
        ToBackend::Ping {} => {
            service.device().ops.device().synchronize()?;
            link.send(&FromBackend::Pong { memory: service.device().memory() });
        }
        ToBackend::Start(_) => bail!("the front sent `start` twice"),
    }
    Ok(())
}

/// candle passes on the system's and the driver's errors as text.
fn is_out_of_memory(message: &str) -> bool {
    ["Cannot allocate memory", "OUT_OF_MEMORY", "ALLOC_FAILED"].iter().any(|sign| message.contains(sign))
}

struct Link(UnixStream);

impl Link {
    fn on_stdin() -> Option<Self> {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().ok()?);
        socket.local_addr().is_ok().then_some(Self(socket))
    }

    fn send(&self, frame: &FromBackend) {
        if (&self.0).write_all(&frame.to_line()).is_err() {
            std::process::exit(0);
        }
    }

    /// The channel holds no more than the front's window of jobs.
    fn read_in_background(&self) -> Result<Receiver<serde_json::Result<ToBackend>>> {
        let (sender, receiver) = mpsc::channel();
        let lines = BufReader::new(self.0.try_clone()?).split(b'\n');
        std::thread::Builder::new().name("link".into()).spawn(move || {
            for line in lines.map_while(Result::ok) {
                let _ = sender.send(serde_json::from_slice(&line));
            }
            std::process::exit(0);
        })?;
        Ok(receiver)
    }
}
