//! The backend's threads, and its end of the link.
//!
//! ```text
//! link ─▶ inbox ─▶ planners ─▶ device ─▶ outbox ─▶ link
//! ```
//!
//! The main thread loads the models and then drives the device. It never touches the socket or a tokenizer.

mod advice;
mod announcer;
mod compute;
mod inbox;
mod outbox;
mod pulse;

use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use gavel_protocol::link::{Checked, DeviceId, FromBackend, Phase};

use crate::device::{Options, Profile};
use crate::host;
use crate::planner::Pool;
use crate::report::Reporter;
use crate::start::{Started, check, start};
use announcer::Announcer;
use compute::DeviceLoop;
use inbox::Inbox;
use outbox::{Outbox, Writer};
use pulse::Activity;

/// The link's threads call nothing deep, and every stack counts against a memory cap.
const LINK_STACK_BYTES: usize = 256 << 10;

/// The `main` of `gavel-backend`. The front refuses a `build` other than its own.
pub fn run(build: &str) -> ExitCode {
    let Some(socket) = socket_on_stdin() else {
        eprintln!("gavel-backend is started by `gavel serve`; run that instead");
        return ExitCode::from(2);
    };
    host::volunteer_for_the_oom_killer();
    let socket = Arc::new(socket);
    let (outbox, messages) = Outbox::new();
    let reporter = Arc::new(Reporter::new({
        let outbox = outbox.clone();
        move |frame| outbox.send(frame)
    }));
    let activity = Activity::new(reporter.progress.clone());
    let writer = Arc::new(Writer::new(socket.clone()));
    let writing =
        match outbox::write_in_background(writer.clone(), messages, activity.clone(), reporter.clone()) {
            Ok(writing) => writing,
            Err(error) => {
                eprintln!("gavel-backend cannot start a thread: {error}");
                return ExitCode::FAILURE;
            }
        };

    outbox.send(FromBackend::Hello { build: build.into() });
    let mut is_on_gpu = false;
    let (last_frame, code) = match serve(socket, writer, &outbox, &activity, &reporter, &mut is_on_gpu) {
        Ok(checked) => (FromBackend::Checked(Box::new(checked)), 0),
        Err(error) => (advice::last_frame(&error, is_on_gpu), 1),
    };
    outbox.send(last_frame);
    let _ = writing.join();
    exit_at_once(code)
}

/// Skips the libraries' exit handlers. A GPU driver's wait for the device, which after a fault may never answer.
#[allow(unsafe_code)]
fn exit_at_once(code: i32) -> ! {
    // SAFETY: it only ends the process.
    unsafe { nix::libc::_exit(code) }
}

/// Returns only after a check, or on a fault. When the link closes, the inbox ends the process.
fn serve(
    socket: Arc<UnixStream>,
    writer: Arc<Writer>,
    outbox: &Outbox,
    activity: &Activity,
    reporter: &Reporter,
    is_on_gpu: &mut bool,
) -> Result<Checked> {
    let (orders, order_queue) = compute::Orders::new(activity.clone());
    let inbox = Inbox::read_in_background(socket, orders.clone())?;
    let settings = inbox.settings()?;
    *is_on_gpu = Profile::of(&Options::of(&settings)).id != DeviceId::Cpu;
    if settings.check_only.is_some() {
        return check(&settings, reporter);
    }
    let Started { device, plan, engine, planner, ready } = start(&settings, reporter)?;

    let models = planner.models_by_part();
    let announcer = Arc::new(Announcer::new(writer.clone(), activity.clone()));
    let for_planners = announcer.clone();
    let planners = Pool::start(
        plan.planning,
        activity.planners.clone(),
        move |job, line, memory, after_row| {
            for_planners.planning(job, || planner.plan_line(job.owner, line, memory, after_row))
        },
        orders.deliverer(outbox.clone()),
    )?;
    inbox.open(planners);
    outbox.send(FromBackend::Ready(Box::new(ready)));
    reporter.enter(Phase::Computing);
    // The fault must reach the front before anything more is asked of the device, even to free its memory.
    let device = ManuallyDrop::new(device);
    let Err(error) = ManuallyDrop::new(DeviceLoop {
        device: &device,
        models,
        engine: engine.for_tickets(),
        announcer: &announcer,
        outbox,
        writer: &writer,
        activity,
        measured: None,
        has_reported_overflow: false,
    })
    .run(&order_queue);
    Err(error)
}

fn socket_on_stdin() -> Option<UnixStream> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().ok()?);
    socket.local_addr().is_ok().then_some(socket)
}
