//! The tree of an embedding model's job while it grows: the options that are not cached, and then each state.

use std::borrow::Cow;
use std::sync::Arc;

use gavel_protocol::count::Count;
use gavel_protocol::link::Owner;
use gavel_protocol::{Code, Criteria, Error, Request};
use indexmap::IndexSet;

use super::Shared;
use super::cache::OptionVector;
use super::key::{EmbeddingKey, Scoring, Source, StateKey, Text};
use crate::layout::embedding::{Windows, text};
use crate::layout::{Allowance, Meaning, PromptError, Readout};
use crate::planner::answer_key::{Drafted, States};
use crate::planner::heads::FeatureReaders;
use crate::planner::model::{Budget, Draft};
use crate::tree::TreeBuilder;

pub struct EmbeddingDraft<'a> {
    key: EmbeddingKey,
    builder: TreeBuilder,
    max_tokens: usize,
    /// What the key takes, and the vectors that will be read or are held from the cache.
    key_bytes: u64,
    budget: Budget<'a>,
}

/// An option before it joins the key.
enum Found {
    Cached(OptionVector),
    New(Windows),
}

impl<'a> EmbeddingDraft<'a> {
    /// Refuses a noul or a score that no head answers.
    pub(super) fn new(
        model: Arc<Shared>,
        request: &Request,
        readers: FeatureReaders,
        owner: Option<Owner>,
        budget: Budget<'a>,
    ) -> Result<Self, Error> {
        let mut option_texts = IndexSet::new();
        let mut readout = Readout::of(request);
        let mut questions = Vec::new();
        for (index, question) in request.questions.iter().enumerate() {
            let mut add_read = |order, temperature| {
                readout.add_read(Meaning::Options { question: index, order }, temperature)
            };
            let head = readers.heads().get(index).and_then(Option::as_ref);
            questions.push(match (&readers, head, &question.criteria) {
                (FeatureReaders::Caller, ..) => Scoring::Features,
                (_, Some(head), _) => {
                    // A head's logits are already at their temperature.
                    add_read(head.expects.order_in(question), 1.0);
                    Scoring::Features
                }
                (_, None, Criteria::Choice(options)) => {
                    add_read((0..options.len()).collect(), model.embedder.temperature);
                    let texts = options.iter().map(|(name, description)| text::of_option(name, description));
                    option_texts.reserve(options.len());
                    Scoring::Likeness(
                        texts.map(|text| option_texts.insert_full(text.into_owned()).0).collect(),
                    )
                }
                (_, None, other) => return Err(needs_a_head(&request.field_of(index), other)),
            });
        }
        Ok(Self {
            max_tokens: if budget.ignores_max_tokens { usize::MAX } else { model.max_tokens },
            // The indices of a question's options take as much again as its order.
            key_bytes: 2 * readout.heap_bytes()
                + option_texts.iter().map(|text| text.len() as u64).sum::<u64>(),
            key: EmbeddingKey {
                model,
                owner,
                readers,
                questions,
                readout,
                option_texts,
                options: Vec::new(),
                states: Vec::new(),
            },
            builder: TreeBuilder::default(),
            budget,
        })
    }

    /// Tokenizes the options that are not cached.
    fn find_options(&self, scratch_bytes: u64) -> Result<Vec<Found>, PromptError> {
        let EmbeddingKey { model, owner, option_texts, .. } = &self.key;
        let mut found = Vec::new();
        let mut bytes_left = scratch_bytes;
        for (text, cached) in option_texts.iter().zip(model.cache.get(*owner, option_texts.iter())) {
            found.push(match cached {
                Some(vector) => Found::Cached(vector),
                None => Found::New(self.windows(text, &mut bytes_left)?),
            });
        }
        Ok(found)
    }

    /// Tokenizes each distinct spelling of the state, and tells which one each question reads.
    fn spell_state(
        &self,
        request: &Request,
        mut bytes_left: u64,
    ) -> Result<(Vec<Windows>, Vec<usize>), PromptError> {
        let mut spellings = IndexSet::new();
        let mut spelling_of = Vec::new();
        let head_of = |question: usize| self.key.readers.heads().get(question)?.as_ref();
        let forms_of = |question: usize| head_of(question)?.expects.states();
        for question in 0..request.questions.len() {
            if question > 0 && forms_of(question) == forms_of(question - 1) {
                spelling_of.push(spelling_of[question - 1]);
                continue;
            }
            let state = head_of(question).map(|head| head.expects.read_state(&request.state)).transpose()?;
            let text = match state.unwrap_or(Cow::Borrowed(&request.state)) {
                Cow::Borrowed(state) => text::of_content(state),
                Cow::Owned(state) => Cow::Owned(text::of_content(&state).into_owned()),
            };
            spelling_of.push(spellings.insert_full(text).0);
        }
        let windows = spellings.iter().map(|text| self.windows(text, &mut bytes_left));
        Ok((windows.collect::<Result<_, _>>()?, spelling_of))
    }

    /// Takes the memory of the rows out of `bytes_left`.
    fn windows(&self, text: &str, bytes_left: &mut u64) -> Result<Windows, PromptError> {
        /// A row's own fields and lists, beside its tokens.
        const ROW_BYTES: usize = 512;
        let allowance = Allowance::new(*bytes_left, self.max_tokens);
        let windows = self.key.model.embedder.windows(text, &allowance)?;
        let bytes = windows.token_count() * size_of::<u32>() + windows.rows.len() * ROW_BYTES;
        *bytes_left = bytes_left.checked_sub(bytes as u64).ok_or(PromptError::NeedsMemory)?;
        (self.budget.after_row)()?;
        Ok(windows)
    }

    fn check_length(&self, tokens: usize, what: &str) -> Result<(), Error> {
        if tokens > self.max_tokens {
            return Err(Error::too_many_tokens(&format!(
                "{what} has {tokens} tokens, over the maximum context length of {}; shorten it, or raise --max-tokens",
                self.max_tokens
            )));
        }
        Ok(())
    }

    fn insert(&mut self, windows: Windows) -> Text {
        let tokens = windows.token_count();
        self.key_bytes += windows.rows.len() as u64 * self.vector_bytes();
        for row in windows.rows {
            self.builder.insert(row);
        }
        Text { weights: windows.weights, tokens }
    }

    fn add_options(&mut self, options: Vec<Found>) {
        for option in options {
            let source = match option {
                Found::Cached(vector) => Source::Cached(vector),
                Found::New(windows) => Source::Computed(self.insert(windows)),
            };
            self.key.options.push(source);
            self.key_bytes += self.vector_bytes();
        }
    }

    fn vector_bytes(&self) -> u64 {
        (self.key.model.embedder.modules.width * size_of::<f32>()) as u64
    }

    fn heap_bytes(&self) -> u64 {
        self.builder.heap_bytes() + self.key_bytes
    }
}

impl Draft for EmbeddingDraft<'_> {
    /// One more is for the state's text.
    fn state_copies(&self) -> u64 {
        self.key.readers.state_copies() + 1
    }

    /// Cached options count too, so that a request is never accepted one moment and refused the next.
    fn count_rows(&self, _: &Request, states: usize) -> Result<usize, Error> {
        Ok(states + self.key.option_texts.len())
    }

    fn count(&mut self, request: &Request, scratch_bytes: u64) -> Result<Count, PromptError> {
        let mut lengths: Vec<_> = self.find_options(scratch_bytes)?.iter().map(Found::token_count).collect();
        lengths.extend(self.spell_state(request, scratch_bytes)?.0.iter().map(Windows::token_count));
        let longest_prompt = lengths.iter().copied().max().unwrap_or(0);
        Ok(Count {
            input_tokens: lengths.iter().sum(),
            prompts: lengths.len(),
            longest_prompt,
            max_tokens: self.max_tokens,
            fits: longest_prompt <= self.max_tokens,
        })
    }

    fn add(&mut self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError> {
        let (spellings, spelling_of) = self.spell_state(request, scratch_bytes)?;
        for windows in &spellings {
            self.check_length(windows.token_count(), "the state")?;
        }
        if self.key.states.is_empty() {
            let options = self.find_options(scratch_bytes)?;
            for option in &options {
                self.check_length(option.token_count(), "an option")?;
            }
            self.add_options(options);
        }
        let spellings = spellings.into_iter().map(|windows| self.insert(windows)).collect();
        self.key.states.push(StateKey { spellings, spelling_of });
        if self.heap_bytes() > self.budget.tree_bytes { Err(PromptError::NeedsMemory) } else { Ok(()) }
    }

    /// Nothing is inserted until all is checked.
    fn add_or_leave_out(&mut self, request: &Request, scratch_bytes: u64) -> Result<(), PromptError> {
        self.add(request, scratch_bytes)
    }

    fn finish(self: Box<Self>) -> Drafted {
        Drafted {
            heap_bytes: self.heap_bytes(),
            trees: vec![self.builder.finish()],
            states: States::Embedding(Box::new(self.key)),
        }
    }
}

impl Found {
    fn token_count(&self) -> usize {
        match self {
            Self::Cached(vector) => vector.tokens,
            Self::New(windows) => windows.token_count(),
        }
    }
}

/// Likeness does no better on these questions than always giving the commonest answer.
fn needs_a_head(field: &str, criteria: &Criteria) -> Error {
    let kind = criteria.question_type().name();
    let message = format!(
        "{field}: an embedding model answers a {kind} only with a fitted head; make one from labelled examples with \
         `gavel fit`, and serve it with --fitted"
    );
    Error::new(Code::NotFitted, message)
}
