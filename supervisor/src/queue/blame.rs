//! Strikes against the requests that a backend was working on when it died, kept by their content.
//!
//! Content with enough strikes is a *suspect*, and runs alone so that another death harms nobody else. It is
//! quarantined when it has twice as many, was alone at the last death, and the backend is otherwise well:
//! since its last answer, it has died under nothing else.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

/// Long enough to outlast a client's retries, and short enough that a wrong quarantine mends itself.
pub(crate) const STRIKE_LIFETIME: Duration = Duration::from_secs(600);
/// Sixteen deaths under full passes of the smallest jobs. It bounds the memory of a crash loop.
const MAX_RECORDS: usize = 4096;
/// One death from inside, or three from outside.
const STRIKES_TO_SUSPECT: u32 = 5;
/// Two deaths from inside, or five from outside.
const STRIKES_TO_QUARANTINE: u32 = 10;

pub(super) type ContentHash = [u8; 32];

/// Where a death came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The backend crashed, hung, ran out of memory or broke the link's rules.
    Inside,
    /// Another process killed or stopped it.
    Outside,
}

#[derive(Default)]
pub(super) struct Blame {
    records: HashMap<ContentHash, Record>,
    /// `None` if no backend has died since the last answer.
    streak: Option<Streak>,
}

struct Record {
    strikes: u32,
    is_quarantined: bool,
    expires: Instant,
}

/// The deaths since the last answer.
struct Streak {
    at_every_death: HashSet<ContentHash>,
    had_company: bool,
    /// It would be quarantined, but the backend has yet to show that it can answer the company.
    accused: Option<ContentHash>,
}

impl Origin {
    /// A death from outside still counts a little, since a watchdog may be killing what a request blows up.
    fn strikes(self) -> u32 {
        match self {
            Self::Inside => 5,
            Self::Outside => 2,
        }
    }
}

impl Blame {
    /// Strikes the content that was being worked on. It `had_company` if other jobs can show that the backend is well.
    pub fn on_death(&mut self, begun: HashSet<ContentHash>, had_company: bool, origin: Origin, now: Instant) {
        if begun.is_empty() && origin == Origin::Outside {
            return;
        }
        self.records.retain(|_, record| now < record.expires);
        for &content in &begun {
            self.strike(content, origin, now);
        }
        let streak = self.streak.get_or_insert_with(|| Streak {
            at_every_death: begun.clone(),
            had_company: false,
            accused: None,
        });
        streak.at_every_death.retain(|content| begun.contains(content));
        streak.had_company |= had_company;
        let has_enough = |content: &ContentHash| {
            self.records.get(content).is_some_and(|record| record.strikes >= STRIKES_TO_QUARANTINE)
        };
        streak.accused =
            streak.at_every_death.iter().copied().find(|content| begun.len() == 1 && has_enough(content));
        if let Some(content) = streak.accused.filter(|_| !streak.had_company) {
            self.quarantine(&content);
            // Those deaths are explained, and are no sign of illness when another request is judged.
            self.streak = None;
        }
    }

    /// Clears the content's strikes. Gives true if this answer was the evidence that quarantines another request.
    pub fn on_answer(&mut self, content: &ContentHash) -> bool {
        self.records.remove(content);
        let accused = self.streak.take().and_then(|streak| streak.accused);
        accused.is_some_and(|accused| self.quarantine(&accused))
    }

    pub fn is_suspect(&self, content: &ContentHash, now: Instant) -> bool {
        self.record(content, now).is_some_and(|record| record.strikes >= STRIKES_TO_SUSPECT)
    }

    pub fn is_quarantined(&self, content: &ContentHash, now: Instant) -> bool {
        self.record(content, now).is_some_and(|record| record.is_quarantined)
    }

    /// Clears every strike, and gives the number of quarantines that this lifts.
    pub fn clear(&mut self, now: Instant) -> usize {
        let lifted = self.records.keys().filter(|content| self.is_quarantined(content, now)).count();
        *self = Self::default();
        lifted
    }

    fn strike(&mut self, content: ContentHash, origin: Origin, now: Instant) {
        let expires = now + STRIKE_LIFETIME;
        let record =
            self.records.entry(content).or_insert(Record { strikes: 0, is_quarantined: false, expires });
        record.strikes = record.strikes.saturating_add(origin.strikes());
        record.expires = expires;
        if self.records.len() > MAX_RECORDS
            && let Some((&oldest, _)) = self.records.iter().min_by_key(|(_, record)| record.expires)
        {
            self.records.remove(&oldest);
        }
    }

    /// Gives false if the content has been cleared meanwhile.
    fn quarantine(&mut self, content: &ContentHash) -> bool {
        let Some(record) = self.records.get_mut(content) else { return false };
        record.is_quarantined = true;
        true
    }

    fn record(&self, content: &ContentHash, now: Instant) -> Option<&Record> {
        self.records.get(content).filter(|record| now < record.expires)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a death under those letters, from outside if it ends in `!`, or `+` and a letter for an answer.
    fn quarantined_after(history: &str) -> String {
        let mut blame = Blame::default();
        let now = Instant::now();
        for word in history.split(' ') {
            let letters = word.bytes().filter(u8::is_ascii_lowercase).map(|letter| [letter; 32]);
            let origin = if word.ends_with('!') { Origin::Outside } else { Origin::Inside };
            match word.strip_prefix('+') {
                Some(letter) => drop(blame.on_answer(&[letter.as_bytes()[0]; 32])),
                None => blame.on_death(letters.clone().collect(), letters.count() > 1, origin, now),
            }
        }
        (b'a'..=b'z').filter(|&letter| blame.is_quarantined(&[letter; 32], now)).map(char::from).collect()
    }

    #[test]
    fn content_under_which_a_well_backend_fails_twice_is_quarantined() {
        for history in ["a a", "a +b a", "! a ! a", "abc a +b", "abc +b a"] {
            assert_eq!(quarantined_after(history), "a", "{history}");
        }
        assert_eq!(quarantined_after("a a b b"), "ab");
    }

    #[test]
    fn a_backend_that_fails_under_anything_quarantines_nothing() {
        for history in ["a b a b a b +c", "abc a b c +d", "- a a", "ab ab +c"] {
            assert_eq!(quarantined_after(history), "", "{history}");
        }
    }

    #[test]
    fn kills_from_outside_quarantine_only_when_five_in_a_row_meet_the_same_content() {
        assert_eq!(quarantined_after("a! a! a! a! +a a! a! a! a!"), "");
        assert_eq!(quarantined_after("a! a! a! a! a!"), "a");
    }
}
