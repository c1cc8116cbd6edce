//! Prints an encoder's last hidden state at every token, for a comparison with transformers.
//!
//!     cargo run --example hidden-states -- CHECKPOINT_FOLDER TOKEN...

use anyhow::{Context, Result};
use gavel_backend::device::{Device, Options};
use gavel_backend::engine::{Engine, Part};
use gavel_backend::family::Family;
use gavel_backend::folder::Folder;
use gavel_backend::memory::{EngineLimits, Footprint};
use gavel_backend::row::{Read, Row};
use gavel_backend::tree::Tree;
use gavel_protocol::link::{DeviceId, Precision};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = Folder::new(arguments.next().context("give a checkpoint's folder")?);
    let tokens = arguments.map(|token| token.parse()).collect::<Result<Vec<u32>, _>>()?;

    let options =
        Options { id: Some(DeviceId::Cpu), precisions: vec![Precision::Full], ..Options::default() };
    let device = Device::open(&options, &Default::default())?;
    let family = Family::read_folder(folder, &Default::default())?;
    let ops = device.ops_for(&family.blueprint, Precision::Full);
    let part = Part::load(ops, &family, Footprint::of(&family, &device.profile))?;
    let mut engine = Engine::new(vec![part], EngineLimits::unbounded(device.profile.pass_tokens));

    let reads = (0..tokens.len()).map(|position| Read::labels(position, Vec::new())).collect();
    let row = Row { block_ends: vec![tokens.len()], suffix: tokens, reads, ..Row::default() };
    engine.submit((), vec![Tree::from_iter([row])]);
    loop {
        if let Some(((), states)) = engine.step()?.finished.pop() {
            println!("{}", serde_json::to_string(&states[0])?);
            return Ok(());
        }
    }
}
