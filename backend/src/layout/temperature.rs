//! The temperature of each read: the checkpoint's rule, unless `--temperature` replaces it for that type.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gavel_protocol::QuestionType;
use serde::Deserialize;
use serde_json::{Value, json};

pub struct Temperatures {
    rule: Rule,
    overrides: ByType,
}

pub type ByType = BTreeMap<QuestionType, f64>;

/// A temperature in a checkpoint's settings, which is finite and positive.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Temperature(f64);

/// A setting such as `{"noul": 1.6}`. Its keys are read as strings, because only then do errors name them.
#[derive(Deserialize)]
#[serde(try_from = "BTreeMap<String, Temperature>")]
pub struct ByTypeSetting(pub ByType);

/// Laya's classes of questions: each one's name, and the most options in it.
pub const BUCKETS: [(&str, usize); 4] = [("2", 2), ("3-5", 5), ("6-10", 10), ("11+", usize::MAX)];

pub enum Rule {
    /// Each type has a value for each of [`BUCKETS`].
    ByBuckets(BTreeMap<QuestionType, [f64; BUCKETS.len()]>),
    PerType {
        by_type: ByType,
        otherwise: f64,
    },
    /// max(min, a + b ln n) for a read of n labels. This is `T_of_options` in Decider's temperature.py.
    ByOptions {
        a: f64,
        b: f64,
        min: f64,
    },
    /// The temperature is `values[i]` for the first `bounds[i]` that the number of questions does not exceed.
    /// The last value is for a request that exceeds them all.
    ByQuestions {
        bounds: Vec<usize>,
        values: Vec<f64>,
    },
}

impl Temperatures {
    pub fn new(rule: Rule, overrides: &ByType) -> Result<Self> {
        for &value in overrides.values() {
            Temperature::try_from(value).context("--temperature is not valid")?;
        }
        Ok(Self { rule, overrides: overrides.clone() })
    }

    pub fn of(&self, kind: QuestionType, labels: usize, questions: usize) -> f64 {
        if let Some(&temperature) = self.overrides.get(&kind) {
            return temperature;
        }
        match &self.rule {
            Rule::PerType { by_type, otherwise } => *by_type.get(&kind).unwrap_or(otherwise),
            Rule::ByBuckets(values) => values[&kind][BUCKETS.partition_point(|&(_, most)| most < labels)],
            Rule::ByOptions { a, b, min } => (a + b * (labels as f64).ln()).max(*min),
            Rule::ByQuestions { bounds, values } => {
                debug_assert_eq!(values.len(), bounds.len() + 1);
                values[bounds.partition_point(|&bound| bound < questions)]
            }
        }
    }

    /// Describes each question type's temperature: as a number, or as the rule in the checkpoint's settings.
    pub fn describe(&self) -> Value {
        let described = |kind| match &self.rule {
            _ if self.overrides.contains_key(&kind) => json!(self.overrides[&kind]),
            Rule::PerType { by_type, otherwise } => json!(by_type.get(&kind).unwrap_or(otherwise)),
            Rule::ByBuckets(values) => match values[&kind] {
                [first, rest @ ..] if rest.iter().all(|&other| other == first) => json!(first),
                values => {
                    let by_name: Value = BUCKETS.iter().map(|&(name, _)| name).zip(values).collect();
                    json!({"by_option_count": by_name})
                }
            },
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

impl Temperature {
    pub fn get(self) -> f64 {
        self.0
    }
}

impl Default for Temperature {
    fn default() -> Self {
        Self(1.0)
    }
}

impl TryFrom<BTreeMap<String, Temperature>> for ByTypeSetting {
    type Error = anyhow::Error;

    fn try_from(by_name: BTreeMap<String, Temperature>) -> Result<Self> {
        let mut by_type = ByType::new();
        for (name, temperature) in by_name {
            let kind = QuestionType::from_name(&name)
                .with_context(|| format!("`{name}` is not choice, noul or score"))?;
            by_type.insert(kind, temperature.get());
        }
        Ok(Self(by_type))
    }
}

impl TryFrom<f64> for Temperature {
    type Error = anyhow::Error;

    fn try_from(value: f64) -> Result<Self> {
        ensure!(value.is_finite() && value > 0.0, "a temperature must be finite and positive, not {value}");
        Ok(Self(value))
    }
}
