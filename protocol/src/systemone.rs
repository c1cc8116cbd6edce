//! The body of `POST /v1/systemone`.

use crate::fields::{Fields, TEXT_ONLY, content_or_null, nearest, wrong_kind};
use crate::{Content, Criteria, Error, Question, QuestionType, Request, Route, excerpt};
use crate::{MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS};

pub(crate) fn parse(body: &[u8], max_proxy_tokens: usize) -> Result<Request, Error> {
    let (mut fields, proxy_tokens) =
        Fields::from_body(body, &["state", "questions", "model", "orderings"], max_proxy_tokens)?;
    Ok(Request {
        route: Route::SystemOne,
        state: fields.content("state")?,
        questions: questions(fields.required("questions")?)?,
        model: fields.model()?,
        orderings: fields.orderings()?,
        proxy_tokens,
    })
}

fn questions(value: Content) -> Result<Vec<Question>, Error> {
    let Content::Object(entries) = value else {
        return Err(wrong_kind("questions", "an object of questions by id", &value));
    };
    if !(1..=MAX_QUESTIONS).contains(&entries.len()) {
        let count = entries.len();
        return Err(Error::invalid(format!(
            "questions: has {count}; send 1 to {MAX_QUESTIONS} in a request"
        )));
    }
    entries.into_iter().map(|(id, value)| question(id, value)).collect()
}

pub(crate) fn question(id: String, value: Content) -> Result<Question, Error> {
    if id.is_empty() {
        return Err(Error::invalid("questions: an id is empty; give every question a name"));
    }
    let path = format!("questions.{}", excerpt(&id));
    let mut fields = Fields::from_object(&path, value, &["type", "instructions", "criteria"])?;
    let instructions = fields.optional("instructions");
    let instructions =
        instructions.map(|value| content_or_null(&fields.path("instructions"), value)).transpose()?;
    let criteria_path = fields.path("criteria");
    let criteria = match question_type(&mut fields)? {
        QuestionType::Choice => choice(&criteria_path, fields.required("criteria")?)?,
        QuestionType::Score => score(&criteria_path, fields.required("criteria")?)?,
        QuestionType::Noul => noul(&criteria_path, fields.optional("criteria"))?,
    };
    if let Criteria::Noul { no, yes } = &criteria
        && [&instructions, no, yes].into_iter().flatten().all(Content::is_blank)
    {
        return Err(Error::invalid(format!(
            "{path}: a noul needs `instructions`, or `criteria` that describe `true` or `false`"
        )));
    }
    Ok(Question { id, instructions, criteria })
}

fn question_type(fields: &mut Fields) -> Result<QuestionType, Error> {
    let path = fields.path("type");
    let name = fields.string("type")?;
    QuestionType::from_name(&name).ok_or_else(|| match name.as_str() {
        "box" => Error::invalid(format!("{path}: {TEXT_ONLY}")),
        _ => Error::invalid(format!(
            "{path}: `{}` is not choice, noul (yes or no) or score; the nearest is `{}`",
            excerpt(&name),
            nearest(&name, &QuestionType::ALL.map(QuestionType::name))
        )),
    })
}

fn choice(path: &str, value: Content) -> Result<Criteria, Error> {
    let Content::Object(options) = value else {
        return Err(wrong_kind(path, "an object of option names, each with a description or null", &value));
    };
    if !(2..=MAX_OPTIONS).contains(&options.len()) {
        let count = options.len();
        return Err(Error::invalid(format!(
            "{path}: has {count}; send 2 to {MAX_OPTIONS} options per choice"
        )));
    }
    let described = options.into_iter().map(|(name, description)| {
        let description = content_or_null(&format!("{path}.{}", excerpt(&name)), description)?;
        Ok((name, description))
    });
    described.collect::<Result<_, _>>().map(Criteria::Choice)
}

fn score(path: &str, value: Content) -> Result<Criteria, Error> {
    let Content::Array(levels) = value else {
        return Err(wrong_kind(path, "an array of levels, lowest first", &value));
    };
    if !(2..=MAX_LEVELS).contains(&levels.len()) {
        return Err(Error::invalid(format!("{path}: has {}; send 2 to {MAX_LEVELS} levels", levels.len())));
    }
    let levels = levels.into_iter().enumerate().map(|(index, level)| match level {
        Content::Null => Ok("".into()),
        level => content_or_null(&format!("{path}[{index}]"), level),
    });
    levels.collect::<Result<_, _>>().map(Criteria::Score)
}

fn noul(path: &str, value: Option<Content>) -> Result<Criteria, Error> {
    let Some(value) = value.filter(|value| *value != Content::Null) else {
        return Ok(Criteria::Noul { no: None, yes: None });
    };
    let mut sides = Fields::from_object(path, value, &["true", "false"])?;
    let mut side =
        |name| sides.optional(name).map(|value| content_or_null(&sides.path(name), value)).transpose();
    Ok(Criteria::Noul { no: side("false")?, yes: side("true")? })
}
