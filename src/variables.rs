//! Finds `GAVEL_` variables that nothing reads. A misspelt `GAVEL_API_KEY` would leave a server open in silence.

use std::collections::BTreeSet;
use std::env;

use gavel_protocol::{excerpt, nearest};

const PREFIX: &str = "GAVEL_";
/// What the two programs read besides their flags' variables.
const WITHOUT_A_FLAG: [&str; 2] = ["GAVEL_API_KEY", "GAVEL_INSTRUCTION_SET"];
/// What the repository's scripts and tests read. A server that they start may inherit these.
const FOR_SCRIPTS: [&str; 4] = ["GAVEL_BIN", "GAVEL_CACHE", "GAVEL_TEST_NO_NAMESPACES", "GAVEL_VENV"];

/// A warning for each unknown variable. None quotes a value, which may be a key.
pub fn unknown(command: &clap::Command) -> Vec<String> {
    let mut known: BTreeSet<_> = WITHOUT_A_FLAG.into();
    add_variables(command, &mut known);
    let set: BTreeSet<_> = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned()).collect();
    let ours = set.iter().map(String::as_str).filter(|name| name.to_ascii_uppercase().starts_with(PREFIX));
    let unread = ours.filter(|name| !known.contains(name) && !FOR_SCRIPTS.contains(name));
    unread.map(|name| warning(name, &known)).collect()
}

fn add_variables<'a>(command: &'a clap::Command, known: &mut BTreeSet<&'a str>) {
    known.extend(command.get_arguments().filter_map(|argument| argument.get_env()?.to_str()));
    for subcommand in command.get_subcommands() {
        add_variables(subcommand, known);
    }
}

fn warning(name: &str, known: &BTreeSet<&str>) -> String {
    // Every name has the prefix, which would make them all look alike.
    let endings: Vec<_> = known.iter().filter_map(|known| known.strip_prefix(PREFIX)).collect();
    let hint = nearest(&name[PREFIX.len()..], &endings)
        .map(|end| format!("; the nearest known name is {PREFIX}{end}"));
    format!("the variable {} is not one that Gavel reads{}", excerpt(name), hint.unwrap_or_default())
}
