//! From the backend's distributions to the answers that a caller reads.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Content, Criteria, Error, QuestionType, Request};

/// What the backend made of one request. It is checked before any of it leaves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// One a question, in the request's order.
    pub distributions: Vec<Distribution>,
    pub input_tokens: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    /// In the request's option order; false then true for a noul.
    #[serde(deserialize_with = "nulls_as_nan")]
    pub probabilities: Vec<f64>,
    /// Each level's own p(yes), for a score read level by level; otherwise empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "nulls_as_nan")]
    pub level_fit: Vec<f64>,
    /// The share of option orders with the same winner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement: Option<f64>,
    /// The head that gave it, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fitted: Option<FittedAnswer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FittedAnswer {
    /// An index into the model's heads.
    pub head: usize,
    /// The most probable option, as an index into the head's own.
    pub option: usize,
    pub familiarity: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Response {
    pub model: String,
    pub answers: IndexMap<String, Answer>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub input_tokens: usize,
    pub output_tokens: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Answer {
    Choice {
        choice: String,
        probabilities: IndexMap<String, f64>,
        confidence: f64,
        x_p_max: f64,
        certainty: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        x_agreement: Option<f64>,
    },
    Noul {
        noul: f64,
        probabilities: IndexMap<String, f64>,
    },
    Score {
        score: f64,
        probabilities: IndexMap<String, f64>,
        legend: IndexMap<String, Content>,
        confidence: f64,
        x_p_max: f64,
        certainty: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        level_fit: Option<IndexMap<String, f64>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        fit_mass: Option<f64>,
    },
}

impl Response {
    /// Fails if any answer is missing or is not a distribution over its question's options.
    pub fn new(request: &Request, model: &str, outcome: &Outcome) -> Result<Self, Error> {
        let asked = request.questions.len();
        let answered = outcome.distributions.len();
        if asked != answered {
            return Err(Error::internal(format!("the model gave {answered} answers to {asked} questions")));
        }
        let mut answers = IndexMap::with_capacity(asked);
        for (index, (question, distribution)) in
            request.questions.iter().zip(&outcome.distributions).enumerate()
        {
            if !distribution.fits(question.criteria.option_count()) {
                let field = request.field_of(index);
                return Err(Error::internal(format!("{field}: the model's answer is missing or not finite")));
            }
            answers.insert(question.id.clone(), Answer::new(&question.criteria, distribution));
        }
        let usage = Usage { input_tokens: outcome.input_tokens, output_tokens: 0 };
        Ok(Self { model: model.into(), answers, usage })
    }
}

impl Distribution {
    /// Gives a choice's or a score's `confidence`, or a noul's larger probability. It must fit its question.
    pub fn confidence(&self, kind: QuestionType) -> f64 {
        let p = &self.probabilities;
        let n = p.len() as f64;
        let top = first_maximum(p);
        // With one option every formula is 0 over 0.
        if p.len() == 1 {
            return 1.0;
        }
        let confidence = match kind {
            QuestionType::Noul => p[top],
            QuestionType::Choice => (n * p[top] - 1.0) / (n - 1.0),
            QuestionType::Score => {
                let spread = p.iter().enumerate().map(|(i, p)| p * i.abs_diff(top) as f64).sum::<f64>();
                let uniform_spread =
                    (0..p.len()).map(|i| (i as f64 - (n - 1.0) / 2.0).abs()).sum::<f64>() / n;
                1.0 - spread / uniform_spread
            }
        };
        confidence.clamp(0.0, 1.0)
    }

    fn fits(&self, options: usize) -> bool {
        let mut numbers = self.probabilities.iter().chain(&self.level_fit).chain(&self.agreement);
        self.probabilities.len() == options
            && [0, options].contains(&self.level_fit.len())
            && numbers.all(|p| (0.0..=1.0).contains(p))
            && (self.probabilities.iter().sum::<f64>() - 1.0).abs() <= 1e-9
    }
}

impl Answer {
    fn new(criteria: &Criteria, distribution: &Distribution) -> Self {
        debug_assert!(distribution.fits(criteria.option_count()));
        let p = &distribution.probabilities;
        let n = p.len() as f64;
        let top = first_maximum(p);
        // The entropy is summed in rising order, so that the order of the options cannot change a bit of it.
        let mut terms: Vec<f64> = p.iter().filter(|&&p| p > 0.0).map(|p| -p * p.ln()).collect();
        terms.sort_by(f64::total_cmp);
        let entropy: f64 = terms.iter().sum();
        let certainty = if p.len() == 1 { 1.0 } else { (1.0 - entropy / n.ln()).clamp(0.0, 1.0) };
        let confidence = distribution.confidence(criteria.question_type());
        match criteria {
            Criteria::Noul { .. } => Self::Noul {
                noul: p[1],
                probabilities: [("false".into(), p[0]), ("true".into(), p[1])].into(),
            },
            Criteria::Choice(options) => Self::Choice {
                choice: options[top].0.clone(),
                probabilities: options.iter().map(|(name, _)| name.clone()).zip(p.iter().copied()).collect(),
                confidence,
                x_p_max: p[top],
                certainty,
                x_agreement: distribution.agreement,
            },
            Criteria::Score(levels) => {
                let mean_level: f64 = p.iter().enumerate().map(|(level, p)| p * level as f64).sum();
                let fit = Some(&distribution.level_fit).filter(|fit| !fit.is_empty());
                Self::Score {
                    score: mean_level.clamp(0.0, n - 1.0),
                    probabilities: by_level(p),
                    legend: by_level(levels),
                    confidence,
                    x_p_max: p[top],
                    certainty,
                    level_fit: fit.map(|fit| by_level(fit)),
                    fit_mass: fit.map(|fit| fit.iter().sum()),
                }
            }
        }
    }
}

/// The index of the first largest value.
pub fn first_maximum(values: &[f64]) -> usize {
    let mut best = 0;
    for (index, &value) in values.iter().enumerate() {
        if value > values[best] {
            best = index;
        }
    }
    best
}

fn by_level<T: Clone>(values: &[T]) -> IndexMap<String, T> {
    values.iter().enumerate().map(|(level, value)| (level.to_string(), value.clone())).collect()
}

/// JSON writes NaN as null. Reading it back fails one request, where a parse error would end the backend.
fn nulls_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
    Ok(Vec::<Option<f64>>::deserialize(deserializer)?.into_iter().map(|p| p.unwrap_or(f64::NAN)).collect())
}
