//! The request that a file or the command line describes.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gavel_protocol::{Content, excerpt};
use indexmap::IndexMap;

use crate::answer::{Question, field, object};
use crate::input;

/// The id of a question given on the command line.
const SOLE_QUESTION: &str = "answer";

pub struct Request {
    pub questions: Vec<Question>,
    /// The file that the questions came from, which the output must not replace.
    pub file: Option<PathBuf>,
    fields: IndexMap<String, Content>,
}

#[derive(clap::Args)]
pub struct RequestArgs {
    /// The question: yes or no, unless it has options or levels
    #[arg(required_unless_present = "questions", conflicts_with = "questions")]
    question: Option<String>,
    /// One option of a choice; give at least two
    #[arg(short = 'c', long = "option", value_name = "NAME[=DESCRIPTION]", conflicts_with_all = ["levels", "questions"])]
    options: Vec<String>,
    /// One level of a score, lowest first; give at least two
    #[arg(short, long = "level", value_name = "LEVEL", conflicts_with = "questions")]
    levels: Vec<String>,
    /// A JSON file of questions by id, or of a whole request
    #[arg(short, long, visible_alias = "request", value_name = "FILE")]
    questions: Option<PathBuf>,
    /// The text to ask about [default: the request's state, or else standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "input")]
    state: Option<String>,
}

impl Request {
    pub fn new(args: &RequestArgs) -> Result<Self> {
        if let Some(path) = &args.questions {
            return Self::of_file(path);
        }
        let questions = Content::Object(object([(SOLE_QUESTION, from_flags(args)?)]));
        Self::of_fields(object([("questions", questions)])).map_err(anyhow::Error::msg)
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let request = Self::of_fields(from_file(path)?).map_err(anyhow::Error::msg)?;
        Ok(Self { file: Some(path.into()), ..request })
    }

    /// `fields` must have `questions`.
    pub fn of_fields(fields: IndexMap<String, Content>) -> Result<Self, String> {
        Ok(Self { questions: Question::all(&fields["questions"])?, file: None, fields })
    }

    /// The question with this index, as it was written.
    pub fn written_question(&self, index: usize) -> &Content {
        field(&self.fields["questions"], &self.questions[index].id)
            .expect("each question was read from there")
    }

    /// Takes the state from `--state`, or else the request's file, or else standard input if that is piped.
    pub fn take_state(&mut self, args: &RequestArgs) -> Result<Content> {
        let from_file = self.fields.shift_remove("state");
        if let Some(state) = args.state.as_deref().map(Content::from).or(from_file) {
            return Ok(state);
        }
        if std::io::stdin().is_terminal() {
            return Ok("".into());
        }
        Ok(input::read_text(Path::new("-"))?.trim_end_matches('\n').into())
    }

    /// The request's fields, with this state as the first.
    pub fn about(&self, state: Content) -> IndexMap<String, Content> {
        let mut fields = self.fields.clone();
        fields.shift_insert(0, "state".into(), state);
        fields
    }
}

fn from_file(path: &Path) -> Result<IndexMap<String, Content>> {
    let content = input::json::parse(&input::read_text(path)?).map_err(|problem| anyhow!(problem));
    let Content::Object(fields) = content.with_context(|| input::name(path))? else {
        bail!("{} must hold a JSON object: questions by id, or a whole request", input::name(path));
    };
    // A file with the key `questions` is a whole request, unless that key is itself a question's id.
    let is_question = |content| matches!(field(content, "type"), Some(Content::String(_)));
    if fields.get("questions").is_some_and(|questions| !is_question(questions)) {
        return Ok(fields);
    }
    Ok(object([("questions", Content::Object(fields))]))
}

fn from_flags(args: &RequestArgs) -> Result<Content> {
    let mut options = IndexMap::new();
    for option in &args.options {
        let (name, description) = match option.split_once('=') {
            Some((name, text)) => (name, text.into()),
            None => (option.as_str(), Content::Null),
        };
        ensure!(!options.contains_key(name), "--option `{}` is given twice", excerpt(name));
        options.insert(name.to_owned(), description);
    }
    let (kind, criteria) = match (options.len(), args.levels.len()) {
        (0, 0) => ("noul", None),
        (1, _) => bail!("a choice needs at least two options: --option A --option B"),
        (_, 1) => bail!("a score needs at least two levels: --level LOW --level HIGH"),
        (0, _) => {
            ("score", Some(Content::Array(args.levels.iter().map(|level| level.as_str().into()).collect())))
        }
        _ => ("choice", Some(Content::Object(options))),
    };
    let instructions = args.question.as_deref().unwrap_or_default();
    let mut question = object([("type", kind.into()), ("instructions", instructions.into())]);
    if let Some(criteria) = criteria {
        question.insert("criteria".to_owned(), criteria);
    }
    Ok(Content::Object(question))
}
