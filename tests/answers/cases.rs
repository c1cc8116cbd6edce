//! The tiny checkpoints, the requests in reference/, and what reference/answers.py says they give.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use gavel_backend::family::Package;
use gavel_backend::layout::{Allowance, Options, PromptError, Prompter};
use gavel_backend::{folder::Folder, row::Row};
use gavel_protocol::Error;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{self, Launch, Server, repository};

/// One variant for each layout that reads labels.
pub const LAYOUTS: [&str; 6] = ["decider", "decider-chat", "instruct", "intern", "knowline", "d3-header"];

/// The same for those that read forms.
pub const FORM_LAYOUTS: [&str; 3] = ["laya", "kev-full", "clef"];

/// Where the `kev` fixture keeps its base, which has its tokenizer.
const KEV_BASE: &str = "acme/base";

/// A copy of a fixture that a test may change.
pub struct Checkpoint(TempDir);

pub struct Case {
    /// Names the request in a failure.
    pub origin: String,
    pub body: String,
    /// `None` where the layout cannot express the request.
    pub expected: Option<Expected>,
}

#[derive(Deserialize)]
pub struct Expected {
    pub input_tokens: u64,
    pub longest_prompt: usize,
    pub probabilities: Vec<Vec<f64>>,
    pub level_fit: BTreeMap<String, Vec<f64>>,
}

impl Checkpoint {
    pub fn fixture(name: &str) -> Self {
        Self(harness::copy_of(name))
    }

    /// The checkpoint that a file of tests/fixtures/answers was made with.
    pub fn variant(name: &str) -> Self {
        let header: Value = serde_json::from_str(&answer_lines(name)[0]).unwrap();
        let fixture = Self::fixture(header["fixture"].as_str().unwrap());
        let change = |copy: Self, (file, change): (&String, &Value)| match change {
            Value::String(text) => copy.with_text(file, text),
            settings => copy.with(file, settings.clone()),
        };
        header["changes"].as_object().unwrap().iter().fold(fixture, change)
    }

    /// Sets top-level keys of a JSON file, which need not exist.
    pub fn with(self, file: &str, settings: Value) -> Self {
        self.edited(file, |json| json.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone()))
    }

    pub fn edited(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut json =
            fs::read(self.path().join(file)).map_or(json!({}), |old| serde_json::from_slice(&old).unwrap());
        edit(&mut json);
        self.with_text(file, &json.to_string())
    }

    pub fn with_text(self, file: &str, text: &str) -> Self {
        fs::write(self.path().join(file), text).unwrap();
        self
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.path().join(file)).unwrap();
        self
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn serve(&self) -> Launch {
        Server::real(self.path())
    }

    pub fn prompter(&self) -> Prompter {
        let [base, own] = [self.path().join(KEV_BASE), self.path().into()].map(Folder::new);
        Package::open(own).over(base).prompter(&Options::default(), usize::MAX).unwrap()
    }

    pub fn tokenizer(&self) -> tokenizers::Tokenizer {
        let places = ["", "tokenizer", KEV_BASE].map(|place| self.path().join(place).join("tokenizer.json"));
        tokenizers::Tokenizer::from_file(places.iter().find(|file| file.exists()).unwrap()).unwrap()
    }

    /// The text of each prompt that a request becomes.
    pub fn prompts(&self, body: &Value) -> Vec<String> {
        let rows = rows(&self.prompter(), &body.to_string()).unwrap();
        let tokenizer = self.tokenizer();
        rows.iter().map(|row| tokenizer.decode(&Vec::from_iter(row.tokens()), false).unwrap()).collect()
    }
}

pub fn cases(variant: &str) -> Vec<Case> {
    let requests = ["requests.jsonl", "edge-requests.jsonl"].into_iter().flat_map(|file| {
        let lines = lines(&repository().join("reference").join(file));
        (1..).zip(lines).map(move |(number, body)| (format!("{variant}, {file}:{number}"), body))
    });
    let requests: Vec<_> = requests.collect();
    let answers = answer_lines(variant);
    assert_eq!(requests.len(), answers.len() - 1, "run reference/answers.py");
    let case = |((origin, body), answer): (_, &String)| Case {
        origin,
        body,
        expected: serde_json::from_str(answer).unwrap(),
    };
    requests.into_iter().zip(&answers[1..]).map(case).collect()
}

/// The rows of a request, which are as many as were counted beforehand.
pub fn rows(prompter: &Prompter, body: &str) -> Result<Vec<Row>, Error> {
    let request = gavel_protocol::Call::unlimited(body)?.request;
    let mut rows = Vec::new();
    let max_tokens = prompter.surface().default_max_tokens.unwrap_or(usize::MAX);
    let allowance = Allowance::new(u64::MAX, max_tokens);
    let written = prompter.write(&request, &[], &allowance, &mut |row| {
        rows.push(row);
        Ok(())
    });
    match written {
        Ok(_) => {}
        Err(PromptError::Refused(error)) => return Err(error),
        Err(PromptError::NeedsMemory) => panic!("an unlimited allowance was not enough"),
    }
    assert_eq!(prompter.count_rows(&request, &[]), Ok(rows.len()));
    rows.iter().find_map(|row| row.excess.clone()).map_or(Ok(rows), Err)
}

/// A reply's probabilities, one list for each question.
pub fn probabilities(reply: &Value) -> Vec<Vec<f64>> {
    reply["answers"].as_object().unwrap().values().map(|answer| numbers(&answer["probabilities"])).collect()
}

/// The values of an object.
pub fn numbers(object: &Value) -> Vec<f64> {
    object.as_object().unwrap().values().map(|number| number.as_f64().unwrap()).collect()
}

/// Compares ratios, since one of 255 probabilities is small enough to pass any absolute bound.
#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    let is_close = |(actual, expected): (&f64, &f64)| (actual / expected).ln().abs() <= tolerance;
    let agree = actual.len() == expected.len() && actual.iter().zip(expected).all(is_close);
    assert!(agree, "{what}: got {actual:?}, expected {expected:?}");
}

pub fn normalised(weights: impl Iterator<Item = f64> + Clone) -> Vec<f64> {
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

fn answer_lines(variant: &str) -> Vec<String> {
    lines(&harness::fixture(&format!("answers/{variant}.jsonl")))
}

fn lines(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap().lines().map(String::from).collect()
}
