//! `--config`: a TOML file whose keys are the flags' names.
//!
//! Its values become the flags' defaults. So a flag or a variable wins, and the flags' own parsers judge the file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{ArgMatches, Command};
use gavel_protocol::{excerpt, nearest};
use toml::{Table, Value};

const MODELS: &str = "models";
const MODEL_KEYS: [&str; 6] = ["model", "layout", "temperature", "precision", "max-tokens", "fitted"];
const PATH_KEYS: [&str; 5] = ["api-key-file", "backend", "control-socket", "decision-log", "fitted"];

pub struct ConfigFile {
    path: PathBuf,
    flags: Table,
    named_models: Table,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let text = std::fs::read_to_string(path)?;
            let mut flags: Table = text.trim_start_matches('\u{feff}').parse()?;
            let named_models = match flags.remove(MODELS) {
                None => Table::new(),
                Some(Value::Table(models)) => models,
                Some(_) => bail!("`{MODELS}` must be tables, each headed [{MODELS}.NAME]"),
            };
            Ok(Self { path: std::path::absolute(path)?, flags, named_models })
        };
        read().with_context(|| format!("--config {}", path.display()))
    }

    /// `command` with the file's values as its defaults.
    pub fn lay_under(&self, command: Command) -> Result<Command> {
        let names = command.get_arguments().filter_map(|flag| flag.get_long());
        let known: Vec<_> = names.filter(|name| !["config", "json"].contains(name)).collect();
        let defaults = self.values_of(&self.flags, &known, &command).with_context(|| self.place(""))?;
        Ok(with_defaults(command, defaults))
    }

    /// Each named model's name, and its table as `command` parses it. Variables are for the main model alone.
    pub fn named_models(&self, command: &Command) -> Result<Vec<(String, ArgMatches)>> {
        let read = |name: &str, table: &Value| {
            let is_plain = |c: char| c.is_alphanumeric() || "-_./:".contains(c);
            ensure!(
                (1..=64).contains(&name.len()) && name.chars().all(is_plain),
                "a name has 1 to 64 letters, digits and `-_./:`"
            );
            let Value::Table(table) = table else { bail!("it must be a table") };
            let defaults = self.values_of(table, &MODEL_KEYS, command)?;
            ensure!(table.contains_key("model"), "it needs `model`");
            Ok(with_defaults(without_variables(command), defaults).try_get_matches_from([""])?)
        };
        let mut models = Vec::new();
        for (name, table) in &self.named_models {
            let place = || self.place(&format!(": [{MODELS}.{}]", excerpt(name)));
            models.push((name.clone(), read(name, table).with_context(place)?));
        }
        Ok(models)
    }

    fn place(&self, section: &str) -> String {
        format!("--config {}{section}", self.path.display())
    }

    /// By the flag's id.
    fn values_of(
        &self,
        table: &Table,
        known: &[&str],
        command: &Command,
    ) -> Result<Vec<(String, Vec<String>)>> {
        let mut all = Vec::new();
        for (key, value) in table {
            let flag =
                command.get_arguments().find(|flag| flag.get_long() == Some(key) && known.contains(&&**key));
            let Some(flag) = flag else {
                let hint = nearest(key, known).map(|name| format!("; the nearest known key is `{name}`"));
                let otherwise = format!("; the keys here are {}", known.join(", "));
                bail!("`{}` is not a known key{}", excerpt(key), hint.unwrap_or(otherwise));
            };
            let failure = || format!("`{key}` is not valid");
            let values = self.texts(key, value).with_context(failure)?;
            if flag.get_action().takes_values() {
                let given = values.iter().map(|value| format!("--{key}={value}"));
                let parsed =
                    without_variables(command).try_get_matches_from([String::new()].into_iter().chain(given));
                parsed.map_err(|error| anyhow!(cause_of(&error))).with_context(failure)?;
            } else {
                ensure!(value.is_bool(), "{}: give true or false", failure());
            }
            all.push((flag.get_id().to_string(), values));
        }
        Ok(all)
    }

    /// A value as it would follow its flag, once for each time that the flag is given.
    fn texts(&self, key: &str, value: &Value) -> Result<Vec<String>> {
        Ok(match value {
            Value::String(text) => vec![self.beside_the_file(key, text)],
            Value::Integer(number) => vec![number.to_string()],
            Value::Float(number) => vec![number.to_string()],
            Value::Boolean(truth) => vec![truth.to_string()],
            Value::Array(items) => {
                items.iter().map(|item| self.texts(key, item)).collect::<Result<Vec<_>>>()?.concat()
            }
            Value::Table(by_type) if key == "temperature" => {
                let entry = |(kind, value)| Ok(format!("{kind}={}", self.texts(key, value)?.join(",")));
                by_type.iter().map(entry).collect::<Result<_>>()?
            }
            _ => bail!("give a string, a number, true, false or a list"),
        })
    }

    /// A relative path is taken from the file's folder, so that the server may be started anywhere.
    fn beside_the_file(&self, key: &str, text: &str) -> String {
        let beside = self.path.with_file_name("").join(text);
        let is_path =
            PATH_KEYS.contains(&key) || key == "model" && (text.starts_with('.') || beside.is_dir());
        if is_path { beside.to_string_lossy().into_owned() } else { text.into() }
    }
}

fn with_defaults(command: Command, defaults: Vec<(String, Vec<String>)>) -> Command {
    defaults
        .into_iter()
        .fold(command, |command, (id, values)| command.mut_arg(id, |flag| flag.default_values(values)))
}

fn without_variables(command: &Command) -> Command {
    command.clone().mut_args(|flag| flag.env(None))
}

/// clap's message without its advice about the command line.
fn cause_of(error: &clap::Error) -> String {
    let message = error.to_string();
    let lines = message.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}
