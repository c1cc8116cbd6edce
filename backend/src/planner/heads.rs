//! The fitted heads that are served, found by their questions.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::fitted::{
    self, Basis, Expectation, Familiarity, Fitted, QuestionKey, Reading, StateForms,
};
use gavel_protocol::link::{FittedFile, ServedHead, Wanted};
use gavel_protocol::{Error, FittedAnswer, Request, excerpt, first_maximum};
use indexmap::IndexMap;

#[derive(Default)]
pub struct Heads {
    /// In the order of the files, so that a refusal always names the same head.
    by_question: IndexMap<QuestionKey, Arc<Head>>,
    /// Each file's name and hash.
    pub files: Vec<String>,
    pub served: Vec<ServedHead>,
}

pub struct Head {
    pub expects: Expectation,
    fitted: fitted::Head,
    /// Its place among its model's heads.
    index: usize,
}

impl Head {
    /// Gives the logits for a state's features, and what the answer says of this head.
    pub fn read(&self, features: &[f32]) -> (Vec<f32>, FittedAnswer) {
        let Reading { logits, familiarity } = self.fitted.read(features);
        let option = first_maximum(&Vec::from_iter(logits.iter().copied().map(f64::from)));
        (logits, FittedAnswer { head: self.index, option, familiarity })
    }
}

/// Who reads the features of a request's state.
#[derive(Default)]
pub enum FeatureReaders {
    #[default]
    None,
    /// By question: the head that answers it, if one does.
    Heads(Vec<Option<Arc<Head>>>),
    /// The features of every question are the result.
    Caller,
}

impl FeatureReaders {
    /// By question: whether its features are read. It is empty if none are.
    pub fn which(&self, questions: usize) -> Vec<bool> {
        match self {
            Self::None => Vec::new(),
            Self::Heads(heads) => heads.iter().map(Option::is_some).collect(),
            Self::Caller => vec![true; questions],
        }
    }

    /// By question. It is empty if no head answers any.
    pub fn heads(&self) -> &[Option<Arc<Head>>] {
        if let Self::Heads(heads) = self { heads } else { &[] }
    }

    /// How many copies of the parsed state there may be while its rows are written.
    pub fn state_copies(&self) -> u64 {
        let mut forms = self.heads().iter().flatten().filter_map(|head| head.expects.states());
        1 + u64::from(forms.any(StateForms::reorders_keys))
    }
}

impl Heads {
    /// Reads the heads of one model, and checks that they were made for it.
    ///
    /// `basis` is the model's, or why it can have no heads. `width` is that of its hidden states.
    pub fn load(
        files: &[FittedFile],
        basis: Result<&Basis, &str>,
        version_1_digest: &str,
        width: usize,
    ) -> Result<Self> {
        let mut heads = Self::default();
        for file in files {
            let added = heads.add(file, basis, version_1_digest, width);
            added.with_context(|| format!("--fitted {}", file.path.display()))?;
        }
        Ok(heads)
    }

    pub fn readers(&self, request: &Request, wanted: Wanted) -> Result<FeatureReaders, Error> {
        Ok(match wanted {
            Wanted::Features => FeatureReaders::Caller,
            Wanted::UnfittedAnswers | Wanted::UnfittedCount => FeatureReaders::None,
            Wanted::Answers | Wanted::Count => {
                let heads = self.assign(request)?;
                if heads.iter().any(Option::is_some) {
                    FeatureReaders::Heads(heads)
                } else {
                    FeatureReaders::None
                }
            }
        })
    }

    /// Gives the head that answers each question, if one does. A question that just misses a head is refused.
    fn assign(&self, request: &Request) -> Result<Vec<Option<Arc<Head>>>, Error> {
        if self.by_question.is_empty() {
            return Ok(Vec::new());
        }
        let mut assigned = Vec::new();
        for (index, question) in request.questions.iter().enumerate() {
            let head = self.by_question.get(&QuestionKey::of(question));
            if head.is_none() {
                for other in self.by_question.values() {
                    other.expects.refuse_near_miss(question, &request.field_of(index))?;
                }
            }
            assigned.push(head.cloned());
        }
        Ok(assigned)
    }

    fn add(
        &mut self,
        file: &FittedFile,
        basis: Result<&Basis, &str>,
        version_1_digest: &str,
        width: usize,
    ) -> Result<()> {
        let served = basis.map_err(|reason| anyhow::anyhow!("{reason}"))?;
        let fitted = Fitted::parse(&file.text)?;
        let digest = if fitted.version() == 1 { version_1_digest } else { &served.digest };
        let Fitted { basis, heads } = fitted;
        ensure!(
            basis.digest == digest,
            "it was made for other weights, those of {}, and this is {}; serve that model, or run `gavel fit` again",
            excerpt(&basis.model),
            served.model
        );
        ensure!(
            basis.layout == served.layout,
            "it was made for the `{}` layout, and this is `{}`; change --layout, or run `gavel fit` again",
            excerpt(&basis.layout),
            served.layout
        );
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        let name = fitted::name_with_hash(&name, &file.text);
        for fitted in heads {
            let question = fitted.check(width)?;
            let index = self.served.len();
            self.served.push(ServedHead {
                file: name.clone(),
                question: fitted.id.clone(),
                kind: question.criteria.question_type(),
                // These become labels of metrics, and a score's level may be a whole paragraph.
                options: question.criteria.option_names().iter().map(|name| excerpt(name)).collect(),
                training: fitted.training.clone(),
                expected_unfamiliar_share: fitted
                    .familiarity
                    .as_ref()
                    .map(Familiarity::expected_unfamiliar_share),
            });
            let expects = Expectation::new(name.clone(), question, fitted.states.clone());
            let key = expects.key();
            if let Some(other) = self.by_question.get(&key) {
                let (file, id) = (other.expects.file(), excerpt(&fitted.id));
                bail!("{file} already has a head for `{id}`; serve only one");
            }
            self.by_question.insert(key, Arc::new(Head { expects, fitted, index }));
        }
        self.files.push(name);
        Ok(())
    }
}
