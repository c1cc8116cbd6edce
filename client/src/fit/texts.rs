//! The texts whose features a fit needs, and what each is for.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gavel_protocol::Content;

use super::collect::Features;
use super::label_sets::LabelSet;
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
    /// The number of each set that needs it, and that set's question.
    pub sets: Vec<(usize, Asked<'a>)>,
}

impl Role {
    pub fn is_labelled(self) -> bool {
        matches!(self, Self::Labelled(_))
    }
}

pub fn needed<'a>(sets: &'a [LabelSet], unlabelled: &'a [Unlabelled]) -> Vec<Text<'a>> {
    let mut labelled = BTreeMap::new();
    for set in sets {
        for item in &set.items {
            let (role, place) = (Role::Labelled(item.index), item.entry.place());
            let text = labelled.entry(item.index).or_insert(Text {
                role,
                place,
                state: &item.case.state,
                sets: Vec::new(),
            });
            // A record may give the question an id of its own.
            let asked = (
                item.case.question(item.label).id.as_str(),
                item.case.request.written_question(item.label.question),
            );
            text.sets.push((set.number, asked));
        }
    }
    let mut texts = Vec::from_iter(labelled.into_values());

    let asked = |set: &'a LabelSet| (set.number, (set.question.id.as_str(), set.written));
    for set in sets {
        for (index, (state, option)) in set.names.iter().enumerate() {
            let place = Place { file: "the options", line: option + 1 };
            texts.push(Text { role: Role::Name(index), place, state, sets: vec![asked(set)] });
        }
    }
    let forms = Vec::from_iter(sets.iter().map(LabelSet::state_forms));
    let mut add_for_all = |role, place, state| {
        let readers = sets.iter().zip(&forms).filter(|(_, forms)| forms.arrange(state).is_some());
        // Questions in one request need different ids.
        let mut groups: Vec<Vec<(usize, Asked)>> = Vec::new();
        for set @ (_, (id, _)) in readers.map(|(set, _)| asked(set)) {
            match groups.iter_mut().find(|group| group.iter().all(|(_, (other, _))| *other != id)) {
                Some(group) => group.push(set),
                None => groups.push(vec![set]),
            }
        }
        texts.extend(groups.into_iter().map(|sets| Text { role, place, state, sets }));
    };
    for (index, Unlabelled { file, line, state }) in unlabelled.iter().enumerate() {
        add_for_all(Role::Unlabelled(index), Place { file, line: *line }, state);
    }
    for (index, state) in OUTSIDERS.iter().enumerate() {
        add_for_all(Role::Outsider(index), Place { file: "the examples of junk", line: index + 1 }, state);
    }
    texts
}

/// Gathers what a set learns from. There were so many `unlabelled` texts.
pub fn material<'a>(set: &'a LabelSet, unlabelled: usize, features: &'a Features) -> Material<'a> {
    let of = |role| features.get(&(set.number, role)).map(|features| &features[..]);
    let names = set
        .names
        .iter()
        .enumerate()
        .filter_map(|(index, &(_, option))| Some((of(Role::Name(index))?, option)));
    let examples = set.items.iter().map(|item| Example {
        features: of(Role::Labelled(item.index)).expect("refused rows have been left out"),
        label: item.option,
        state: &item.state,
    });
    Material {
        options: set.question.options.len(),
        examples: examples.collect(),
        names: names.collect(),
        unlabelled: (0..unlabelled).filter_map(|index| of(Role::Unlabelled(index))).collect(),
        outsiders: (0..OUTSIDERS.len()).filter_map(|index| of(Role::Outsider(index))).collect(),
    }
}
