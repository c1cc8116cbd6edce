//! BERT's normaliser and pre-tokenizer, for plain ASCII text.
//!
//! The library tracks where each byte came from, and looks every character up in Unicode's tables. That takes
//! several times as long as finding the tokens. In plain ASCII no byte moves, so none of it is needed.

use std::borrow::Cow;

use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

/// Gives the normalised text, or `None` unless both steps are BERT's and the text is plain.
pub fn normalized<'a>(
    normalizer: Option<&NormalizerWrapper>,
    pre_tokenizer: Option<&PreTokenizerWrapper>,
    text: &'a str,
) -> Option<Cow<'a, str>> {
    let (NormalizerWrapper::BertNormalizer(bert), PreTokenizerWrapper::BertPreTokenizer(_)) =
        (normalizer?, pre_tokenizer?)
    else {
        return None;
    };
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t' | b'\n' | b'\r'));
    is_plain.then(|| if bert.lowercase { text.to_ascii_lowercase().into() } else { text.into() })
}

/// Gives each word of a plain text, with its offset. A word is a run of letters and digits, or one other mark.
pub fn words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let runs =
        text.as_bytes().chunk_by(|left, right| left.is_ascii_alphanumeric() && right.is_ascii_alphanumeric());
    let placed = runs.scan(0, move |end, run| {
        let start = *end;
        *end += run.len();
        Some((start, &text[start..*end]))
    });
    placed.filter(|(_, word)| !word.trim_ascii().is_empty())
}

#[cfg(test)]
mod tests {
    use tokenizers::normalizers::BertNormalizer;
    use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
    use tokenizers::{
        NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    };

    use super::*;

    fn words_of_the_library(normalizer: &NormalizerWrapper, text: &str) -> Vec<(usize, String)> {
        let mut text = NormalizedString::from(text);
        normalizer.normalize(&mut text).unwrap();
        let mut text = PreTokenizedString::from(text);
        BertPreTokenizer.pre_tokenize(&mut text).unwrap();
        let words = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        words.into_iter().map(|(word, (start, _), _)| (start, word.to_owned())).collect()
    }

    #[test]
    fn every_text_that_is_taken_has_the_librarys_words_and_offsets() {
        let pre_tokenizer = BertPreTokenizer.into();
        for settings in 0..8 {
            let [cleans, strips_accents, lowercases] = [1, 2, 4].map(|bit| settings & bit != 0);
            let normalizer = BertNormalizer::new(cleans, true, Some(strips_accents), lowercases).into();
            let mut taken = 0;
            for mark in '\0'..='\u{ff}' {
                let text = format!("{mark}Top{mark}up 2{mark}{mark} CARDS {mark} no?{mark}");
                let Some(normalized) = normalized(Some(&normalizer), Some(&pre_tokenizer), &text) else {
                    continue;
                };
                let words: Vec<_> =
                    words(&normalized).map(|(start, word)| (start, word.to_owned())).collect();
                assert_eq!(words, words_of_the_library(&normalizer, &text), "{text:?}");
                taken += 1;
            }
            assert_eq!(taken, 98);
        }
    }
}
