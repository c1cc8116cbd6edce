//! The words of a byte-level tokenizer, for ASCII text.
//!
//! The library copies each word, with an offset for every byte, once for each step. In ASCII no byte moves, so the
//! same patterns can cut the text where it lies. A busy server tokenizes even the requests that it then refuses.

use std::sync::LazyLock;

use tokenizers::utils::SysRegex;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, Result, SplitDelimiterBehavior};

/// The pattern that the library's `ByteLevel` has built in.
static GPT2_WORD: LazyLock<SysRegex> = LazyLock::new(|| {
    SysRegex::new(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
        .expect("the pattern is valid")
});
static DIGIT: LazyLock<SysRegex> = LazyLock::new(|| SysRegex::new("[0-9]").expect("the pattern is valid"));

/// Gives the patterns that cut `text` into words, in order, or `None` if the library's steps would do anything else.
pub fn patterns<'a>(
    normalizer: Option<&NormalizerWrapper>,
    pre_tokenizer: Option<&'a PreTokenizerWrapper>,
    text: &str,
) -> Option<Vec<&'a SysRegex>> {
    let steps = match pre_tokenizer? {
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref(),
        step => std::slice::from_ref(step),
    };
    let (PreTokenizerWrapper::ByteLevel(byte_level), earlier_steps) = steps.split_last()? else {
        return None;
    };
    let is_unchanged = matches!(normalizer, None | Some(NormalizerWrapper::NFC(_))) && text.is_ascii();
    if !is_unchanged || byte_level.add_prefix_space {
        return None;
    }
    let earlier = earlier_steps.iter().map(|step| match step {
        PreTokenizerWrapper::Digits(digits) if digits.individual_digits => Some(&*DIGIT),
        PreTokenizerWrapper::Split(split) if split.behavior == SplitDelimiterBehavior::Isolated => {
            Some(&split.regex)
        }
        _ => None,
    });
    earlier.chain(byte_level.use_regex.then(|| Some(&*GPT2_WORD))).collect()
}

/// Calls `emit` with each word of `text`, in order. Each pattern cuts at both ends of its matches.
pub fn for_each_word(
    patterns: &[&SysRegex],
    text: &str,
    emit: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    let Some((pattern, later_patterns)) = patterns.split_first().filter(|_| text.len() > 1) else {
        return emit(text);
    };
    let mut start = 0;
    for cut in pattern.find_iter(text).flat_map(<[usize; 2]>::from).chain([text.len()]) {
        if start < cut {
            for_each_word(later_patterns, &text[start..cut], emit)?;
            start = cut;
        }
    }
    Ok(())
}

/// Gives the character for a byte in the vocabulary. Those that do not print are numbered in order from U+0100.
pub fn spell(byte: u8) -> char {
    let unprintable_before = match byte {
        0..=b' ' => byte,
        0x7f => b' ' + 1,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(unprintable_before)).expect("these are Latin letters")
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    use serde_json::{Value, json};
    use tokenizers::Tokenizer;

    use super::*;
    use crate::layout::tokenizer::pipeline::{Pipeline, Token};
    use crate::layout::tokenizer::words::WordCache;

    const TEXTS: &str =
        "([\\x00-\\x7f]|[ \t\r\n]{1,4}|[0-9]{1,5}|'s|'LL| the| order|Question|[.:,?]{1,3}){1,16}";

    /// A fixture's vocabulary without its added tokens, behind other steps.
    fn tokenizer(steps: &[Value]) -> Tokenizer {
        let file = include_str!("../../../../tests/fixtures/llama/tokenizer.json");
        let mut file: Value = serde_json::from_str(file).unwrap();
        file["added_tokens"] = json!([]);
        file["post_processor"] = Value::Null;
        file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
        file.to_string().parse().unwrap()
    }

    fn byte_level(adds_space: bool, uses_regex: bool) -> Value {
        json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": uses_regex})
    }

    fn split(pattern: &str, behavior: &str, inverts: bool) -> Value {
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": inverts})
    }

    #[test]
    fn ascii_has_the_librarys_tokens_and_offsets() {
        let digits = |individual: bool| json!({"type": "Digits", "individual_digits": individual});
        let words = r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+";
        let cases = [
            (true, vec![byte_level(false, true)]),
            (true, vec![byte_level(false, false)]),
            (true, vec![digits(true), byte_level(false, true)]),
            (true, vec![split(words, "Isolated", false), byte_level(false, false)]),
            (true, vec![split("e*", "Isolated", true), digits(true), byte_level(false, true)]),
            (false, vec![byte_level(true, true)]),
            (false, vec![digits(false), byte_level(false, true)]),
            (false, vec![split(" ", "MergedWithNext", false), byte_level(false, false)]),
            (false, vec![byte_level(false, true), digits(true)]),
        ];
        for (is_taken, steps) in cases {
            let library = tokenizer(&steps);
            let (normalizer, pre_tokenizer) = (library.get_normalizer(), library.get_pre_tokenizer());
            assert_eq!(patterns(normalizer, pre_tokenizer, "plain").is_some(), is_taken, "{steps:?}");
            assert!(patterns(normalizer, pre_tokenizer, "café").is_none());

            let model = library.get_model().clone();
            let pipeline =
                Pipeline::new(normalizer.cloned(), pre_tokenizer.cloned(), model, HashMap::new()).unwrap();
            let config =
                Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
            let agrees = |text: String| {
                let mut tokens = Vec::new();
                let mut keep = |token: Token| tokens.push((token.id, token.end));
                pipeline.run(&text, true, &mut WordCache::default(), &mut keep).unwrap();
                let encoding = library.encode(text, false).unwrap();
                let ends = encoding.get_offsets().iter().map(|&(_, end)| end);
                prop_assert_eq!(tokens, encoding.get_ids().iter().copied().zip(ends).collect::<Vec<_>>());
                Ok(())
            };
            TestRunner::new(config).run(&TEXTS, agrees).unwrap();
        }
    }
}
