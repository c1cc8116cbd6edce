//! Whether answers are right as often as their probabilities claim.

use serde::Serialize;

const BINS: usize = 10;

/// The answers whose top probability lies in one tenth of the range.
#[derive(Serialize)]
pub struct Bin {
    pub from: f64,
    pub to: f64,
    pub answers: usize,
    pub mean_probability: f64,
    pub accuracy: f64,
}

/// Takes each answer's top probability, and whether it was right. Empty bins are left out.
pub fn bins(claims: impl Iterator<Item = (f64, bool)>) -> Vec<Bin> {
    let mut bins = vec![Vec::new(); BINS];
    for claim @ (probability, _) in claims {
        bins[((probability * BINS as f64) as usize).min(BINS - 1)].push(claim);
    }
    let filled = bins.iter().enumerate().filter(|(_, members)| !members.is_empty());
    let bins = filled.map(|(index, members)| Bin {
        from: index as f64 / BINS as f64,
        to: (index + 1) as f64 / BINS as f64,
        answers: members.len(),
        mean_probability: members.iter().map(|(probability, _)| probability).sum::<f64>()
            / members.len() as f64,
        accuracy: members.iter().filter(|(_, is_right)| *is_right).count() as f64 / members.len() as f64,
    });
    bins.collect()
}

/// The gap between top probability and accuracy in each bin, weighted by the bin's size.
pub fn error(bins: &[Bin]) -> f64 {
    let gaps = bins.iter().map(|bin| bin.answers as f64 * (bin.accuracy - bin.mean_probability).abs());
    gaps.sum::<f64>() / bins.iter().map(|bin| bin.answers).sum::<usize>() as f64
}
