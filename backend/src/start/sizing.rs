//! Fits a start to its memory: defaults shrink, and what still does not fit is refused.

use std::sync::OnceLock;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use gavel_protocol::link::{Level, Settings};

use super::checkpoints::Checkpoints;
use crate::device::{Profile, Room};
use crate::limit::{Kind, Limit};
use crate::memory::{self, Demand, Plan};
use crate::report::Reporter;

/// The default of `--max-tokens` shrinks no further. Below this, a layout's own text leaves little for a state.
const FEWEST_DEFAULT_TOKENS: usize = 1024;

static TIGHTEST_LIMIT: OnceLock<Limit> = OnceLock::new();

/// Gives the limit that this process would run into first, once its plan is made.
pub fn tightest_limit() -> Option<Limit> {
    TIGHTEST_LIMIT.get().copied()
}

/// Makes a plan in which the largest request fits, lowering the default of `--max-tokens` if it must.
pub fn plan(
    settings: &Settings,
    models: &mut [Checkpoints],
    profile: &Profile,
    room: &Room,
    reporter: &Reporter,
) -> Result<Plan> {
    let options = memory::Options::of(settings);
    let plan_with = |models: &[Checkpoints], options| {
        let families: Vec<_> = models.iter().flat_map(|model| &model.families).collect();
        Plan::new(&families, profile, room, options)
    };
    // A cap states what the operator expects the settings to fit in, so it is checked and nothing shrinks for it.
    let uncapped = memory::Options { cap: None, ..options };
    let mut shrunk = None;
    while let Some(shortage) = plan_with(models, uncapped).shortage()
        && let Some(tokens) = shrink_defaults(settings, models)
    {
        shrunk = Some((shortage.limit, tokens));
    }

    let plan = plan_with(models, options);
    if let Some(shortage) = plan.shortage() {
        bail!(refusal(shortage, longest_prompt(models.iter()), plan.needs.weights));
    }
    if let Some((limit, tokens)) = shrunk {
        let advice = format!("longer prompts are refused, and for more, {}", limit.remedy());
        reporter
            .log(Level::Warn, format!("{limit}, so the default of --max-tokens is {tokens} here; {advice}"));
    }
    if let Some(Demand { limit, .. }) = plan.tightest {
        TIGHTEST_LIMIT.get_or_init(|| limit);
    }
    report_smaller_cache(&plan, settings, reporter);
    Ok(plan)
}

/// Lowers the longest prompt of the models that were given no `--max-tokens` to the next power of two, and gives
/// that. Steps so coarse leave room for the prefix cache, and seldom differ between one start and the next.
fn shrink_defaults(settings: &Settings, models: &mut [Checkpoints]) -> Option<usize> {
    let at_default = models.iter_mut().zip(&settings.models).filter(|(_, given)| given.max_tokens.is_none());
    let mut at_default: Vec<_> = at_default.map(|(model, _)| model).collect();
    let tokens = longest_prompt(at_default.iter().map(|model| &**model)).next_power_of_two() / 2;
    if tokens < FEWEST_DEFAULT_TOKENS {
        return None;
    }
    for model in &mut at_default {
        model.limit_tokens(tokens);
    }
    Some(tokens)
}

fn longest_prompt<'a>(models: impl Iterator<Item = &'a Checkpoints>) -> usize {
    models.flat_map(|model| &model.families).map(|family| family.max_tokens).max().unwrap_or(0)
}

fn refusal(Demand { limit, bytes }: Demand, tokens: usize, weight_bytes: u64) -> String {
    let (needed, weights, remedy) = (ByteSize(bytes), ByteSize(weight_bytes), limit.remedy());
    let request = format!("one request of --max-tokens {tokens} needs {needed}");
    match limit.kind {
        Kind::FileSize => format!("{limit}, but the weights are held in a memory file of {needed}; {remedy}"),
        Kind::Data => {
            format!("{limit}, but {request}, as that limit counts it; {remedy} or lower --max-tokens")
        }
        _ => format!("{limit}, but {request}, of which {weights} is weights; {remedy} or lower --max-tokens"),
    }
}

fn report_smaller_cache(plan: &Plan, settings: &Settings, reporter: &Reporter) {
    let asked = ByteSize(settings.prefix_cache.unwrap_or(memory::DEFAULT_PREFIX_CACHE_BYTES));
    let given = ByteSize(plan.cache_bytes);
    if given < asked {
        let level = if settings.prefix_cache.is_some() { Level::Warn } else { Level::Info };
        let advice = "for more, allow more memory or lower --max-tokens";
        reporter.log(
            level,
            format!("--prefix-cache is {asked}, but the memory plan leaves it {given}; {advice}"),
        );
    }
}
