//! The body of `POST /v1/systemone`.

use crate::fields::{Fields, TEXT_ONLY, content_or_null, wrong_kind};
use crate::{Content, Criteria, Error, Question, QuestionType, Request, Route, excerpt};
use crate::{MAX_LEVELS, MAX_OPTIONS, MOST_QUESTIONS, Rules, hints};

pub(crate) fn parse(body: &[u8], rules: &Rules) -> Result<Request, Error> {
    let (mut fields, proxy_tokens) =
        Fields::from_body(body, &["state", "questions", "model", "orderings"], rules.max_proxy_tokens)?;
    Ok(Request {
        route: Route::SystemOne,
        state: fields.content("state")?,
        questions: questions(fields.required("questions")?, rules)?,
        model: fields.model()?,
        orderings: fields.orderings()?,
        proxy_tokens,
    })
}

pub(crate) fn questions(value: Content, rules: &Rules) -> Result<Vec<Question>, Error> {
    let Content::Object(entries) = value else {
        return Err(wrong_kind("questions", "an object of questions by id", &value));
    };
    check_question_count(entries.len(), rules)?;
    entries.into_iter().map(|(id, value)| question(id, value, rules)).collect()
}

pub(crate) fn check_question_count(count: usize, rules: &Rules) -> Result<(), Error> {
    let limit = rules.max_questions;
    let advice = match count {
        _ if (1..=limit).contains(&count) => return Ok(()),
        1..=MOST_QUESTIONS if rules.hosted => ", or raise --max-questions",
        1..=MOST_QUESTIONS => ", or start the server with --max-questions or --compat hosted",
        _ => "",
    };
    Err(Error::invalid(format!("questions: has {count}; send 1 to {limit} in a request{advice}")))
}

pub(crate) fn question(id: String, value: Content, rules: &Rules) -> Result<Question, Error> {
    if id.is_empty() {
        return Err(Error::invalid("questions: an id is empty; give every question a name"));
    }
    let path = format!("questions.{}", excerpt(&id));
    let mut fields = Fields::from_object(&path, value, &["type", "instructions", "criteria"])?;
    let instructions = fields.optional("instructions");
    let instructions =
        instructions.map(|value| content_or_null(|| fields.path("instructions"), value)).transpose()?;
    let criteria_path = fields.path("criteria");
    let criteria = match question_type(&mut fields)? {
        QuestionType::Choice => choice(&criteria_path, fields.required("criteria")?, rules)?,
        QuestionType::Score => score(&criteria_path, fields.required("criteria")?, rules)?,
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
            "{path}: `{}` is not choice, noul (yes or no) or score{}",
            excerpt(&name),
            hints::about_value(&name, &QuestionType::ALL.map(QuestionType::name))
        )),
    })
}

fn choice(path: &str, value: Content, rules: &Rules) -> Result<Criteria, Error> {
    let Content::Object(options) = value else {
        return Err(wrong_kind(path, "an object of option names, each with a description or null", &value));
    };
    check_option_count(path, options.len(), MAX_OPTIONS, "options per choice", rules)?;
    let described = options.into_iter().map(|(name, description)| {
        let description = content_or_null(|| format!("{path}.{}", excerpt(&name)), description)?;
        Ok((name, description))
    });
    described.collect::<Result<_, _>>().map(Criteria::Choice)
}

fn score(path: &str, value: Content, rules: &Rules) -> Result<Criteria, Error> {
    let Content::Array(levels) = value else {
        return Err(wrong_kind(path, "an array of levels, lowest first", &value));
    };
    check_option_count(path, levels.len(), MAX_LEVELS, "levels", rules)?;
    let levels = levels.into_iter().enumerate().map(|(index, level)| match level {
        Content::Null => Ok("".into()),
        level => content_or_null(|| format!("{path}[{index}]"), level),
    });
    levels.collect::<Result<_, _>>().map(Criteria::Score)
}

pub(crate) fn check_option_count(
    path: &str,
    count: usize,
    most: usize,
    what: &str,
    rules: &Rules,
) -> Result<(), Error> {
    let fewest = rules.fewest_options();
    if (fewest..=most).contains(&count) {
        return Ok(());
    }
    let advice = if count == 1 { ", or start the server with --compat hosted" } else { "" };
    Err(Error::invalid(format!("{path}: has {count}; send {fewest} to {most} {what}{advice}")))
}

fn noul(path: &str, value: Option<Content>) -> Result<Criteria, Error> {
    let Some(value) = value.filter(|value| *value != Content::Null) else {
        return Ok(Criteria::Noul { no: None, yes: None });
    };
    let mut sides = Fields::from_object(path, value, &["true", "false"])?;
    let mut side =
        |name| sides.optional(name).map(|value| content_or_null(|| sides.path(name), value)).transpose();
    Ok(Criteria::Noul { no: side("false")?, yes: side("true")? })
}
