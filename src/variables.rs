//! Judges the variables that nothing reads. A misspelt `GAVEL_API_KEY` would leave a server open in silence.

use std::collections::BTreeSet;
use std::env;

use clap::Command;
use gavel_protocol::excerpt;

const PREFIX: &str = "GAVEL_";
const API_KEY: &str = "GAVEL_API_KEY";
/// What the two programs read besides their flags' variables.
const WITHOUT_A_FLAG: [&str; 2] = [API_KEY, "GAVEL_INSTRUCTION_SET"];
/// What the repository's scripts and tests read. A server that they start may inherit these.
const FOR_SCRIPTS: [&str; 4] = ["GAVEL_BIN", "GAVEL_CACHE", "GAVEL_TEST_NO_NAMESPACES", "GAVEL_VENV"];
/// A name that ends in one of these was meant to guard the server, however else it is spelt.
const WORDS_FOR_A_KEY: [&str; 5] = ["KEY", "KEYS", "TOKEN", "SECRET", "PASSWORD"];
/// One slip in four letters passes, as in `PROT`. `VERSION` for `PRECISION` does not.
const MIN_LIKENESS: f64 = 0.7;
/// A shorter start of a name, such as `MAX`, could mean too many.
const MIN_STEM_LETTERS: usize = 4;

/// A variable that nothing reads. Its value is never shown, since it may be a key.
pub struct Unknown {
    name: String,
    /// The known name that it is close to.
    meant: Option<String>,
}

impl Unknown {
    pub fn is_misspelt(&self) -> bool {
        self.meant.is_some()
    }

    pub fn message(&self) -> String {
        let hint = self.meant.as_ref().map(|name| format!("; the nearest known name is {name}"));
        format!(
            "the variable {} is not one that Gavel reads{}",
            excerpt(&self.name),
            hint.unwrap_or_default()
        )
    }
}

/// Lists the variables that seem to be meant for Gavel, and that no command reads.
pub fn unknown(command: &Command) -> Vec<Unknown> {
    let mut known: BTreeSet<_> = WITHOUT_A_FLAG.into();
    add_variables(command, &mut known);
    let set: BTreeSet<_> = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned()).collect();
    let is_unread = |name: &String| !known.contains(&**name) && !FOR_SCRIPTS.contains(&&**name);
    let unread = set.into_iter().filter(is_unread).filter(|name| !is_service_link(name));
    unread.filter_map(|name| judge(name, &known)).collect()
}

/// Stops the flags from reading what Kubernetes sets for a service, such as `GAVEL_PORT=tcp://10.0.0.1:80`.
pub fn without_service_links(command: Command) -> Command {
    let command = command.mut_args(|flag| match flag.get_env().and_then(|name| name.to_str()) {
        Some(name) if is_service_link(name) => flag.env(None),
        _ => flag,
    });
    command.mut_subcommands(without_service_links)
}

/// Kubernetes sets `NAME_SERVICE_HOST`, `NAME_SERVICE_PORT…`, `NAME_PORT` and `NAME_PORT_80_TCP…` for each service.
fn is_service_link(name: &str) -> bool {
    let is_address = || env::var(name).is_ok_and(|value| value.starts_with("tcp://"));
    let names_a_port =
        name.split("_PORT_").skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || names_a_port
        || name.ends_with("_PORT") && is_address()
}

fn add_variables<'a>(command: &'a Command, known: &mut BTreeSet<&'a str>) {
    known.extend(command.get_arguments().filter_map(|argument| argument.get_env()?.to_str()));
    for subcommand in command.get_subcommands() {
        add_variables(subcommand, known);
    }
}

/// Gives `None` for a variable of another program.
fn judge(name: String, known: &BTreeSet<&str>) -> Option<Unknown> {
    let upper = name.to_ascii_uppercase().replace('-', "_");
    let meant = match upper.strip_prefix(PREFIX) {
        Some(ending) => closest(ending, known),
        // A slip in the prefix is looked for only where it leaves the server open.
        None if env::var_os(API_KEY).is_none() && strsim::damerau_levenshtein(&upper, API_KEY) == 1 => {
            Some(API_KEY)
        }
        None => return None,
    };
    Some(Unknown { name, meant: meant.map(String::from) })
}

/// Compares only what follows the prefix, which would make all names look alike.
fn closest<'a>(ending: &str, known: &BTreeSet<&'a str>) -> Option<&'a str> {
    let letters = ending.replace('_', "");
    let letters_of = |known: &str| known[PREFIX.len()..].replace('_', "");
    let likeness = |known: &str| strsim::normalized_damerau_levenshtein(&letters, &letters_of(known));
    let likest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let is_shortened =
        |known: &&str| letters.len() >= MIN_STEM_LETTERS && letters_of(known).starts_with(&letters);
    let names_a_key = ending.split('_').any(|word| WORDS_FOR_A_KEY.contains(&word));
    likest
        .filter(|known| likeness(known) >= MIN_LIKENESS)
        .or_else(|| known.iter().copied().find(is_shortened))
        .or(names_a_key.then_some(API_KEY))
}
