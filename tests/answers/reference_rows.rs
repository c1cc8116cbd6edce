//! Every row of every reference request, against the rows that reference/answers.py recorded.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::Arc;

use flate2::read::GzDecoder;
use gavel_backend::row::{Read, Row, Target};
use gavel_protocol::QuestionType;
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::cases::{Checkpoint, cases, rows};
use crate::harness::{example, fixture};

/// A row as the references record it.
#[derive(Deserialize)]
struct Recorded {
    tokens: Vec<u32>,
    block_ends: Vec<usize>,
    reads: Vec<RecordedRead>,
}

#[derive(Debug, Deserialize)]
struct RecordedRead {
    position: usize,
    labels: Vec<u32>,
    #[serde(default)]
    fields: Vec<RecordedField>,
}

#[derive(Debug, Deserialize)]
struct RecordedField {
    kind: QuestionType,
    question: Range<usize>,
    options: Vec<Range<usize>>,
}

impl From<Read> for RecordedRead {
    fn from(Read { position, target }: Read) -> Self {
        match target {
            Target::Labels(labels) => Self { position, labels, fields: Vec::new() },
            Target::Pooled { .. } => unreachable!("no prompter writes a pooled read"),
            Target::Form(form) => {
                let fields = form.fields.into_iter();
                let fields = fields.map(|field| RecordedField {
                    kind: field.kind,
                    question: field.question,
                    options: field.options,
                });
                Self { position, labels: Vec::new(), fields: fields.collect() }
            }
        }
    }
}

impl From<Row> for Recorded {
    fn from(row: Row) -> Self {
        let tokens = row.tokens().collect();
        Self {
            tokens,
            block_ends: row.block_ends,
            reads: row.reads.into_iter().map(RecordedRead::from).collect(),
        }
    }
}

/// For each request, its rows, or `None` for a refusal.
fn recorded(variant: &str) -> Vec<Option<Vec<Recorded>>> {
    let file = File::open(fixture(&format!("answers/rows/{variant}.jsonl.gz"))).unwrap();
    let lines = BufReader::new(GzDecoder::new(file)).lines();
    lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn variants() -> Vec<String> {
    let files = fs::read_dir(fixture("answers")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let variants: Vec<_> = names.filter_map(|name| name.strip_suffix(".jsonl").map(String::from)).collect();
    assert!(!variants.is_empty());
    variants
}

fn as_text(rows: Option<&[Recorded]>, tokenizer: &Tokenizer) -> String {
    let Some(rows) = rows else { return "refused".into() };
    let mut text = String::new();
    for (number, row) in rows.iter().enumerate() {
        text += &format!("--- row {number}\n{}\n", tokenizer.decode(&row.tokens, false).unwrap());
    }
    text
}

/// One line for each token, each row's blocks, and each read.
fn as_tokens(rows: Option<&[Recorded]>, tokenizer: &Tokenizer) -> String {
    let mut text = String::new();
    for (number, row) in rows.into_iter().flatten().enumerate() {
        text += &format!("--- row {number}, with blocks that end at {:?}\n", row.block_ends);
        for &token in &row.tokens {
            text += &format!("{token} {:?}\n", tokenizer.id_to_token(token).unwrap_or_default());
        }
        for RecordedRead { position, labels, fields } in &row.reads {
            text += &format!("read at {position} for the labels {labels:?}\n");
            for RecordedField { kind, question, options } in fields {
                text += &format!("a {kind:?} at {question:?} with options at {options:?}\n");
            }
        }
    }
    text
}

#[test]
fn every_row_has_the_references_text_tokens_blocks_and_reads() {
    for variant in variants() {
        let checkpoint = Checkpoint::variant(&variant);
        let prompter = checkpoint.prompter();
        let tokenizer = checkpoint.tokenizer();
        let cases = cases(&variant);
        let recorded = recorded(&variant);
        assert_eq!(cases.len(), recorded.len(), "run reference/answers.py");
        for (case, expected) in cases.iter().zip(recorded) {
            let written = rows(&prompter, &case.body).ok();
            let written: Option<Vec<_>> = written.map(|rows| rows.into_iter().map(Recorded::from).collect());
            // The text is compared first, because its diff is the easier to read.
            for show in [as_text, as_tokens] {
                similar_asserts::assert_eq!(
                    expected: show(expected.as_deref(), &tokenizer),
                    written: show(written.as_deref(), &tokenizer),
                    "{}",
                    case.origin
                );
            }
        }
    }
}

#[test]
fn the_rows_of_a_request_hold_one_copy_of_its_state() {
    let mut request = example();
    request["state"] = "A parcel arrived late.".into();
    // Two orderings give even Intern-Decision a second row, but they give d3 a second header.
    // Laya's rows end with their state, and Clef has only one.
    for variant in variants().into_iter().filter(|variant| variant != "laya" && variant != "clef") {
        request["orderings"] = if variant.starts_with("intern") { 2 } else { 1 }.into();
        let checkpoint = Checkpoint::variant(&variant);
        let rows = rows(&checkpoint.prompter(), &request.to_string()).unwrap();
        assert!(rows.len() > 1, "{variant}");
        assert!(rows.iter().all(|row| Arc::ptr_eq(&row.prefix, &rows[0].prefix)), "{variant}");
        let prefix = checkpoint.tokenizer().decode(&rows[0].prefix, false).unwrap();
        assert!(prefix.contains("A parcel arrived late."), "{variant}: {prefix}");
    }
}
