//! Clef's head: options gather evidence from every token, and then all questions are decided together.
//!
//! It follows `JointSchemaHead` in Cloudflare's joint_schema_model.py.

use std::ops::Range;

use anyhow::{Context, ensure};
use candle_core::{DType, Result, Tensor};
use gavel_protocol::QuestionType;
use serde::Deserialize;

use super::blocks::{FeedForward, Groups, MultiHead, Scorer, Tensors, add_to_each, dot, project, select};
use super::{FormHead, FormQuery, FormShape, FormSpec, by_field};
use crate::folder::Folder;
use crate::layout::{CLEF_CONFIG, CLEF_WEIGHTS};
use crate::model::config::{Config, Size};
use crate::model::layer::normalize;
use crate::model::linear::Linear;
use crate::ops::{Activation, Matrix, Norm, Ops};
use crate::progress::Progress;
use crate::row::Field;
use crate::weights::Weights;

const LARGEST_SCALE: f64 = 100.0;
/// The least lengths that torch's `normalize` and `cosine_similarity` divide by.
const NORMALIZE_FLOOR: f32 = 1e-12;
const COSINE_FLOOR: f32 = 1e-8;

#[derive(Deserialize)]
struct Shape {
    hidden_size: Size,
    width: Size,
    routing_layers: usize,
    layers: usize,
    heads: Size,
    feedforward: Size,
}

struct Clef {
    hidden_norm: Norm,
    memory: Linear,
    question: Linear,
    global: Linear,
    option_context: Linear,
    option_lexical: Linear,
    option_question: Linear,
    types: Tensor,
    evidence_layers: Vec<EvidenceLayer>,
    summary_norm: Norm,
    field_layers: Vec<FieldLayer>,
    field_norm: Norm,
    option_norm: Norm,
    residual: Scorer,
    prior_scale: f64,
    joint_scale: f64,
    gate: f64,
}

struct EvidenceLayer {
    query_norm: Norm,
    memory_norm: Norm,
    attention: MultiHead,
    feed_forward_norm: Norm,
    feed_forward: FeedForward,
}

/// torch's `TransformerDecoderLayer`, with its norms first.
struct FieldLayer {
    norms: [Norm; 3],
    among_fields: MultiHead,
    over_memory: MultiHead,
    feed_forward: FeedForward,
}

/// Every token of a prompt, as the layers attend to it.
struct Memory {
    states: Tensor,
    whole: Groups,
}

impl FormSpec {
    pub fn clef(folder: &Folder, hidden: usize, progress: &Progress) -> anyhow::Result<Self> {
        let shape: Shape = folder.json::<Config>(CLEF_CONFIG)?.parse().context(CLEF_CONFIG)?;
        let own = shape.hidden_size.0;
        ensure!(own == hidden, "{CLEF_CONFIG}: `hidden_size` is {own}, but the model's is {hidden}");
        Ok(Self {
            weights: Weights::open(folder, &[CLEF_WEIGHTS.into()], progress)?,
            // An option takes several tokens, so one feed-forward's width for each token covers the options too.
            floats_per_state: 4 * hidden + 7 * shape.width.0 + shape.feedforward.0,
            most_states: None,
            file: CLEF_WEIGHTS,
            shape: Box::new(shape),
        })
    }
}

impl FormShape for Shape {
    fn load(&self, tensors: &Tensors) -> anyhow::Result<Box<dyn FormHead>> {
        let (hidden, width, heads, inner) =
            (self.hidden_size.0, self.width.0, self.heads.0, self.feedforward.0);
        let gelu = Activation::ExactGelu;
        let evidence_layer = |layer: &Tensors| {
            Ok(EvidenceLayer {
                query_norm: layer.layer_norm("query_norm", width)?,
                memory_norm: layer.layer_norm("memory_norm", width)?,
                attention: layer.multi_head("attention", width, heads)?,
                feed_forward_norm: layer.layer_norm("feedforward_norm", width)?,
                feed_forward: layer.feed_forward(["feedforward.0", "feedforward.3"], width, inner, gelu)?,
            })
        };
        let field_layer = |layer: &Tensors| {
            let norm = |module| layer.layer_norm(module, width);
            Ok(FieldLayer {
                norms: [norm("norm1")?, norm("norm2")?, norm("norm3")?],
                among_fields: layer.multi_head("self_attn", width, heads)?,
                over_memory: layer.multi_head("multihead_attn", width, heads)?,
                feed_forward: layer.feed_forward(["linear1", "linear2"], width, inner, gelu)?,
            })
        };
        let projection = |name| tensors.linear_without_bias(&format!("{name}_projection"), hidden, width);
        let number = |name| anyhow::Ok(f64::from(tensors.floats(name, &[])?.to_scalar::<f32>()?));
        // Unlike `min`, `clamp` keeps a NaN.
        let scale = |name| number(name).map(|logarithm| logarithm.exp().clamp(0.0, LARGEST_SCALE));
        Ok(Box::new(Clef {
            hidden_norm: tensors.layer_norm("hidden_norm", hidden)?,
            memory: projection("memory")?,
            question: projection("question")?,
            global: projection("global")?,
            option_context: projection("option_context")?,
            option_lexical: projection("option_lexical")?,
            option_question: projection("option_question")?,
            types: tensors.floats("type_embedding.weight", &[QuestionType::ALL.len(), width])?,
            evidence_layers: tensors.list("evidence_layers", self.routing_layers, evidence_layer)?,
            summary_norm: tensors.layer_norm("option_summary_norm", width)?,
            field_layers: tensors.list("layers", self.layers, field_layer)?,
            field_norm: tensors.layer_norm("field_norm", width)?,
            option_norm: tensors.layer_norm("option_norm", width)?,
            residual: tensors.scorer(["residual_scorer.0", "residual_scorer.3"], 4 * width, width)?,
            prior_scale: scale("prior_logit_scale")?,
            joint_scale: scale("joint_logit_scale")?,
            gate: ((-number("residual_gate")?).exp() + 1.0).recip(),
        }))
    }
}

impl FormHead for Clef {
    fn logits(&self, ops: &dyn Ops, labels: &Matrix, forms: &[FormQuery]) -> Result<Vec<Vec<f32>>> {
        let mut logits = Vec::new();
        for form in forms {
            logits.extend(by_field(&self.score(ops, labels, form)?, form.fields)?);
        }
        Ok(logits)
    }

    fn needs_tokens(&self) -> bool {
        true
    }
}

impl Clef {
    /// One logit for each option of each field.
    fn score(&self, ops: &dyn Ops, language_head: &Matrix, form: &FormQuery) -> Result<Tensor> {
        let FormQuery { fields, tokens, .. } = form;
        let states = wide_norm(ops, &Tensor::cat(&form.states, 0)?, &self.hidden_norm)?;
        let memory =
            Memory { states: project(ops, &self.memory, &states)?, whole: Groups::new(ops, [tokens.len()])? };

        let question_spans: Vec<_> = fields.iter().map(|field| field.question.clone()).collect();
        let option_spans: Vec<_> = fields.iter().flat_map(|field| field.options.clone()).collect();
        let mean_states =
            |spans: &[Range<usize>]| means(&select(&states, spans.iter().cloned().flatten())?, spans);
        let questions = mean_states(&question_spans)?;
        let contexts = mean_states(&option_spans)?;
        let last = select(&states, [tokens.len() - 1])?;
        drop(states);
        let option_tokens: Vec<_> =
            option_spans.iter().flat_map(|span| &tokens[span.clone()]).copied().collect();
        let words = means(&ops.rows(language_head, &option_tokens)?, &option_spans)?;
        let owners = fields.iter().enumerate().flat_map(|(index, field)| vec![index; field.options.len()]);
        let by_option = |by_field: &Tensor| select(by_field, owners.clone());

        let mut options = ((project(ops, &self.option_context, &contexts)?
            + project(ops, &self.option_lexical, &words)?)?
            + by_option(&project(ops, &self.option_question, &questions)?)?)?;
        for layer in &self.evidence_layers {
            options = layer.apply(ops, &options, &memory)?;
        }

        let bases = project(ops, &self.question, &questions)?;
        let summaries = wide_norm(ops, &summaries(&options, &bases, fields)?, &self.summary_norm)?;
        let types = select(&self.types, fields.iter().map(|field| type_row(field.kind)))?;
        let mut decisions =
            (add_to_each(ops, &(bases + summaries)?, &project(ops, &self.global, &last)?)? + types)?;
        let all_fields = Groups::new(ops, [fields.len()])?;
        for layer in &self.field_layers {
            decisions = layer.apply(ops, &decisions, &all_fields, &memory)?;
        }

        let decisions = by_option(&wide_norm(ops, &decisions, &self.field_norm)?)?;
        let options = wide_norm(ops, &options, &self.option_norm)?;
        let features = [&decisions, &options, &(&decisions * &options)?, &(&decisions - &options)?.abs()?];
        let residual = self.residual.apply(ops, &Tensor::cat(&features, 1)?.contiguous()?)?;
        let joint = ((cosine(&decisions, &options, COSINE_FLOOR)? * self.joint_scale)? + residual)?;
        let prior = cosine(&words, &by_option(&questions.broadcast_add(&last)?)?, NORMALIZE_FLOOR)?;
        (prior * self.prior_scale)? + (joint * self.gate)?
    }
}

impl EvidenceLayer {
    fn apply(&self, ops: &dyn Ops, options: &Tensor, memory: &Memory) -> Result<Tensor> {
        let queries = normalize(ops, options, &self.query_norm)?;
        let evidence = normalize(ops, &memory.states, &self.memory_norm)?;
        let attended = self.attention.attend(ops, &queries, &evidence, &memory.whole)?;
        self.feed_forward.add_to(
            ops,
            &self.attention.add_to(ops, options, &attended)?,
            &self.feed_forward_norm,
        )
    }
}

impl FieldLayer {
    fn apply(&self, ops: &dyn Ops, x: &Tensor, all_fields: &Groups, memory: &Memory) -> Result<Tensor> {
        let [first_norm, second_norm, third_norm] = &self.norms;
        let normal = normalize(ops, x, first_norm)?;
        let x = self.among_fields.add_to(
            ops,
            x,
            &self.among_fields.attend(ops, &normal, &normal, all_fields)?,
        )?;
        let normal = normalize(ops, &x, second_norm)?;
        let attended = self.over_memory.attend(ops, &normal, &memory.states, &memory.whole)?;
        self.feed_forward.add_to(ops, &self.over_memory.add_to(ops, &x, &attended)?, third_norm)
    }
}

/// For each field, its options weighted by the softmax of how well each matches the field's base.
fn summaries(options: &Tensor, bases: &Tensor, fields: &[Field]) -> Result<Tensor> {
    let scale = (options.dim(1)? as f64).sqrt().recip();
    let mut summaries = Vec::new();
    let mut first = 0;
    for (index, field) in fields.iter().enumerate() {
        let own = options.narrow(0, first, field.options.len())?;
        let scores = (dot(&own, &bases.narrow(0, index, 1)?)? * scale)?.unsqueeze(1)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(0)?)?.exp()?;
        summaries.push(own.broadcast_mul(&weights.broadcast_div(&weights.sum_keepdim(0)?)?)?.sum_keepdim(0)?);
        first += field.options.len();
    }
    Tensor::cat(&summaries, 0)
}

/// `rows` has those of each span in turn. This gives the mean of each span's.
fn means(rows: &Tensor, spans: &[Range<usize>]) -> Result<Tensor> {
    let device = rows.device();
    let owners = (0u32..).zip(spans).flat_map(|(index, span)| span.clone().map(move |_| index));
    let lengths = Tensor::from_iter(spans.iter().map(|span| span.len() as f32), device)?;
    let sums = Tensor::zeros((spans.len(), rows.dim(1)?), DType::F32, device)?;
    sums.index_add(&Tensor::from_iter(owners, device)?, rows, 0)?.broadcast_div(&lengths.unsqueeze(1)?)
}

/// Row by row.
fn cosine(left: &Tensor, right: &Tensor, least_length: f32) -> Result<Tensor> {
    let length = |x: &Tensor| dot(x, x)?.sqrt()?.maximum(least_length);
    dot(left, right)? / (length(left)? * length(right)?)?
}

fn wide_norm(ops: &dyn Ops, x: &Tensor, norm: &Norm) -> Result<Tensor> {
    normalize(ops, x, norm)?.to_dtype(DType::F32)?.contiguous()
}

fn type_row(kind: QuestionType) -> usize {
    match kind {
        QuestionType::Noul => 0,
        QuestionType::Choice => 1,
        QuestionType::Score => 2,
    }
}
