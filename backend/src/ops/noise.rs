//! Inputs for comparing two forms of an op.

use candle_core::{Device, Tensor};

/// Seeded values between -2 and 2.
pub struct Noise(pub u64);

impl Noise {
    pub fn tensor(&mut self, shape: &[usize]) -> Tensor {
        let next = || {
            self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (self.0 >> 40) as f32 / (1 << 22) as f32 - 2.0
        };
        let values = std::iter::repeat_with(next).take(shape.iter().product()).collect();
        Tensor::from_vec(values, shape, &Device::Cpu).expect("there is a value for each place")
    }
}
