//! Finds `GAVEL_` variables that nothing reads. A misspelt `GAVEL_API_KEY` would leave a server open in silence.

use std::collections::BTreeSet;
use std::env;

use gavel_protocol::excerpt;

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
    let shown = excerpt(name);
    let wanted = shown.to_ascii_uppercase();
    let likeness = |known: &str| strsim::normalized_damerau_levenshtein(&wanted, known);
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(&"");
    format!("the variable {shown} is not one that Gavel reads; the nearest known name is {nearest}")
}
