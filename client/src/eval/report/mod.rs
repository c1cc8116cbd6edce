//! A run as text for a person.

mod question;

use gavel_protocol::excerpt;

use super::changes::{Change, Changes, Pick};
use super::metrics::Metrics;
use super::run::Run;
use super::threshold::Threshold;
use crate::calibration::Bin;
use crate::terminal::{bar, counted, percent, printable};

const PLOT_WIDTH: usize = 30;
/// A file in which every record asks something else would otherwise get a section for each.
const LISTED_QUESTIONS: usize = 16;

pub fn render(run: &Run) -> String {
    let mut sections = vec![summary(run)];
    let mut questions: Vec<_> = run.by_question.iter().collect();
    questions.sort_by_key(|results| std::cmp::Reverse(results.metrics.answers));
    for results in questions.iter().take(LISTED_QUESTIONS) {
        sections.push([question::headline(results), question::details(results, run.target_error)].concat());
    }
    if questions.len() > LISTED_QUESTIONS {
        sections.push(vec![format!(
            "These are the most asked of {} questions; --json has them all.",
            questions.len()
        )]);
    }
    sections.push(reliability(&run.overall));
    if !run.by_question.iter().all(|results| results.is_stuck || results.fitted.is_some()) {
        sections.push(temperatures(run));
    }
    // With one question of each type, this would repeat the questions' own thresholds.
    if run.by_question.len() > run.by_type.len() {
        sections.push(thresholds(run));
    }
    if let Some(against) = &run.against {
        sections.push(changes(against));
    }
    sections.iter().map(|lines| lines.join("\n") + "\n").collect::<Vec<_>>().join("\n")
}

fn summary(run: &Run) -> Vec<String> {
    let mut lines = vec![
        format!(
            "{}: {} of {} answered",
            printable(&run.model),
            run.answered_records,
            counted(run.records, "row")
        ),
        String::new(),
        "  type    answers  accuracy   Brier  calibration error  latency p50       p95".into(),
    ];
    let by_type = run.by_type.iter().map(|(kind, results)| (*kind, &results.metrics));
    for (kind, metrics) in by_type.chain([("all", &run.overall)]) {
        let Metrics { answers, brier, calibration_error, latency_p50_ms: p50, latency_p95_ms: p95, .. } =
            metrics;
        let accuracy = percent(metrics.accuracy);
        lines.push(format!(
            "  {kind:6}  {answers:7}  {accuracy:>8}  {brier:6.3}  {calibration_error:17.3}  {p50:8.0} ms  {p95:5.0} ms"
        ));
    }
    lines
}

fn reliability(metrics: &Metrics) -> Vec<String> {
    let mut lines = vec![
        "Reliability: a bar is the share answered rightly; ● is the share that the model claimed".into(),
        "  top probability  answers  claimed   right".into(),
    ];
    for bin in &metrics.reliability {
        let mut cells: Vec<char> = bar(bin.accuracy, PLOT_WIDTH).chars().collect();
        let marker = (bin.mean_probability * PLOT_WIDTH as f64) as usize;
        cells[marker.min(PLOT_WIDTH - 1)] = '●';
        let plot = String::from_iter(cells);
        let claimed = percent(bin.mean_probability);
        let right = percent(bin.accuracy);
        let Bin { from, to, answers, .. } = bin;
        lines.push(format!("  {from:.1} to {to:.1}       {answers:7}  {claimed:>7}  {right:>6}  │{plot}│"));
    }
    lines
}

fn temperatures(run: &Run) -> Vec<String> {
    let mut lines = vec![
        "Temperature: the one with the least log loss".into(),
        "  type       now   factor     best  log loss  after, on held-out rows".into(),
    ];
    let number = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.3}"));
    let mut notes = Vec::new();
    for (kind, results) in &run.by_type {
        let fit = &results.temperature;
        let now = number(fit.current);
        let best = number(fit.best);
        let after = number(fit.held_out_log_loss);
        let factor = fit.factor;
        let loss = fit.log_loss;
        lines.push(format!("  {kind:6}  {now:>6}  {factor:7.3}  {best:>7}  {loss:8.3}  {after:>5}"));
        if run.by_question.iter().any(|of| of.question.kind.name() == *kind && of.fitted.is_some()) {
            notes.push(format!(
                "  Some {kind} answers come from fitted heads, which have their own temperature."
            ));
        } else if fit.at_limit {
            let cause =
                if factor > 1.0 { "the answers are no better than chance" } else { "too few are wrong" };
            notes.push(format!("  No temperature fits {kind}: {cause}."));
        } else if fit.current.is_none() {
            notes.push(format!(
                "  The server reports no single {kind} temperature: multiply its own by the factor."
            ));
        }
    }
    lines.extend(notes);
    if !run.flags.is_empty() {
        lines.push(format!("  Serve with: {}", run.flags));
    }
    lines
}

fn thresholds(run: &Run) -> Vec<String> {
    let target = percent(run.target_error);
    let mut lines = vec![format!("Threshold for {target} errors")];
    for (kind, results) in &run.by_type {
        let Some(threshold) = &results.threshold else {
            lines.push(format!("  {kind:6}  none: too few answers are confident and right"));
            continue;
        };
        let measure = if *kind == "noul" { "max(noul, 1 - noul)" } else { "confidence" };
        lines.push(format!("  {kind:6}  {measure} >= {:.3} {}", threshold.confidence, trial(threshold)));
    }
    lines
}

/// Says what a threshold does on these rows, and how far other rows may differ.
fn trial(Threshold { estimate, .. }: &Threshold) -> String {
    let [rate, low, high] =
        [estimate.error_rate, estimate.error_rate_low, estimate.error_rate_high].map(percent);
    format!(
        "keeps {} of {}, {rate} wrong (95% interval: {low} to {high})",
        estimate.accepted, estimate.answers
    )
}

fn changes(changes: &Changes) -> Vec<String> {
    let count = |effect| changes.changed.iter().filter(|change| self::effect(change) == effect).count();
    // The bound is rounded up to the digits shown, so that "no more than" stays true.
    let largest_shift = (changes.largest_shift * 1e3).ceil() / 1e3;
    let mut lines = vec![format!(
        "Against {}: {} of {} changed ({} fixed, {} broken); no probability moved by more than {:.3}",
        printable(&changes.model),
        changes.changed.len(),
        counted(changes.compared, "answer"),
        count("fixed"),
        count("broken"),
        largest_shift
    )];
    match changes.same_fingerprint {
        Some(true) => lines
            .push("  Same fingerprint: nothing that decides the answers has changed on the server".into()),
        Some(false) => {
            lines.push(
                "  Another fingerprint: the weights, layout, temperatures, precision or fitted files differ"
                    .into(),
            );
        }
        None => {}
    }
    if changes.only_earlier + changes.only_now > 0 {
        let Changes { only_earlier, only_now, .. } = changes;
        lines.push(format!(
            "  Not compared: {only_earlier} only in the earlier run, {only_now} only in this one"
        ));
    }
    for change in &changes.changed {
        let id = change.id.as_ref().map(|id| format!(" ({})", excerpt(id))).unwrap_or_default();
        let pick = |pick: &Pick| format!("{} {}", excerpt(&pick.option), percent(pick.probability));
        lines.push(format!(
            "  {:6}  line {}{id} {}: {} -> {}, expected {}",
            effect(change),
            change.line,
            excerpt(&change.question),
            pick(&change.before),
            pick(&change.after),
            excerpt(&change.expected)
        ));
    }
    lines
}

fn effect(change: &Change) -> &'static str {
    match (change.before.right, change.after.right) {
        (_, true) => "fixed",
        (true, _) => "broken",
        _ => "wrong",
    }
}
