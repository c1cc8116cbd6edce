//! The texts whose features a fit needs, and what each is for.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gavel_protocol::Content;

use super::collect::Features;
use super::lessons::Lesson;
use super::train::{Example, Material};
use super::unlabelled::Unlabelled;
use crate::features::Asked;
use crate::query::Place;

/// Junk, and sentences in many languages about nothing that anyone would route. A model puts such texts in odd
/// places, often close to an option, so each head is shown where they lie. They are model-written.
static OUTSIDERS: LazyLock<Vec<Content>> =
    LazyLock::new(|| include_str!("outsiders.txt").lines().map(Content::from).collect());

/// Each has the text's index among its kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Labelled(usize),
    Name(usize),
    Unlabelled(usize),
    Outsider(usize),
}

pub struct Text<'a> {
    pub role: Role,
    pub place: Place<'a>,
    pub state: &'a Content,
    /// The number of each lesson that needs it, and that lesson's question.
    pub lessons: Vec<(usize, Asked<'a>)>,
}

impl Role {
    pub fn is_labelled(self) -> bool {
        matches!(self, Self::Labelled(_))
    }
}

pub fn needed<'a>(lessons: &'a [Lesson], unlabelled: &'a [Unlabelled]) -> Vec<Text<'a>> {
    let mut labelled = BTreeMap::new();
    for lesson in lessons {
        for item in &lesson.items {
            let (role, place) = (Role::Labelled(item.index), item.entry.place());
            let text = labelled.entry(item.index).or_insert(Text {
                role,
                place,
                state: &item.case.state,
                lessons: Vec::new(),
            });
            // A record may give the question an id of its own.
            let asked = (
                item.case.question(item.label).id.as_str(),
                item.case.request.written_question(item.label.question),
            );
            text.lessons.push((lesson.number, asked));
        }
    }
    let mut texts = Vec::from_iter(labelled.into_values());

    let asked = |lesson: &'a Lesson| (lesson.number, (lesson.question.id.as_str(), lesson.written));
    for lesson in lessons {
        for (index, (state, option)) in lesson.names.iter().enumerate() {
            let place = Place { file: "the options", line: option + 1 };
            texts.push(Text { role: Role::Name(index), place, state, lessons: vec![asked(lesson)] });
        }
    }
    let forms = Vec::from_iter(lessons.iter().map(Lesson::state_forms));
    let mut add_for_all = |role, place, state| {
        let readers = lessons.iter().zip(&forms).filter(|(_, forms)| forms.arrange(state).is_some());
        // Questions in one request need different ids.
        let mut groups: Vec<Vec<(usize, Asked)>> = Vec::new();
        for lesson @ (_, (id, _)) in readers.map(|(lesson, _)| asked(lesson)) {
            match groups.iter_mut().find(|group| group.iter().all(|(_, (other, _))| *other != id)) {
                Some(group) => group.push(lesson),
                None => groups.push(vec![lesson]),
            }
        }
        texts.extend(groups.into_iter().map(|lessons| Text { role, place, state, lessons }));
    };
    for (index, Unlabelled { file, line, state }) in unlabelled.iter().enumerate() {
        add_for_all(Role::Unlabelled(index), Place { file, line: *line }, state);
    }
    for (index, state) in OUTSIDERS.iter().enumerate() {
        add_for_all(Role::Outsider(index), Place { file: "the examples of junk", line: index + 1 }, state);
    }
    texts
}

/// Gathers what a lesson learns from. There were so many `unlabelled` texts.
pub fn material<'a>(lesson: &'a Lesson, unlabelled: usize, features: &'a Features) -> Material<'a> {
    let of = |role| features.get(&(lesson.number, role)).map(|features| &features[..]);
    let names = lesson
        .names
        .iter()
        .enumerate()
        .filter_map(|(index, &(_, option))| Some((of(Role::Name(index))?, option)));
    let examples = lesson.items.iter().map(|item| Example {
        features: of(Role::Labelled(item.index)).expect("refused rows have been left out"),
        label: item.option,
        state: &item.state,
    });
    Material {
        options: lesson.question.options.len(),
        examples: examples.collect(),
        names: names.collect(),
        unlabelled: (0..unlabelled).filter_map(|index| of(Role::Unlabelled(index))).collect(),
        outsiders: (0..OUTSIDERS.len()).filter_map(|index| of(Role::Outsider(index))).collect(),
    }
}
