//! Kev's head: the prompt's last state points at the end of one of its options.
//!
//! It follows `PointerHead` in Kev's model.py.

use candle_core::{Result, Tensor};
use gavel_protocol::MAX_OPTIONS;

use super::blocks::{Tensors, dot, project, select};
use super::{FormHead, FormQuery, FormShape, FormSpec, by_field};
use crate::model::linear::Linear;
use crate::ops::{Matrix, Ops};
use crate::weights::{KEV_FILE, KevFile};

struct Shape {
    hidden: usize,
    width: usize,
}

struct Kev {
    query: Linear,
    key: Linear,
    scale: f64,
}

impl FormSpec {
    pub fn kev(file: &KevFile, hidden: usize) -> Self {
        let width = file.head_dim;
        Self {
            weights: file.head.clone(),
            floats_per_state: 4 * (hidden + width),
            most_states: Some(MAX_OPTIONS + 1),
            file: KEV_FILE,
            shape: Box::new(Shape { hidden, width }),
        }
    }
}

impl FormShape for Shape {
    fn load(&self, tensors: &Tensors) -> anyhow::Result<Box<dyn FormHead>> {
        Ok(Box::new(Kev {
            query: tensors.linear("q", self.hidden, self.width)?,
            key: tensors.linear("k", self.hidden, self.width)?,
            scale: (self.width as f64).sqrt().recip(),
        }))
    }
}

impl FormHead for Kev {
    /// A form has one field, and sees one state for each option and then one for the question.
    fn logits(&self, ops: &dyn Ops, _: &Matrix, forms: &[FormQuery]) -> Result<Vec<Vec<f32>>> {
        let mut option_rows = Vec::new();
        let mut question_rows = Vec::new();
        let mut owners = Vec::new();
        let mut first_row = 0;
        for (number, form) in forms.iter().enumerate() {
            let options = form.fields[0].options.len();
            option_rows.extend(first_row..first_row + options);
            owners.extend(std::iter::repeat_n(number, options));
            first_row += form.state_count();
            question_rows.push(first_row - 1);
        }
        let states = Tensor::cat(&Vec::from_iter(forms.iter().flat_map(|form| &form.states)), 0)?;
        let queries = project(ops, &self.query, &select(&states, question_rows)?)?;
        let keys = project(ops, &self.key, &select(&states, option_rows)?)?;
        let logits = (dot(&keys, &select(&queries, owners)?)? * self.scale)?;
        by_field(&logits, forms.iter().flat_map(|form| form.fields))
    }
}
