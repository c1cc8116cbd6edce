//! What gave an answer. This is the one place that decides whether an earlier answer is still good.

use std::collections::HashMap;

use gavel_protocol::Content;

use crate::answer::{field, text};
use crate::server::Body;

/// A response, with the fingerprint that the server sent beside it.
pub struct Stamped<R> {
    /// `None` from another maker's server, and in a version 1 resume file.
    pub fingerprint: Option<String>,
    pub response: R,
}

pub trait Response {
    /// The body that names the model and the heads, if this response has one.
    fn body(&self) -> Option<&Body>;
}

#[derive(Clone)]
pub struct Source {
    pub fingerprint: Option<String>,
    model: Option<String>,
    /// By question id, the fitted file that answered, if one did.
    heads: HashMap<String, Option<String>>,
}

impl Source {
    pub fn of(stamped: &Stamped<impl Response>) -> Self {
        let part = |name| stamped.response.body()?.get(name);
        let mut heads = HashMap::new();
        if let Some(Content::Object(answers)) = part("answers") {
            heads
                .extend(answers.iter().map(|(id, answer)| (id.clone(), field(answer, "x_fitted").map(text))));
        }
        Self { fingerprint: stamped.fingerprint.clone(), model: part("model").map(text), heads }
    }

    /// Whether an answer from `earlier` may stand beside the answers from here.
    ///
    /// Without a fingerprint, the model's name and the heads are all that there is to go by.
    pub fn accepts(&self, earlier: &Self) -> bool {
        let has_same_head = |(id, head)| self.heads.get(id).is_none_or(|present| present == head);
        self.model == earlier.model
            && match earlier.fingerprint {
                Some(_) => self.fingerprint == earlier.fingerprint,
                None => earlier.heads.iter().all(has_same_head),
            }
    }
}

impl<R> Stamped<R> {
    pub fn map<S>(self, change: impl FnOnce(R) -> S) -> Stamped<S> {
        Stamped { fingerprint: self.fingerprint, response: change(self.response) }
    }
}

impl Response for Body {
    fn body(&self) -> Option<&Body> {
        Some(self)
    }
}
