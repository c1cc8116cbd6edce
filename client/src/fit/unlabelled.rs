//! Reads the texts of `--unlabelled`.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use gavel_protocol::Content;

use super::label_sets::{LabelSet, hash_of};
use crate::input::EMPTY;
use crate::labelled::LabelledArgs;
use crate::terminal::{counted, note};

/// More texts gain little, and each is compared with every other.
const MAX_TEXTS: usize = 20_000;

pub struct Unlabelled {
    pub file: Arc<str>,
    pub line: usize,
    pub state: Content,
}

/// Gives the different texts that no set has a label for. Of too many, it keeps those with the lowest hashes,
/// which is a fair sample and the same one in any order of rows.
pub fn read(paths: &[PathBuf], args: &LabelledArgs, sets: &[LabelSet]) -> Result<Vec<Unlabelled>> {
    let labelled: HashSet<_> = sets.iter().flat_map(|set| &set.items).map(|item| &item.state).collect();
    let forms = Vec::from_iter(sets.iter().map(LabelSet::state_forms));
    let mut texts = BTreeMap::new();
    let mut is_sampled = false;
    for path in paths {
        let (input, columns) = args.unlabelled(path)?;
        let (mut usable, mut unusable) = (0, Vec::new());
        for record in input.last_records() {
            let record = record?;
            let state = record.state(&columns).and_then(|state| {
                let arranged = forms.iter().find_map(|forms| forms.arrange(&state));
                Ok(arranged
                    .ok_or("its columns are not those of the labelled rows; give --column")?
                    .into_owned())
            });
            match state {
                Ok(state) => {
                    usable += 1;
                    let hash = hash_of(&state);
                    if !labelled.contains(&hash) {
                        texts.insert(hash, Unlabelled { file: input.name.clone(), line: record.line, state });
                    }
                    is_sampled |= texts.len() > MAX_TEXTS && texts.pop_last().is_some();
                }
                Err(problem) if problem == EMPTY => {}
                Err(problem) => unusable.push((record.line, problem)),
            }
        }
        if let Some((line, problem)) = unusable.first() {
            ensure!(usable > 0, "--unlabelled {}, line {line}: {problem}", input.name);
            let rows = counted(unusable.len(), "row");
            note(format!("{}: leaving out {rows}, the first at line {line}: {problem}", input.name));
        }
    }
    if is_sampled {
        note(format!("Taking a sample of {MAX_TEXTS} unlabelled texts."));
    }
    Ok(texts.into_values().collect())
}
