//! Chooses candidates that differ from each other: the one nearest the centre of each of so many clusters.

use anyhow::Result;
use gavel_protocol::Content;
use ndarray::{Array1, Array2, Axis};
use rayon::prelude::*;

use super::candidates::Candidate;
use crate::features::{self, Asked, directions, normalise};
use crate::pool::feed_of;
use crate::query::{Outcome, Place, Query};
use crate::rows::Asking;
use crate::server::Server;
use crate::sweep::Sweep;
use crate::terminal::note;

/// The clusters need not be the best ones, only spread out.
const ROUNDS: usize = 8;
/// Points are compared with the centres this many at a time, which bounds the memory.
const BLOCK_ROWS: usize = 512;

#[derive(Clone)]
struct FeaturesQuery<'a> {
    server: &'a Server,
    place: Place<'a>,
    state: &'a Content,
    question: Asked<'a>,
}

/// `candidates` have the closest call first, and so has the result.
pub fn choose(
    mut candidates: Vec<Candidate>,
    count: usize,
    asking: &Asking,
    workers: usize,
) -> Result<Vec<Candidate>> {
    if candidates.len() <= count {
        return Ok(candidates);
    }
    let Some(points) = points_of(&candidates, asking, workers)? else {
        note("This server gives no features, so these are the closest calls, however alike they are.");
        candidates.truncate(count);
        return Ok(candidates);
    };
    let mut is_chosen = representatives(&points, count).into_iter();
    candidates.retain(|_| is_chosen.next() == Some(true));
    Ok(candidates)
}

/// Gives a row of length 1 for each candidate, or `None` if the server has no features for one.
fn points_of(candidates: &[Candidate], asking: &Asking, workers: usize) -> Result<Option<Array2<f32>>> {
    let Asking { server, request, input, .. } = asking;
    let asked = |index: usize| (request.questions[index].id.as_str(), request.written_question(index));
    if features::probe(server, asked(0)).is_err() {
        return Ok(None);
    }
    let queries = Vec::from_iter(candidates.iter().map(|candidate| FeaturesQuery {
        server,
        place: Place { file: &input.name, line: candidate.record.line },
        state: &candidate.state,
        question: asked(candidate.question),
    }));
    let sweep = Sweep::new(Some(queries.len()), workers);
    let mut rows = Vec::new();
    let send = |queries: &[FeaturesQuery]| vec![queries[0].send(sweep.waiting())];
    sweep.run(feed_of(&queries), send, |_, outcome| {
        rows.push(outcome.map(|stamped| stamped.response).unwrap_or_default());
        Ok(())
    })?;
    Ok(Array2::from_shape_vec((rows.len(), rows[0].len().max(1)), rows.concat()).ok().map(directions))
}

/// Runs k-means on the sphere, and says for each point whether it stands for a cluster. Exactly `count` do.
fn representatives(points: &Array2<f32>, count: usize) -> Vec<bool> {
    let mut centres = spread_centres(points, count);
    for _ in 0..ROUNDS {
        let nearest = nearest_centres(points, &centres);
        centres.fill(0.0);
        for (point, (cluster, _)) in points.rows().into_iter().zip(nearest) {
            centres.row_mut(cluster).scaled_add(1.0, &point);
        }
        normalise(&mut centres);
    }
    let mut best = vec![None::<(usize, f32)>; count];
    for (index, (cluster, cosine)) in nearest_centres(points, &centres).into_iter().enumerate() {
        if best[cluster].is_none_or(|(_, other)| cosine > other) {
            best[cluster] = Some((index, cosine));
        }
    }
    let mut is_chosen = vec![false; points.nrows()];
    for &(index, _) in best.iter().flatten() {
        is_chosen[index] = true;
    }
    // The places of empty clusters go to the closest calls that are left.
    let empty = best.iter().filter(|cluster| cluster.is_none()).count();
    is_chosen.iter_mut().filter(|is_chosen| !**is_chosen).take(empty).for_each(|is_chosen| *is_chosen = true);
    is_chosen
}

/// Draws the first centres as k-means++ does: a point is the likelier the further it is from those drawn so far.
fn spread_centres(points: &Array2<f32>, count: usize) -> Array2<f32> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut distances = Array1::from_elem(points.nrows(), f32::MAX);
    let mut drawn = vec![0];
    while drawn.len() < count {
        let latest = points.row(drawn[drawn.len() - 1]);
        for (distance, point) in distances.iter_mut().zip(points.rows()) {
            *distance = distance.min(1.0 - point.dot(&latest)).max(0.0);
        }
        let mut left = random.f32() * distances.sum();
        let next = distances.iter().position(|distance| {
            left -= distance;
            left < 0.0
        });
        drawn.push(next.unwrap_or(drawn.len()));
    }
    points.select(Axis(0), &drawn)
}

/// Gives each point's nearest centre, and their cosine.
fn nearest_centres(points: &Array2<f32>, centres: &Array2<f32>) -> Vec<(usize, f32)> {
    let blocks = Vec::from_iter(points.axis_chunks_iter(Axis(0), BLOCK_ROWS));
    let of_block = |block: ndarray::ArrayView2<f32>| {
        let cosines = block.dot(&centres.t());
        let nearest = cosines
            .rows()
            .into_iter()
            .flat_map(|row| row.into_iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)));
        Vec::from_iter(nearest)
    };
    blocks.into_par_iter().flat_map_iter(of_block).collect()
}

impl Query for FeaturesQuery<'_> {
    type Response = Vec<f32>;

    fn place(&self) -> Place<'_> {
        self.place
    }

    fn key(&self) -> Result<String, String> {
        Ok(features::body(self.server, self.state, &[self.question]))
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Outcome<Vec<f32>> {
        let stamped =
            self.server.features(&features::body(self.server, self.state, &[self.question]), waiting)?;
        Ok(stamped.map(|response| response.features.into_values().flatten().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_of_near_copies_gets_one_place_however_large_it_is() {
        let group_of = |row: usize| [0, 0, 0, 0, 0, 0, 0, 1, 1, 2][row % 10];
        let mut points = Array2::from_shape_fn((40, 4), |(row, at)| match at {
            3 => row as f32 / 1000.0,
            _ => f32::from(at == group_of(row)),
        });
        normalise(&mut points);
        let chosen = representatives(&points, 3);
        let mut groups = Vec::from_iter((0..40).filter(|&row| chosen[row]).map(group_of));
        groups.sort_unstable();
        assert_eq!(groups, [0, 1, 2]);
        let identical = Array2::zeros((10, 4));
        assert_eq!(representatives(&identical, 4).iter().filter(|&&is_chosen| is_chosen).count(), 4);
    }
}
