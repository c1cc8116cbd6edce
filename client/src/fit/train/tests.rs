use gavel_protocol::fitted::Head;
use gavel_protocol::{Content, first_maximum};

use super::*;
use crate::short_hash;

struct Point {
    features: Vec<f32>,
    label: usize,
    state: String,
}

/// Roughly normal, and the same for the same name.
fn noise(name: &str) -> f32 {
    let digits = short_hash(name);
    (digits.chars().filter_map(|digit| digit.to_digit(16)).sum::<u32>() as f32 - 240.0) / 26.0
}

/// Feature `label` is raised by `signal`. The features have very different means and scales, and the last is constant.
fn points(set: &str, count: usize, options: usize, width: usize, signal: f32) -> Vec<Point> {
    let point = |number: usize| {
        let label = number % options;
        let feature = |at: usize| {
            let value = noise(&format!("{set} {number} {at}")) + if at == label { signal } else { 0.0 };
            if at + 1 == width { 7.0 } else { 50.0 * at as f32 + value * (1 + at % 3 * 20) as f32 }
        };
        Point {
            features: (0..width).map(feature).collect(),
            label,
            state: short_hash(&format!("{set} {number}")),
        }
    };
    (0..count).map(point).collect()
}

fn material(points: &[Point], options: usize) -> Material<'_> {
    let examples = points.iter().map(|point| Example {
        features: &point.features,
        label: point.label,
        state: &point.state,
    });
    Material {
        options,
        examples: examples.collect(),
        names: Vec::new(),
        unlabelled: Vec::new(),
        outsiders: Vec::new(),
    }
}

fn train_on(points: &[Point], options: usize) -> Trained {
    train(&material(points, options), &ProgressBar::hidden())
}

fn read(trained: &Trained, features: &[f32]) -> gavel_protocol::fitted::Reading {
    let head = Head {
        id: String::new(),
        question: Content::Null,
        states: None,
        training: None,
        biases: trained.biases.clone(),
        weights: trained.weights.clone(),
        space: Some(trained.space.clone()),
        familiarity: Some(trained.familiarity.clone()),
    };
    head.read(features)
}

fn probabilities(trained: &Trained, point: &Point) -> Vec<f64> {
    read(trained, &point.features).logits.iter().map(|&logit| f64::from(logit).exp()).collect()
}

/// The share answered rightly, and the share that the head claims.
fn right_and_claimed(trained: &Trained, points: &[Point]) -> (f64, f64) {
    let mut right = 0.0;
    let mut claimed = 0.0;
    for point in points {
        let answer = probabilities(trained, point);
        right += f64::from(first_maximum(&answer) == point.label);
        claimed += answer[first_maximum(&answer)];
    }
    (right / points.len() as f64, claimed / points.len() as f64)
}

fn held_out_accuracy(trained: &Trained, points: &[Point]) -> f64 {
    let right = trained
        .held_out
        .iter()
        .zip(points)
        .filter(|(guess, point)| first_maximum(guess.as_ref().unwrap()) == point.label);
    right.count() as f64 / points.len() as f64
}

#[test]
fn a_head_is_accurate_and_calibrated_on_new_points_with_more_labels_than_features_or_fewer() {
    for (count, width, signal) in [(400, 12, 2.0), (80, 100, 4.0)] {
        let labelled = points("train", count, 4, width, signal);
        let trained = train_on(&labelled, 4);
        let (right, claimed) = right_and_claimed(&trained, &points("test", 600, 4, width, signal));
        assert!(right > 0.75 && (right - claimed).abs() < 0.08, "{count}: {right} right, {claimed} claimed");
        assert!((held_out_accuracy(&trained, &labelled) - right).abs() < 0.12, "{count}");
    }
}

#[test]
fn features_that_say_nothing_give_the_labels_shares_even_if_every_row_is_repeated() {
    let labelled: Vec<_> = (0..3).flat_map(|_| points("train", 60, 3, 100, 0.0)).collect();
    let trained = train_on(&labelled, 3);
    assert!(held_out_accuracy(&trained, &labelled) < 0.55);
    let (_, claimed) = right_and_claimed(&trained, &points("test", 90, 3, 100, 0.0));
    assert!(claimed < 0.5, "{claimed}");
}

#[test]
fn the_order_of_the_examples_changes_no_bit() {
    let mut labelled = points("train", 40, 3, 50, 3.0);
    let forwards = train_on(&labelled, 3);
    labelled.reverse();
    let backwards = train_on(&labelled, 3);
    assert_eq!(forwards.weights, backwards.weights);
    assert_eq!(forwards.biases, backwards.biases);
    assert!(forwards.held_out.iter().eq(backwards.held_out.iter().rev()));
}

#[test]
fn an_option_with_no_labels_never_wins_and_four_labels_claim_no_certainty() {
    let labelled = points("train", 4, 2, 3, 30.0);
    let trained = train_on(&labelled, 3);
    for point in points("test", 30, 3, 3, 30.0).iter().chain(&labelled) {
        assert_ne!(first_maximum(&probabilities(&trained, point)), 2);
    }
    let (right, claimed) = right_and_claimed(&trained, &labelled);
    assert!(right == 1.0 && claimed < 0.99, "{right} right, {claimed} claimed");
}

#[test]
fn names_let_one_label_each_do_and_an_option_with_none_win() {
    let names = points("name", 4, 4, 8, 9.0);
    let labelled = points("train", 3, 4, 8, 9.0);
    let names = names.iter().map(|name| (&name.features[..], name.label)).collect();
    let trained = train(&Material { names, ..material(&labelled, 4) }, &ProgressBar::hidden());
    let mut unlabelled_option = points("test", 200, 4, 8, 9.0);
    unlabelled_option.retain(|point| point.label == 3);
    assert!(trained.used_names && right_and_claimed(&trained, &unlabelled_option).0 > 0.6);
}

#[test]
fn names_that_mislead_are_left_out() {
    let names = points("name", 3, 3, 20, 6.0);
    let labelled = points("train", 9, 3, 20, 6.0);
    let names = names.iter().map(|name| (&name.features[..], (name.label + 1) % 3)).collect();
    assert!(!train(&Material { names, ..material(&labelled, 3) }, &ProgressBar::hidden()).used_names);
}

#[test]
fn unlabelled_texts_improve_a_head_that_has_few_labels() {
    let labelled = points("train", 16, 4, 40, 4.0);
    let more = points("more", 400, 4, 40, 4.0);
    let unlabelled = more.iter().map(|point| &point.features[..]).collect();
    let taught = train(&Material { unlabelled, ..material(&labelled, 4) }, &ProgressBar::hidden());
    let tests = points("test", 400, 4, 40, 4.0);
    let (before, after) =
        (right_and_claimed(&train_on(&labelled, 4), &tests).0, right_and_claimed(&taught, &tests).0);
    assert!(taught.used_unlabelled && after > before + 0.03, "{before} became {after}");
}

#[test]
fn familiarity_is_even_on_the_usual_texts_and_a_far_text_gets_a_flat_answer_in_the_same_order() {
    let trained = train_on(&points("train", 300, 3, 20, 5.0), 3);
    let usual = points("test", 300, 3, 20, 5.0);
    let familiarities =
        Vec::from_iter(usual.iter().map(|point| read(&trained, &point.features).familiarity.unwrap()));
    let share_under = |limit| familiarities.iter().filter(|&&share| share < limit).count() as f64 / 300.0;
    assert!(share_under(0.05) < 0.1 && (0.35..0.65).contains(&share_under(0.5)), "{familiarities:?}");
    for far in points("far", 9, 3, 20, 60.0) {
        let answer = probabilities(&trained, &far);
        assert_eq!(
            (first_maximum(&answer), read(&trained, &far.features).familiarity),
            (far.label, Some(0.0))
        );
        assert!(answer[far.label] < 0.4, "{answer:?}");
    }
}

#[test]
fn unlabelled_texts_help_even_if_their_options_are_far_less_even_than_the_labels() {
    let uneven = |set: &str| {
        let numbered = points(set, 1000, 4, 40, 4.0).into_iter().enumerate();
        let kept = numbered.filter(|(number, point)| number / 4 % [1, 3, 6, 12][point.label] == 0);
        Vec::from_iter(kept.map(|(_, point)| point))
    };
    let (labelled, more, tests) = (points("train", 40, 4, 40, 4.0), uneven("more"), uneven("test"));
    let unlabelled = more.iter().map(|point| &point.features[..]).collect();
    let taught = train(&Material { unlabelled, ..material(&labelled, 4) }, &ProgressBar::hidden());
    let (before, after) =
        (right_and_claimed(&train_on(&labelled, 4), &tests).0, right_and_claimed(&taught, &tests).0);
    assert!(after > before + 0.03, "{before} became {after}");
}
