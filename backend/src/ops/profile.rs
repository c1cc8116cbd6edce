//! Where a pass's time goes, by op. It wraps the ops of any device, and changes none of their results.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use candle_core::{Device, Result, Tensor};
use gavel_protocol::link::OpTime;

use super::{
    Activation, Angles, AttentionShape, DeltaInputs, DeltaRule, DeltaShape, History, Loading, Matrix, Mixers,
    Norm, Ops, Pass, Then,
};
use crate::weights::Stored;

/// The name of the time between two ops: copies, candle's own ops, and on a GPU waits for the host.
const BETWEEN: &str = "other";

/// A GPU runs behind the host, so only it can tell when it reached a place in its work.
pub trait Clock {
    /// Marks the end of all the work that has been given so far.
    fn mark(&mut self) -> Result<()>;

    /// The time from each mark to the next. The marks are then forgotten.
    fn take_laps(&mut self) -> Result<Vec<Duration>>;
}

#[derive(Default)]
pub struct HostClock(Vec<Instant>);

/// Clones share one record.
#[derive(Clone)]
pub struct Profiler(Rc<RefCell<Record>>);

struct Record {
    clock: Box<dyn Clock>,
    /// What began at each mark.
    names: Vec<&'static str>,
}

struct Timed<T> {
    inner: T,
    profiler: Profiler,
}

impl Clock for HostClock {
    fn mark(&mut self) -> Result<()> {
        self.0.push(Instant::now());
        Ok(())
    }

    fn take_laps(&mut self) -> Result<Vec<Duration>> {
        Ok(std::mem::take(&mut self.0).windows(2).map(|pair| pair[1] - pair[0]).collect())
    }
}

impl Profiler {
    pub fn new(clock: impl Clock + 'static) -> Self {
        Self(Rc::new(RefCell::new(Record { clock: Box::new(clock), names: Vec::new() })))
    }

    pub fn wrap(&self, ops: Rc<dyn Ops>) -> Rc<dyn Ops> {
        Rc::new(Timed { inner: ops, profiler: self.clone() })
    }

    /// The totals since the last call, which waits for the device.
    pub fn take(&self) -> Result<Vec<OpTime>> {
        let mut record = self.0.borrow_mut();
        let laps = record.clock.take_laps()?;
        let mut totals: Vec<OpTime> = Vec::new();
        for (name, took) in record.names.drain(..).zip(laps) {
            match totals.iter_mut().find(|total| total.op == name) {
                Some(total) => {
                    total.calls += 1;
                    total.took += took;
                }
                None => totals.push(OpTime { op: name.into(), calls: 1, took }),
            }
        }
        Ok(totals)
    }

    fn time<T>(&self, name: &'static str, op: impl FnOnce() -> Result<T>) -> Result<T> {
        self.begin(name)?;
        let result = op()?;
        self.begin(BETWEEN)?;
        Ok(result)
    }

    fn begin(&self, name: &'static str) -> Result<()> {
        let mut record = self.0.borrow_mut();
        record.names.push(name);
        record.clock.mark()
    }
}

impl Loading for Timed<Rc<dyn Ops>> {
    fn device(&self) -> &Device {
        self.inner.device()
    }

    fn matrix(&self, stack: &[Stored]) -> Result<Matrix> {
        self.inner.matrix(stack)
    }

    fn table(&self, stored: &Stored) -> Result<Matrix> {
        self.inner.table(stored)
    }

    fn gated_matrix(&self, gate: &Stored, value: &Stored) -> Result<Matrix> {
        self.inner.gated_matrix(gate, value)
    }

    fn after_gate(&self, matrix: Matrix) -> Matrix {
        self.inner.after_gate(matrix)
    }
}

impl Ops for Timed<Rc<dyn Ops>> {
    fn rows(&self, matrix: &Matrix, rows: &[u32]) -> Result<Tensor> {
        self.profiler.time("rows", || self.inner.rows(matrix, rows))
    }

    fn as_activations(&self, x: &Tensor) -> Result<Tensor> {
        self.inner.as_activations(x)
    }

    fn linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.profiler.time("linear", || self.inner.linear(x, matrix))
    }

    fn wide_linear(&self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.profiler.time("linear", || self.inner.wide_linear(x, matrix))
    }

    fn add_linear(&self, residual: Tensor, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        self.profiler.time("add_linear", || self.inner.add_linear(residual, x, matrix))
    }

    fn gated_linear(&self, x: &Tensor, matrix: &Matrix, activation: Activation) -> Result<Tensor> {
        self.profiler.time("gated_linear", || self.inner.gated_linear(x, matrix, activation))
    }

    fn affine(&self, x: &Tensor, matrix: &Matrix, bias: &Tensor, then: Then) -> Result<Tensor> {
        let name = match then {
            Then::Keep => "linear",
            Then::Activate(_) => "activated_linear",
            Then::AddTo(_) => "add_linear",
        };
        self.profiler.time(name, || self.inner.affine(x, matrix, bias, then))
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        self.profiler.time("activate", || self.inner.activate(x, activation))
    }

    fn sum_rows(&self, x: &Tensor, spans: &[Range<usize>]) -> Result<Tensor> {
        self.profiler.time("sum_rows", || self.inner.sum_rows(x, spans))
    }

    fn add(&self, residual: &Tensor, update: &Tensor, scale: f32) -> Result<Tensor> {
        self.profiler.time("add", || self.inner.add(residual, update, scale))
    }

    fn gate(&self, gate: &Tensor, value: &Tensor, activation: Activation) -> Result<Tensor> {
        self.profiler.time("gate", || self.inner.gate(gate, value, activation))
    }

    fn heads(
        &self,
        x: &Tensor,
        head_size: usize,
        norm: Option<&Norm>,
        angles: Option<&Angles>,
    ) -> Result<Tensor> {
        self.profiler.time("norm", || self.inner.heads(x, head_size, norm, angles))
    }

    fn gated_norm(&self, x: &Tensor, norm: &Norm, gate: &Tensor) -> Result<Tensor> {
        self.profiler.time("gated_norm", || self.inner.gated_norm(x, norm, gate))
    }

    fn prepare(&self, pass: Rc<Pass>) -> Result<Box<dyn Mixers>> {
        let inner = self.profiler.time("prepare", || self.inner.prepare(pass))?;
        Ok(Box::new(Timed { inner, profiler: self.profiler.clone() }))
    }
}

impl Mixers for Timed<Box<dyn Mixers>> {
    fn attention(
        &self,
        shape: &AttentionShape,
        queries: &Tensor,
        history: &History,
        span: Range<usize>,
    ) -> Result<Tensor> {
        self.profiler.time("attention", || self.inner.attention(shape, queries, history, span))
    }

    fn convolve(
        &self,
        shape: &DeltaShape,
        x: &Tensor,
        taps: &Tensor,
        before: &[Option<Tensor>],
    ) -> Result<Tensor> {
        self.profiler.time("convolve", || self.inner.convolve(shape, x, taps, before))
    }

    fn delta_rule(
        &self,
        rule: &DeltaRule,
        inputs: &DeltaInputs,
        before: &[Option<Tensor>],
    ) -> Result<(Tensor, Vec<Option<Tensor>>)> {
        self.profiler.time("delta_rule", || self.inner.delta_rule(rule, inputs, before))
    }
}
