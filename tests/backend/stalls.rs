//! Only the device's finished work shows that a busy backend is alive.

use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::harness::process::{freeze, signal};
use crate::harness::{Call, Server, about, example};
use crate::{changed_fixture, passes};

const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const STALL_FLAG: &str = "--stall-timeout 2s";

/// A Llama of zeros whose passes are long. Its weights are a hole in a sparse file.
fn slow_model() -> TempDir {
    const HIDDEN: usize = 256;
    const INNER: usize = 16_384;
    const LAYERS: usize = 16;
    let settings = json!({
        "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "vocab_size": 2048,
        "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": HIDDEN / 4, "tie_word_embeddings": true,
    });
    let folder = changed_fixture("llama3", "config.json", settings);
    let mut shapes = vec![("embed_tokens".to_owned(), vec![2048, HIDDEN]), ("norm".to_owned(), vec![HIDDEN])];
    for layer in 0..LAYERS {
        let mut add =
            |name: &str, shape: &[usize]| shapes.push((format!("layers.{layer}.{name}"), shape.to_vec()));
        for projection in ["q", "k", "v", "o"] {
            add(&format!("self_attn.{projection}_proj"), &[HIDDEN, HIDDEN]);
        }
        add("mlp.gate_proj", &[INNER, HIDDEN]);
        add("mlp.up_proj", &[INNER, HIDDEN]);
        add("mlp.down_proj", &[HIDDEN, INNER]);
        add("input_layernorm", &[HIDDEN]);
        add("post_attention_layernorm", &[HIDDEN]);
    }
    let mut header = Map::new();
    let mut offset = 0;
    for (name, shape) in shapes {
        let end = offset + 2 * shape.iter().product::<usize>();
        header.insert(
            format!("model.{name}.weight"),
            json!({"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}),
        );
        offset = end;
    }
    let header = serde_json::to_vec(&header).unwrap();
    let path = folder.path().join("model.safetensors");
    fs::remove_file(&path).unwrap();
    let mut file = File::create(path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
    file.set_len((8 + header.len() + offset) as u64).unwrap();
    folder
}

#[test]
fn a_pass_that_outlasts_the_stall_timeout_restarts_nothing() {
    let model = slow_model();
    let server = Server::real(model.path()).flags(STALL_FLAG).flags("--threads 1").start();
    let backend = server.backend_pid();
    let _caller = server.begin(&Call::ask(&about("7".repeat(4000))));
    server.wait_for_queue(0, 1);

    // Pausing the backend most of the time stretches a pass, however fast the machine is.
    let mut counted = passes(&server);
    let mut pass_began = Instant::now();
    while pass_began.elapsed() < 2 * STALL_TIMEOUT {
        freeze(backend);
        thread::sleep(Duration::from_millis(150));
        signal(backend, Signal::SIGCONT);
        thread::sleep(Duration::from_millis(8));
        let status = server.status();
        assert_eq!((&status["restarts"], &status["queue"]["running"]), (&json!(0), &json!(1)), "{status}");
        if passes(&server) > counted {
            counted = passes(&server);
            pass_began = Instant::now();
        }
    }
    assert_eq!(server.backend_pid(), backend);
}

#[test]
fn a_stuck_device_thread_is_a_stall_although_the_planners_go_on_answering() {
    let server = Server::real("decider").flags(STALL_FLAG).flags("--max-tokens 300").start();
    // The main thread drives the device. Tracing stops it alone, where a signal would stop every thread.
    let device_thread = Pid::from_raw(server.backend_pid().cast_signed());
    ptrace::seize(device_thread, ptrace::Options::empty())
        .expect("this test needs to trace its own descendant");
    ptrace::interrupt(device_thread).unwrap();
    waitpid(device_thread, None).unwrap();

    let is_dead = AtomicBool::new(false);
    let refusals = thread::scope(|scope| {
        let _held = server.begin(&Call::ask(&example()));
        let refused = scope.spawn(|| {
            let began = Instant::now();
            let mut refusals = 0;
            while !is_dead.load(Ordering::Relaxed) && began.elapsed() < 10 * STALL_TIMEOUT {
                refusals += usize::from(server.ask(&about("7".repeat(400))).status == 422);
            }
            is_dead.load(Ordering::Relaxed).then_some(refusals)
        });
        let end = waitpid(device_thread, None).unwrap();
        is_dead.store(true, Ordering::Relaxed);
        assert!(matches!(end, WaitStatus::Signaled(_, Signal::SIGKILL, _)), "{end:?}");
        refused.join().unwrap()
    });
    assert!(refusals.expect("the stall was noticed only when the planners stopped") > 1);
    server.wait_for_recovery(&["stall"]);
    server.ask(&example()).ok();
}
