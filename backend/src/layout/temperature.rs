//! The temperature of each read: the checkpoint's rule, unless `--temperature` replaces it for that type.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gavel_protocol::QuestionType;
use serde_json::{Value, json};

pub struct Temperatures {
    rule: Rule,
    overrides: ByType,
}

pub type ByType = BTreeMap<QuestionType, f64>;

pub enum Rule {
    PerType {
        by_type: ByType,
        otherwise: f64,
    },
    /// max(min, a + b ln n) for a read of n labels.
    ByOptions {
        a: f64,
        b: f64,
        min: f64,
    },
    /// The value of the first bound that the number of questions does not pass; there is one more value.
    ByQuestions {
        bounds: Vec<usize>,
        values: Vec<f64>,
    },
}

impl Temperatures {
    pub fn new(rule: Rule, overrides: &ByType) -> Result<Self> {
        for &value in overrides.values() {
            positive(value, "--temperature")?;
        }
        Ok(Self { rule, overrides: overrides.clone() })
    }

    pub fn of(&self, kind: QuestionType, labels: usize, questions: usize) -> f64 {
        self.overrides.get(&kind).copied().unwrap_or_else(|| match &self.rule {
            Rule::PerType { by_type, otherwise } => *by_type.get(&kind).unwrap_or(otherwise),
            Rule::ByOptions { a, b, min } => (a + b * (labels as f64).ln()).max(*min),
            Rule::ByQuestions { bounds, values } => {
                values[bounds.partition_point(|&bound| bound < questions)]
            }
        })
    }

    /// By question type: a number, or the rule in the words of the checkpoint's own settings.
    pub fn describe(&self) -> Value {
        let described = |kind| match &self.rule {
            _ if self.overrides.contains_key(&kind) => json!(self.overrides[&kind]),
            Rule::PerType { .. } => json!(self.of(kind, 2, 1)),
            Rule::ByOptions { a, b, min } => json!({"by_options": {"a": a, "b": b, "min": min}}),
            Rule::ByQuestions { bounds, values } => {
                json!({"by_questions": {"max_questions": bounds, "temperature": values}})
            }
        };
        QuestionType::ALL.into_iter().map(|kind| (kind.name(), described(kind))).collect()
    }
}

impl Rule {
    pub fn fixed(temperature: f64) -> Self {
        Self::PerType { by_type: ByType::new(), otherwise: temperature }
    }
}

/// Reads `{"noul": 1.6}`. Errors call it `name`.
pub fn by_type(setting: &Value, name: &str) -> Result<ByType> {
    let entries =
        setting.as_object().with_context(|| format!("{name} must map question types to numbers"))?;
    let entry = |(key, value): (&String, &Value)| {
        let kind = QuestionType::from_name(key)
            .with_context(|| format!("{name} has `{key}`, which is not choice, noul or score"))?;
        Ok((kind, from_json(value, &format!("{name}: `{key}`"))?))
    };
    entries.iter().map(entry).collect()
}

pub fn from_json(setting: &Value, name: &str) -> Result<f64> {
    positive(setting.as_f64().with_context(|| format!("{name} must be a number, not {setting}"))?, name)
}

pub fn positive(temperature: f64, name: &str) -> Result<f64> {
    ensure!(
        temperature.is_finite() && temperature > 0.0,
        "{name} must be finite and positive, not {temperature}"
    );
    Ok(temperature)
}
