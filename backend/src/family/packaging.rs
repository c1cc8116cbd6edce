//! Which files a checkpoint is made of. A family that brings files of its own is known by one of them.

use crate::layout::{self, CLEF_CONFIG, CLEF_WEIGHTS, LAYA_CONFIG};
use crate::model;
use crate::weights::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEV_FILE};

/// The folders of an ensemble that ships as one checkpoint.
const PART_FOLDERS: [&str; 2] = ["part-g/", "part-q/"];
const READOUT: &str = "readout.safetensors";
const ENCODER_CONFIG: &str = "encoder/config.json";

/// The others of each list count only where its first is present, since other checkpoints use their names too.
const OWN_FILES: [&[&str]; 3] = [
    &[LAYA_CONFIG, ENCODER_CONFIG, "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"],
    &[KEV_FILE, ADAPTER_CONFIG, ADAPTER_WEIGHTS],
    &[CLEF_CONFIG, CLEF_WEIGHTS],
];

/// The folder of each part of a checkpoint, as it is put before a file's name.
pub fn part_folders(has_file: impl Fn(&str) -> bool) -> Vec<String> {
    let is_ensemble = PART_FOLDERS.iter().any(|folder| has_file(&format!("{folder}{}", model::CONFIG)));
    if is_ensemble { PART_FOLDERS.map(String::from).into() } else { vec![String::new()] }
}

/// Every file that may matter to an answer, other than the weights. A revision is a hash of them in this order.
pub fn small_files(has_file: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let own = OWN_FILES.into_iter().filter(|files| has_file(files[0])).flatten();
    [model::CONFIG, weights::INDEX, READOUT].iter().chain(layout::FILES).chain(own).copied().collect()
}

/// The file that describes the model's layers.
pub fn config_file(has_file: impl Fn(&str) -> bool) -> &'static str {
    if has_file(LAYA_CONFIG) { ENCODER_CONFIG } else { model::CONFIG }
}
