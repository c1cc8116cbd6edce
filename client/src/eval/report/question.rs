//! The part of the report that is about one question. Names come last on a line, since they vary in width.

use gavel_protocol::{QuestionType, excerpt};

use crate::eval::questions::{Coverage, OptionResults, QuestionResults};
use crate::terminal::{counted, percent, printable};

/// Of more options than this, those with most labels missed are shown.
const LISTED_OPTIONS: usize = 20;

pub fn headline(results: &QuestionResults) -> Vec<String> {
    let QuestionResults { question, metrics, commonest_label, commonest_answer, .. } = results;
    let fitted = results.fitted.as_ref().map(|file| format!(", fitted by {}", printable(file)));
    let mut lines = vec![
        format!(
            "Question `{}` ({}{})",
            excerpt(&question.id),
            question.kind.name(),
            fitted.unwrap_or_default()
        ),
        format!(
            "  {} right of {}, calibration error {:.3}; the commonest label, `{}`, has {}",
            percent(metrics.accuracy),
            counted(metrics.answers, "answer"),
            metrics.calibration_error,
            excerpt(&commonest_label.option),
            percent(commonest_label.share)
        ),
    ];
    if results.is_stuck {
        lines.push(format!(
            "  The model answers `{}` for {} of {} rows, so it hardly tells them apart, and no temperature mends that.",
            excerpt(&commonest_answer.option),
            commonest_answer.count,
            metrics.answers
        ));
        lines.push("  Try `gavel fit`, another wording or a larger model.".into());
    } else if metrics.accuracy <= commonest_label.share && commonest_label.share < 1.0 {
        lines.push("  That is no better than always answering the commonest label.".into());
    }
    lines
}

pub fn details(results: &QuestionResults, target_error: f64) -> Vec<String> {
    let mut lines = options(&results.by_option);
    if !results.confusions.is_empty() {
        lines.extend([String::new(), "     rows  label -> answer".into()]);
    }
    for confusion in &results.confusions {
        let count = confusion.count;
        lines.push(format!(
            "  {count:7}  {} -> {}",
            excerpt(&confusion.expected),
            excerpt(&confusion.answered)
        ));
    }
    lines.extend([String::new(), "  confidence   answers  coverage   wrong".into()]);
    // A noul's confidence is never under a half.
    let says_nothing = |at: f64| results.question.kind == QuestionType::Noul && at > 0.0 && at <= 0.5;
    for coverage in results.coverage.iter().filter(|coverage| !says_nothing(coverage.confidence)) {
        let Coverage { confidence, accepted, .. } = coverage;
        let share = percent(coverage.coverage);
        lines.push(format!(
            "     >= {confidence:.2}   {accepted:7}  {share:>8}  {:>6}",
            or_dash(coverage.error_rate)
        ));
    }
    let target = percent(target_error);
    lines.push(match &results.threshold {
        Some(threshold) => format!(
            "  For {target} errors: --threshold {}={:.3}, which {}",
            excerpt(&results.question.id),
            threshold.confidence,
            super::trial(threshold)
        ),
        None => {
            format!("  For {target} errors there is no threshold: too few answers are confident and right")
        }
    });
    lines
}

fn options(all: &[OptionResults]) -> Vec<String> {
    let mut shown: Vec<_> = all.iter().collect();
    if all.len() > LISTED_OPTIONS {
        let missed = |option: &OptionResults| (1.0 - option.recall.unwrap_or(1.0)) * option.labels as f64;
        shown.sort_by(|a, b| missed(b).total_cmp(&missed(a)));
        shown.truncate(LISTED_OPTIONS);
    }
    let mut lines = vec![String::new(), "   labels  answers  precision  recall  option".into()];
    for OptionResults { option, labels, answers, precision, recall } in &shown {
        let precision = or_dash(*precision);
        lines.push(format!(
            "  {labels:7}  {answers:7}  {precision:>9}  {:>6}  {}",
            or_dash(*recall),
            excerpt(option)
        ));
    }
    if shown.len() < all.len() {
        lines.push(format!("  These are the most missed of {} options; --json has them all.", all.len()));
    }
    lines
}

fn or_dash(share: Option<f64>) -> String {
    share.map_or("-".into(), percent)
}
