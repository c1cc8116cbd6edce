//! The counts of decisions that both `/status` and `/metrics` show: in all, by key name and by model.

use std::collections::BTreeMap;
use std::time::Duration;

use gavel_protocol::link::ShedReason;
use gavel_protocol::status::{Account, AccountTokens, Requests};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::{HUNG_UP, Labels};
use crate::keys::Scope;
use crate::queue::Timing;

/// Counters are never dropped, so without a bound the names would pile up as keys and models are changed.
const MAX_ACCOUNTS: usize = 1000;
/// The account that all later names share.
const OTHER: &str = "other";

/// A request for a decision that has ended.
pub(crate) struct Decision<'a> {
    pub route: &'a str,
    pub status: u16,
    pub took: Duration,
    /// The key's name, or `None` if the key was refused.
    pub key: Option<&'a str>,
    /// `None` before the first model has loaded.
    pub model: Option<&'a str>,
    pub work: Option<&'a Work>,
    pub shed: Option<ShedReason>,
}

/// What the backend did for a request that it finished.
#[derive(Clone)]
pub(crate) struct Work {
    /// The label of the model that answered, and its fingerprint.
    pub model: String,
    pub fingerprint: String,
    pub timing: Timing,
    pub tokens: AccountTokens,
    pub saved_tokens: u64,
}

#[derive(Default)]
pub(crate) struct Ledger {
    all: Usage,
    by_key: BTreeMap<String, Usage>,
}

/// The decisions of the whole server, or of the keys of one name.
#[derive(Clone)]
pub(crate) struct Usage {
    pub total: Account,
    pub by_model: BTreeMap<String, Account>,
    pub saved_tokens: u64,
    /// By the reason's name.
    pub shed: BTreeMap<&'static str, u64>,
    /// The sum over answered requests.
    pub waited: Duration,
}

/// As much of the ledger as one caller may see.
pub(crate) struct Statement {
    pub usage: Usage,
    pub by_key: BTreeMap<String, Account>,
}

impl Decision<'_> {
    /// The times of a request that was answered.
    pub fn timing(&self) -> Option<Timing> {
        self.work.filter(|_| self.status < 400).map(|work| work.timing)
    }
}

impl Ledger {
    pub fn enter(&mut self, decision: &Decision) {
        self.all.enter(decision);
        if let Some(key) = decision.key {
            account(&mut self.by_key, key).enter(decision);
        }
    }

    pub fn statement(&self, scope: Scope) -> Statement {
        let totals = self.by_key.iter().map(|(name, usage)| (name.clone(), usage.total));
        match scope {
            Scope::Everything => Statement { usage: self.all.clone(), by_key: totals.collect() },
            Scope::Key(own) => Statement {
                usage: self.by_key.get(own).cloned().unwrap_or_default(),
                by_key: totals.filter(|(name, _)| name == own).collect(),
            },
        }
    }
}

impl Default for Usage {
    fn default() -> Self {
        Self {
            total: Account::default(),
            by_model: BTreeMap::new(),
            saved_tokens: 0,
            shed: ShedReason::ALL.map(|reason| (reason.name(), 0)).into(),
            waited: Duration::ZERO,
        }
    }
}

impl Usage {
    fn enter(&mut self, decision: &Decision) {
        charge(&mut self.total, decision);
        if let Some(model) = decision.model {
            charge(account(&mut self.by_model, model), decision);
        }
        if let Some(work) = decision.work {
            self.saved_tokens += work.saved_tokens;
        }
        if let Some(reason) = decision.shed {
            *self.shed.entry(reason.name()).or_default() += 1;
        }
        if let Some(timing) = decision.timing() {
            self.waited += timing.queue;
        }
    }
}

impl Statement {
    pub fn register(&self, registry: &mut Registry) {
        let Usage { total, by_model, saved_tokens, shed, .. } = &self.usage;
        let mut counter = |name, help, count| registry.register(name, help, ConstCounter::new(count));
        counter("tokens_computed", "Tokens that went through the model", total.tokens.computed);
        counter("tokens_saved", "Tokens that the prefix tree shared", *saved_tokens);
        counter("tokens_cached", "Tokens that came from the prefix cache", total.tokens.cached);

        let by_reason = Family::<Labels<1>, Counter>::default();
        for (&reason, &count) in shed {
            by_reason.get_or_create(&[("reason", reason.into())]).inc_by(count);
        }
        registry.register("shed", "Requests turned away because the server was busy", by_reason);

        register_accounts(registry, "key", &self.by_key);
        register_accounts(registry, "model", by_model);
    }
}

fn account<'a, T: Default>(accounts: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    let has_room = accounts.len() < MAX_ACCOUNTS || accounts.contains_key(name);
    accounts.entry(if has_room { name } else { OTHER }.into()).or_default()
}

fn charge(Account { requests, tokens }: &mut Account, decision: &Decision) {
    requests.total += 1;
    match decision.status {
        HUNG_UP => requests.abandoned += 1,
        500.. => requests.failed += 1,
        400.. => requests.refused += 1,
        _ => {
            requests.answered += 1;
            requests.answered_seconds += decision.took.as_secs_f64();
        }
    }
    if let Some(work) = decision.work {
        tokens.input += work.tokens.input;
        tokens.computed += work.tokens.computed;
        tokens.cached += work.tokens.cached;
    }
}

fn register_accounts(registry: &mut Registry, label: &'static str, accounts: &BTreeMap<String, Account>) {
    let requests = Family::<Labels<2>, Counter>::default();
    let tokens = Family::<Labels<2>, Counter>::default();
    for (name, account) in accounts {
        let Requests { answered, refused, failed, abandoned, .. } = account.requests;
        let outcomes =
            [("answered", answered), ("refused", refused), ("failed", failed), ("abandoned", abandoned)];
        for (outcome, count) in outcomes {
            requests.get_or_create(&[(label, name.clone()), ("outcome", outcome.into())]).inc_by(count);
        }
        let AccountTokens { input, computed, cached } = account.tokens;
        for (kind, count) in [("input", input), ("computed", computed), ("cached", cached)] {
            tokens.get_or_create(&[(label, name.clone()), ("kind", kind.into())]).inc_by(count);
        }
    }
    registry.register(format!("{label}_requests"), format!("Decisions by {label} and outcome"), requests);
    registry.register(format!("{label}_tokens"), format!("Tokens of finished decisions by {label}"), tokens);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_beyond_the_bound_share_one_account_and_earlier_ones_keep_theirs() {
        let mut ledger = Ledger::default();
        for number in (0..MAX_ACCOUNTS + 5).chain([0]) {
            ledger.enter(&Decision {
                route: "/decide",
                status: 422,
                took: Duration::ZERO,
                key: Some(&format!("team {number}")),
                model: None,
                work: None,
                shed: None,
            });
        }
        assert_eq!(ledger.by_key.len(), MAX_ACCOUNTS + 1);
        assert_eq!(ledger.by_key[OTHER].total.requests.refused, 5);
        assert_eq!(ledger.by_key["team 0"].total.requests.refused, 2);
    }
}
