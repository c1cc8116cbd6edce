//! Measures how far a right option's cosine leads the wrong ones', which says how much a difference in cosines means.
//!
//! Models differ fivefold in this. One question's options cannot show it, since there may be only two. So each model
//! reads the same few messages and topics when it starts.

use anyhow::{Result, ensure};

use crate::layout::Allowance;
use crate::layout::embedding::{Embedder, dot, normalize};
use crate::tree::Tree;

/// A line has a topic, a tab, and a message about it. Changing any changes every unfitted answer.
const PROBES: &str = include_str!("probes.tsv");
/// How far a probe's own topic leads the others on average, in logits. On BANKING77 and CLINC150, with 2 to 150
/// options, the best value for each of four models lay between 4.6 and 7.0.
const LEAD_IN_LOGITS: f32 = 6.1;

/// Those models lead by 2.7 or more standard deviations of their cosines. One that cannot tell the probes apart, as
/// one for another language cannot, would otherwise be taken to mean much by the least difference.
const LEAST_LEAD_IN_DEVIATIONS: f32 = 2.5;

/// Gives what a cosine is multiplied by to make a logit. `run` computes a tree on the model.
pub fn logit_scale(embedder: &Embedder, run: impl FnOnce(Tree) -> Result<Vec<Vec<f32>>>) -> Result<f32> {
    let allowance = Allowance::UNLIMITED;
    let texts = PROBES.lines().flat_map(|line| line.split('\t'));
    let texts = texts.map(|text| embedder.windows(text, &allowance)).collect::<Result<Vec<_>, _>>()?;
    let mut results = run(texts.iter().flat_map(|windows| windows.rows.clone()).collect())?.into_iter();
    let mut directions = Vec::new();
    for windows in &texts {
        let mut vector =
            embedder.vector(results.by_ref().take(windows.rows.len()).collect(), &windows.weights);
        normalize(&mut vector);
        directions.push(vector);
    }

    let (pairs, _) = directions.as_chunks::<2>();
    let lead_of = |[own_topic, message]: &[Vec<f32>; 2]| {
        let own = dot(message, own_topic);
        let of_others = pairs.iter().map(|[topic, _]| dot(message, topic)).sum::<f32>() - own;
        own - of_others / (pairs.len() - 1) as f32
    };
    let lead = pairs.iter().map(lead_of).sum::<f32>() / pairs.len() as f32;
    let spread_of = |[_, message]: &[Vec<f32>; 2]| {
        standard_deviation(&pairs.iter().map(|[topic, _]| dot(message, topic)).collect::<Vec<_>>())
    };
    let spread = pairs.iter().map(spread_of).sum::<f32>() / pairs.len() as f32;
    // A NaN passes, so that the warm-up can say what it means.
    ensure!(spread != 0.0, "the model gives every text the same vector; copy or download it again");
    Ok(LEAD_IN_LOGITS / lead.max(LEAST_LEAD_IN_DEVIATIONS * spread))
}

fn standard_deviation(values: &[f32]) -> f32 {
    let mean = values.iter().sum::<f32>() / values.len() as f32;
    (values.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / values.len() as f32).sqrt()
}
