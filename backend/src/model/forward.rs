//! One pass on its way through a model's layers.
//!
//! It advances a *slice* at a time: some of its tokens, through one layer. An ordinary pass is one slice a
//! layer. A long bidirectional block cannot be cut into passes, and goes in many slices with other work
//! between them.

use std::rc::Rc;

use candle_core::{Result, Tensor};

use super::attention::Lent;
use super::layer::{Mixing, normalize};
use super::{Model, Past, past};
use crate::ops::{Angles, Mixers, Ops, Pass};

pub struct Forward {
    pass: Rc<Pass>,
    mixers: Box<dyn Mixers>,
    /// By rotary setting.
    angles: Vec<Angles>,
    lent: Vec<Lent>,
    /// The tokens whose hidden states are wanted, in rising order.
    wanted: Vec<usize>,
    layer: usize,
    /// The residual stream as it enters `layer`.
    x: Tensor,
    /// Present once the layer has begun.
    mixing: Option<Mixing>,
    /// How many tokens have been through the layer, and what came out.
    done: usize,
    outputs: Vec<Tensor>,
}

/// What a layer's mixer is given.
pub(super) struct Context<'a, 'p> {
    pub ops: &'a dyn Ops,
    pub pass: &'a Pass,
    pub mixers: &'a dyn Mixers,
    pub angles: &'a [Angles],
    pub lent: &'a mut Vec<Lent>,
    /// By job.
    pub pasts: &'a mut [&'p mut Past],
}

impl Forward {
    /// `wanted` are the tokens of the pass whose hidden states are read, in rising order.
    pub fn new(model: &Model, pass: Pass, wanted: Vec<usize>) -> Result<Self> {
        debug_assert!(wanted.is_sorted_by(|earlier, later| earlier < later));
        let ops = &*model.ops;
        let positions = Tensor::from_iter(pass.positions().map(|position| position as f32), ops.device())?;
        let angles = model.rotaries.iter().map(|rotary| rotary.angles(&positions)).collect::<Result<_>>()?;
        let x = model.embedding.of(ops, &pass)?;
        let pass = Rc::new(pass);
        let mixers = ops.prepare(pass.clone())?;
        Ok(Self {
            pass,
            mixers,
            angles,
            lent: Vec::new(),
            wanted,
            layer: 0,
            x,
            mixing: None,
            done: 0,
            outputs: Vec::new(),
        })
    }

    /// The work that is left, in tokens through the whole model. It is 0 only when the pass is over.
    pub fn tokens_left(&self, model: &Model) -> usize {
        let layers = model.layers.len();
        ((layers - self.layer) * self.pass.tokens().len() - self.done).div_ceil(layers)
    }

    /// Takes up to `slice_tokens` more tokens through the present layer. `pasts` is by job.
    pub fn advance(&mut self, model: &Model, pasts: &mut [&mut Past], slice_tokens: usize) -> Result<()> {
        let ops = &*model.ops;
        let layer = &model.layers[self.layer];
        let is_last_layer = self.layer + 1 == model.layers.len();
        let count = self.pass.tokens().len();
        // Slices are of even size, since a few tokens by themselves would wait for the weights.
        let left = count - self.done;
        let span = self.done..self.done + left.div_ceil(left.div_ceil(slice_tokens));
        let mut context = Context {
            ops,
            pass: &self.pass,
            mixers: &*self.mixers,
            angles: &self.angles,
            lent: &mut self.lent,
            pasts,
        };
        let mixing = match self.mixing.take() {
            Some(mixing) => mixing,
            None => layer.begin(&mut context, &self.x)?,
        };

        let x = self.x.narrow(0, span.start, span.len())?;
        // Only the reads see the last layer's output.
        let wanted = self.wanted.iter().filter(|token| is_last_layer && span.contains(token));
        let wanted: Vec<u32> = wanted.map(|token| (token - span.start) as u32).collect();
        if !is_last_layer || wanted.len() == span.len() {
            let mixed = mixing.output(&context, span.clone())?;
            self.outputs.push(layer.finish(ops, x, &mixed)?);
        } else if !wanted.is_empty() {
            let wanted = Tensor::new(wanted, ops.device())?;
            let mixed = mixing.output(&context, span.clone())?.contiguous()?.index_select(&wanted, 0)?;
            self.outputs.push(layer.finish(ops, x.contiguous()?.index_select(&wanted, 0)?, &mixed)?);
        }
        if span.end < count {
            self.done = span.end;
            self.mixing = Some(mixing);
            return Ok(());
        }

        mixing.end(&mut context)?;
        if is_last_layer {
            for Lent { layer, window, history } in self.lent.drain(..) {
                past::keep_history(&self.pass, pasts, layer, window, &history)?;
            }
        } else {
            self.x = Tensor::cat(&std::mem::take(&mut self.outputs), 0)?;
        }
        self.layer += 1;
        self.done = 0;
        Ok(())
    }

    /// `[wanted tokens, hidden]`, or `None` if none was wanted. Call it when no tokens are left.
    pub fn hidden_states(self, model: &Model) -> Result<Option<Tensor>> {
        debug_assert_eq!(self.tokens_left(model), 0);
        if self.outputs.is_empty() {
            return Ok(None);
        }
        let mut states = Tensor::cat(&self.outputs, 0)?;
        if let Some(norm) = &model.norm {
            states = normalize(&*model.ops, &states, norm)?;
        }
        states.contiguous().map(Some)
    }
}
