//! The coordinates that a head is trained in: standardised features, and no more of them than there are examples.

use faer::Mat;

use super::Example;

pub struct Space {
    means: Vec<f64>,
    /// One over each feature's standard deviation, or 0 if it never varies.
    scales: Vec<f64>,
    /// Orthonormal columns that span the examples, if there are fewer examples than features. The best weights
    /// lie in that span, so this changes only the cost.
    basis: Option<Mat<f64>>,
}

impl Space {
    pub fn of(examples: &[&Example]) -> Self {
        let width = examples[0].features.len();
        let mean_of = |value: &dyn Fn(usize, f64) -> f64| {
            let mut sums = vec![0.0; width];
            for example in examples {
                for (feature, (sum, &given)) in sums.iter_mut().zip(example.features).enumerate() {
                    *sum += value(feature, given.into());
                }
            }
            Vec::from_iter(sums.into_iter().map(|sum| sum / examples.len() as f64))
        };
        let means = mean_of(&|_, value| value);
        let variances = mean_of(&|feature, value| (value - means[feature]).powi(2));
        let scales =
            variances.iter().map(|&variance| if variance > 0.0 { variance.sqrt().recip() } else { 0.0 });
        let mut space = Self { scales: scales.collect(), means, basis: None };
        if examples.len() < width {
            space.basis = Some(space.points(examples).transpose().qr().compute_thin_Q());
        }
        space
    }

    pub fn dimensions(&self) -> usize {
        self.basis.as_ref().map_or(self.means.len(), Mat::ncols)
    }

    /// A row for each example.
    pub fn points(&self, examples: &[&Example]) -> Mat<f64> {
        let standardised = Mat::from_fn(examples.len(), self.means.len(), |row, feature| {
            (f64::from(examples[row].features[feature]) - self.means[feature]) * self.scales[feature]
        });
        match &self.basis {
            Some(basis) => standardised * basis,
            None => standardised,
        }
    }

    /// For weights on points, with a column for each option: the shifts and weights on raw features that equal them.
    pub fn on_features(&self, weights: &Mat<f64>) -> (Vec<f64>, Mat<f64>) {
        let standardised = self.basis.as_ref().map_or_else(|| weights.clone(), |basis| basis * weights);
        let raw = Mat::from_fn(self.means.len(), weights.ncols(), |feature, option| {
            standardised[(feature, option)] * self.scales[feature]
        });
        let shift = |option| {
            -self.means.iter().zip(raw.col(option).iter()).map(|(mean, weight)| mean * weight).sum::<f64>()
        };
        ((0..raw.ncols()).map(shift).collect(), raw)
    }
}
