//! The two rules by which keys share the front's bounded resources.

use std::collections::BTreeMap;

/// Chooses who gives way when a resource is full and `newcomer` needs `amount` more of it.
///
/// That is whoever holds most, if that is more than the newcomer would then hold. So a key alone can have
/// everything, and keys that compete end up with equal shares.
pub(crate) fn who_gives_way<Holder: Ord>(
    holdings: impl IntoIterator<Item = (Holder, usize)>,
    newcomer: &Holder,
    amount: usize,
) -> Option<Holder> {
    let totals = totals(holdings);
    let would_hold = totals.get(newcomer).unwrap_or(&0) + amount;
    let (holder, most) = totals.into_iter().max_by_key(|&(_, total)| total)?;
    (most > would_hold).then_some(holder)
}

/// Whether a holder of `own` may take `amount` more of a resource that cannot be taken back, of which `free` is left.
///
/// Nobody adds to a holding beyond what would stay free, so there is room for someone who holds nothing.
pub(crate) fn may_take(own: u64, amount: u64, free: u64) -> bool {
    free.checked_sub(amount).is_some_and(|left| own == 0 || own + amount <= left)
}

pub(crate) fn totals<Holder: Ord>(
    holdings: impl IntoIterator<Item = (Holder, usize)>,
) -> BTreeMap<Holder, usize> {
    let mut totals = BTreeMap::new();
    for (holder, amount) in holdings {
        *totals.entry(holder).or_default() += amount;
    }
    totals
}
