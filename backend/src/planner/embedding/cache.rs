//! The vectors of options that have been asked about.
//!
//! Each key has its own, so that no answer's time tells one key of another's options. When the cache is full, the key
//! that holds most loses the vector that it has not used for longest.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use gavel_protocol::link::Owner;
use lru::LruCache;

/// An entry's three allocations, its place in a table that grows by doubling, and its links.
const ENTRY_OVERHEAD_BYTES: usize = 192;

pub struct OptionCache {
    most_bytes: u64,
    by_owner: Mutex<HashMap<Owner, Entries>>,
}

#[derive(Clone)]
pub struct OptionVector {
    /// Its length is 1.
    pub direction: Arc<[f32]>,
    /// What the model read to make it.
    pub tokens: usize,
}

struct Entries {
    by_text: LruCache<String, OptionVector>,
    bytes: u64,
}

impl OptionCache {
    pub fn new(most_bytes: u64) -> Self {
        Self { most_bytes, by_owner: Mutex::default() }
    }

    /// Gives the vector of each text, where it has one.
    pub fn get<'a>(
        &self,
        owner: Option<Owner>,
        texts: impl Iterator<Item = &'a String>,
    ) -> Vec<Option<OptionVector>> {
        let mut by_owner = self.by_owner.lock().unwrap_or_else(PoisonError::into_inner);
        let mut entries = owner.and_then(|owner| by_owner.get_mut(&owner));
        texts.map(|text| entries.as_mut()?.by_text.get(text).cloned()).collect()
    }

    pub fn insert(&self, owner: Owner, text: &str, vector: &OptionVector) {
        let bytes = entry_bytes(text, vector);
        if bytes > self.most_bytes {
            return;
        }
        let mut by_owner = self.by_owner.lock().unwrap_or_else(PoisonError::into_inner);
        let entries =
            by_owner.entry(owner).or_insert_with(|| Entries { by_text: LruCache::unbounded(), bytes: 0 });
        if entries.by_text.put(text.into(), vector.clone()).is_none() {
            entries.bytes += bytes;
        }
        while by_owner.values().map(|entries| entries.bytes).sum::<u64>() > self.most_bytes {
            let fullest =
                by_owner.values_mut().max_by_key(|entries| entries.bytes).expect("some key holds bytes");
            let (text, vector) = fullest.by_text.pop_lru().expect("a key that holds bytes has an entry");
            fullest.bytes -= entry_bytes(&text, &vector);
        }
        by_owner.retain(|_, entries| !entries.by_text.is_empty());
    }
}

fn entry_bytes(text: &str, vector: &OptionVector) -> u64 {
    (text.len() + size_of_val(&*vector.direction) + ENTRY_OVERHEAD_BYTES) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vector() -> OptionVector {
        OptionVector { direction: [1.0; 16].into(), tokens: 3 }
    }

    fn has(cache: &OptionCache, owner: u8, text: &str) -> bool {
        cache.get(Some([owner; 32]), [text.to_owned()].iter())[0].is_some()
    }

    #[test]
    fn a_key_neither_finds_nor_pushes_out_the_vectors_of_one_that_holds_less() {
        let cache = OptionCache::new(10 * entry_bytes("000", &vector()));
        cache.insert([1; 32], "own", &vector());
        for number in 100..200 {
            cache.insert([2; 32], &number.to_string(), &vector());
        }
        assert!(has(&cache, 1, "own") && !has(&cache, 2, "own"));
        let kept: Vec<_> = (100..200).filter(|number| has(&cache, 2, &number.to_string())).collect();
        assert_eq!(kept, Vec::from_iter(191..200));
    }
}
