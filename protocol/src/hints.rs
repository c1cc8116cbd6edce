//! What a caller probably meant by a name that is not known.

use crate::excerpt;

/// Below this likeness a hint would mislead more often than help.
const LEAST_LIKENESS: f64 = 0.55;
/// A name of this many letters that begins a known one is taken for its short form.
const SHORTEST_STEM: usize = 4;

/// Gavel's name for a thing, and the words that neighbouring APIs have for it.
const SYNONYMS: [(&str, &[&str]); 15] = [
    ("true", &["yes"]),
    ("false", &["no"]),
    ("noul", &["boolean", "bool", "predicate", "binary", "yes_no", "yesno", "yes/no"]),
    ("choice", &["enum", "select", "classification", "category", "multiple_choice"]),
    ("score", &["rating", "scale", "likert", "ordinal", "number", "integer"]),
    ("state", &["input", "prompt", "context", "text", "messages", "content", "document"]),
    ("states", &["inputs", "state", "batch"]),
    ("input", &["state", "prompt", "messages"]),
    ("criteria", &["options", "choices", "levels", "labels"]),
    ("instructions", &["question", "prompt", "text", "description"]),
    ("question", &["instructions"]),
    ("options", &["criteria", "choices"]),
    ("choices", &["criteria", "options"]),
    ("levels", &["criteria"]),
    ("predicate", &["noul", "boolean", "bool"]),
];

/// The known name that `name` is another word for, or a misspelling of. `None` if none is near.
pub fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = excerpt(name).to_lowercase();
    let is_meant =
        |ours: &&str| SYNONYMS.iter().any(|(word, others)| word == ours && others.contains(&&*name));
    let is_shortened = |ours: &&str| name.len() >= SHORTEST_STEM && ours.to_lowercase().starts_with(&name);
    let likeness = |known: &str| strsim::normalized_damerau_levenshtein(&name, &known.to_lowercase());
    let likest = || known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let misspelt = || likest().filter(|known| likeness(known) >= LEAST_LIKENESS);
    known
        .iter()
        .copied()
        .find(is_meant)
        .or_else(misspelt)
        .or_else(|| known.iter().copied().find(is_shortened))
}

/// Completes a refusal of a field.
pub(crate) fn about_field(name: &str, known: &[&str]) -> String {
    if name == "temperature" {
        return "the server's operator sets it, with --temperature".into();
    }
    match nearest(name, known) {
        Some(nearest) => format!("the nearest known name is `{nearest}`"),
        None => format!("the fields here are {}", known.join(", ")),
    }
}

/// Completes a refusal of a value. It is empty if none is near.
pub(crate) fn about_value(value: &str, known: &[&str]) -> String {
    nearest(value, known).map(|nearest| format!("; the nearest is `{nearest}`")).unwrap_or_default()
}
