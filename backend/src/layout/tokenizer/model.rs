//! The part of `tokenizer.json` that cuts a word into tokens, built so that no word becomes a control token.

use std::fmt;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tokenizers::ModelWrapper;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;

use super::FILE;
use super::markup::Markers;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Model {
    r#type: Option<String>,
    vocab: Vocabulary,
    merges: Option<Vec<Merge>>,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

/// Unigram lists its tokens with their scores, and the other models map them to ids.
#[derive(Default)]
struct Vocabulary {
    ids: Vocab,
    scores: Vec<(String, f64)>,
}

impl Model {
    pub fn build(self, markers: &Markers) -> Result<ModelWrapper> {
        // The oldest files do not name their type.
        let unnamed = match &self {
            Self { unk_id: Some(_), .. } => "Unigram",
            Self { merges: None, max_input_chars_per_word: Some(_), .. } => "WordPiece",
            _ => "BPE",
        };
        let built = match self.r#type.as_deref().unwrap_or(unnamed) {
            "BPE" => {
                let affixes = [&self.continuing_subword_prefix, &self.end_of_word_suffix];
                ensure!(
                    affixes.into_iter().flatten().all(String::is_empty),
                    "{FILE} sets `continuing_subword_prefix` or `end_of_word_suffix`, which are not supported"
                );
                self.bpe(markers)
            }
            "WordPiece" => self.word_piece(markers),
            "Unigram" => self.unigram(markers),
            kind => bail!("{FILE} is a {kind} tokenizer; only BPE, WordPiece and Unigram are supported"),
        };
        built.map_err(|error| anyhow!("{FILE} is not valid; fetch it again: {error}"))
    }

    /// Leaves out the merges that would spell a control token.
    fn bpe(self, markers: &Markers) -> tokenizers::Result<ModelWrapper> {
        let merges = self.merges.into_iter().flatten().filter_map(|Merge(pair)| pair);
        let merges = merges.filter(|(left, right)| !markers.join_into_control_token(left, right)).collect();
        let mut builder = BPE::builder()
            .vocab_and_merges(self.vocab.ids, merges)
            // The library's cache keeps 10,000 words of up to 8 KiB each on every thread, and never frees
            // them. `WordCache` takes its place.
            .cache_capacity(0)
            .fuse_unk(self.fuse_unk == Some(true))
            .byte_fallback(self.byte_fallback == Some(true))
            .ignore_merges(self.ignore_merges == Some(true));
        if let Some(unknown) = self.unk_token {
            builder = builder.unk_token(unknown);
        }
        Ok(builder.build()?.into())
    }

    /// Leaves out the control tokens, other than the one for unknown words.
    fn word_piece(mut self, markers: &Markers) -> tokenizers::Result<ModelWrapper> {
        let unknown = self.unk_token.unwrap_or("[UNK]".into());
        self.vocab.ids.retain(|token, _| *token == unknown || !markers.is_control_token(token));
        let mut builder = WordPiece::builder().vocab(self.vocab.ids).unk_token(unknown);
        if let Some(prefix) = self.continuing_subword_prefix {
            builder = builder.continuing_subword_prefix(prefix);
        }
        if let Some(most) = self.max_input_chars_per_word {
            builder = builder.max_input_chars_per_word(most);
        }
        Ok(builder.build()?.into())
    }

    /// A token's id is its place in the list. So a control token stays there, with a spelling that matches no text.
    fn unigram(mut self, markers: &Markers) -> tokenizers::Result<ModelWrapper> {
        for (token, _) in self.vocab.scores.iter_mut().filter(|(token, _)| markers.is_control_token(token)) {
            token.clear();
        }
        let mut unigram = Unigram::from(self.vocab.scores, self.unk_id, self.byte_fallback == Some(true))?;
        unigram.resize_cache(0);
        Ok(unigram.into())
    }
}

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(VocabularyVisitor)
    }
}

struct VocabularyVisitor;

impl<'de> Visitor<'de> for VocabularyVisitor {
    type Value = Vocabulary;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("tokens with their ids or scores")
    }

    fn visit_map<A: MapAccess<'de>>(self, ids: A) -> Result<Vocabulary, A::Error> {
        Ok(Vocabulary { ids: Deserialize::deserialize(MapAccessDeserializer::new(ids))?, scores: Vec::new() })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, scores: A) -> Result<Vocabulary, A::Error> {
        Ok(Vocabulary {
            scores: Deserialize::deserialize(SeqAccessDeserializer::new(scores))?,
            ids: Vocab::default(),
        })
    }
}

/// The two halves of a merge, or `None` for a string that has no space.
struct Merge(Option<(String, String)>);

// An untagged enum would first copy each of some 250,000 merges, and every respawn waits for this.
impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a pair of tokens")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, halves: A) -> Result<Merge, A::Error> {
        let pair = Deserialize::deserialize(SeqAccessDeserializer::new(halves))?;
        Ok(Merge(Some(pair)))
    }

    /// Older files write both halves in one string, with a space between them.
    fn visit_str<E>(self, pair: &str) -> Result<Merge, E> {
        Ok(Merge(pair.split_once(' ').map(|(left, right)| (left.into(), right.into()))))
    }
}
