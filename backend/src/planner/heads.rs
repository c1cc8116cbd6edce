//! The fitted heads that are served, found by their questions.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::fitted::{self, Basis, Fitted, QuestionKey};
use gavel_protocol::link::FittedFile;
use gavel_protocol::{Criteria, Question, excerpt};

#[derive(Default)]
pub struct Heads {
    by_question: HashMap<QuestionKey, Arc<Head>>,
    /// Each file's name and hash.
    pub files: Vec<String>,
}

pub struct Head {
    /// The name and hash of the file that it came from.
    pub file: String,
    pub fitted: fitted::Head,
    criteria: Criteria,
}

impl Heads {
    /// `basis` is the served model's, or why it can have no heads. `width` is that of its hidden states.
    pub fn load(files: &[FittedFile], basis: Result<&Basis, &str>, width: usize) -> Result<Self> {
        let mut heads = Self::default();
        for file in files {
            heads.add(file, basis, width).with_context(|| format!("--fitted {}", file.path.display()))?;
        }
        Ok(heads)
    }

    pub fn find(&self, question: &Question) -> Option<&Arc<Head>> {
        if self.by_question.is_empty() {
            return None;
        }
        self.by_question.get(&QuestionKey::of(question))
    }

    pub fn questions(&self) -> Vec<QuestionKey> {
        self.by_question.keys().copied().collect()
    }

    fn add(&mut self, file: &FittedFile, basis: Result<&Basis, &str>, width: usize) -> Result<()> {
        let served = basis.map_err(|reason| anyhow::anyhow!("{reason}"))?;
        let Fitted { basis, heads } = Fitted::parse(&file.text)?;
        ensure!(
            basis.digest == served.digest,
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
            let key = QuestionKey::of(&question);
            if let Some(other) = self.by_question.get(&key) {
                bail!("{} already has a head for `{}`; serve only one", other.file, excerpt(&question.id));
            }
            let head = Head { file: name.clone(), fitted, criteria: question.criteria };
            self.by_question.insert(key, Arc::new(head));
        }
        self.files.push(name);
        Ok(())
    }
}

impl Head {
    /// For each of its logits, the option of `question` that it stands for. The question must be one that finds it.
    pub fn order_in(&self, question: &Question) -> Vec<usize> {
        let (Criteria::Choice(own), Criteria::Choice(asked)) = (&self.criteria, &question.criteria) else {
            return (0..self.criteria.option_count()).collect();
        };
        let places: HashMap<_, _> =
            asked.iter().enumerate().map(|(place, (name, _))| (name, place)).collect();
        own.iter().map(|(name, _)| places[name]).collect()
    }
}
