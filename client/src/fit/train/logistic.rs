//! Multinomial logistic regression, solved by L-BFGS (Nocedal and Wright, Numerical Optimization, algorithm 7.4).

use std::collections::VecDeque;

use ndarray::{Array1, Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

/// Accuracy stops changing after about twenty.
const MAX_STEPS: usize = 30;
const REMEMBERED_STEPS: usize = 8;
/// A step that lowers the loss by less than this share is the last.
const CONVERGED: f64 = 1e-4;
/// A step is halved until it brings this share of the fall that the slope promises.
const ENOUGH_FALL: f64 = 1e-4;
const MAX_HALVINGS: usize = 20;
/// Rows are taken this many at a time. The blocks are summed in order, so the number of cores changes no bit.
const BLOCK_ROWS: usize = 1024;

/// Weights have a row for each class.
pub struct Problem<'a> {
    pub points: ArrayView2<'a, f32>,
    /// By point: its class and its weight.
    pub labels: &'a [(usize, f32)],
    /// By class: what is added to its logit. Minus infinity rules the class out.
    pub offsets: &'a Array1<f32>,
    /// The loss includes strength / 2 × the squared distance of the weights from these.
    pub start: &'a Array2<f32>,
    pub strength: f32,
}

/// One earlier step, and how it changed the gradient.
struct Step {
    moved: Array2<f32>,
    turned: Array2<f32>,
}

impl Problem<'_> {
    pub fn solve(&self) -> Array2<f32> {
        let mut weights = self.start.clone();
        let (mut loss, mut gradient) = self.loss_and_gradient(&weights);
        let mut history = VecDeque::new();
        for _ in 0..MAX_STEPS {
            let direction = descent(&gradient, &history);
            let slope = f64::from(inner(&direction, &gradient));
            let mut trials = (0..MAX_HALVINGS).map(|halvings| {
                let size = 0.5_f32.powi(halvings as i32);
                let moved = &direction * size;
                let (new_loss, new_gradient) = self.loss_and_gradient(&(&weights + &moved));
                (new_loss < loss + ENOUGH_FALL * f64::from(size) * slope).then_some((
                    moved,
                    new_loss,
                    new_gradient,
                ))
            });
            let Some((moved, new_loss, new_gradient)) = trials.find_map(|trial| trial) else { break };
            weights += &moved;
            if loss - new_loss < CONVERGED * loss {
                break;
            }
            let turned = &new_gradient - &gradient;
            if inner(&moved, &turned) > 0.0 {
                history.push_front(Step { moved, turned });
                history.truncate(REMEMBERED_STEPS);
            }
            (loss, gradient) = (new_loss, new_gradient);
        }
        weights
    }

    fn loss_and_gradient(&self, weights: &Array2<f32>) -> (f64, Array2<f32>) {
        let distance = weights - self.start;
        let mut loss = f64::from(self.strength / 2.0 * inner(&distance, &distance));
        let mut gradient = distance * self.strength;
        let of_block = |(block, labels): (usize, &[(usize, f32)])| {
            let points = self.points.slice(s![block * BLOCK_ROWS..block * BLOCK_ROWS + labels.len(), ..]);
            let mut errors = points.dot(&weights.t()) + self.offsets;
            let mut loss = 0.0;
            for (mut row, &(class, weight)) in errors.axis_iter_mut(Axis(0)).zip(labels) {
                let top = row.fold(f32::MIN, |a, &b| a.max(b));
                let own = row[class] - top;
                row.mapv_inplace(|logit| (logit - top).exp());
                let total = row.sum();
                loss += f64::from(weight * (total.ln() - own));
                row *= weight / total;
                row[class] -= weight;
            }
            (loss, errors.t().dot(&points))
        };
        let blocks: Vec<_> = self.labels.par_chunks(BLOCK_ROWS).enumerate().map(of_block).collect();
        for (block_loss, block_gradient) in blocks {
            loss += block_loss;
            gradient += &block_gradient;
        }
        (loss, gradient)
    }
}

/// Gives the direction of the next step. `history` has the newest step first.
fn descent(gradient: &Array2<f32>, history: &VecDeque<Step>) -> Array2<f32> {
    let mut direction = -gradient;
    let mut shares = Vec::new();
    for Step { moved, turned } in history {
        let share = inner(moved, &direction) / inner(moved, turned);
        direction.scaled_add(-share, turned);
        shares.push(share);
    }
    direction *= match history.front() {
        Some(Step { moved, turned }) => inner(moved, turned) / inner(turned, turned),
        None => inner(gradient, gradient).sqrt().max(f32::MIN_POSITIVE).recip(),
    };
    for (Step { moved, turned }, share) in history.iter().zip(shares).rev() {
        let correction = share - inner(turned, &direction) / inner(moved, turned);
        direction.scaled_add(correction, moved);
    }
    direction
}

fn inner(a: &Array2<f32>, b: &Array2<f32>) -> f32 {
    a.rows().into_iter().zip(b.rows()).map(|(a, b)| a.dot(&b)).sum()
}
