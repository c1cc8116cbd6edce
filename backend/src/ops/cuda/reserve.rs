//! Memory that is held for cuBLAS, which loads a kernel when a product first needs it, outside the pool.
//!
//! A neighbour cannot take what is held. On a full card it is handed back for the length of a product whose shape is
//! new. What cuBLAS keeps is held no longer, so the two together stay within the same share of the cap.

use std::collections::HashSet;

use candle_core::Result;

use super::Product;
use crate::ops::Fault;

pub const RESERVE_BYTES: u64 = 128 << 20;
const BLOCK_BYTES: u64 = 8 << 20;
/// Products whose heights are this near are taken to use one kernel, since asking the driver takes time.
const HEIGHT_STEP: u32 = 32;

/// A GPU's memory outside the pool.
pub trait Card {
    /// Memory that is freed when this is dropped.
    type Block;

    /// `None` if the context is spoilt.
    fn free_bytes(&self) -> Option<u64>;

    fn allocate(&self, bytes: u64) -> Option<Self::Block>;
}

pub struct Reserve<C: Card> {
    card: C,
    blocks: Vec<C::Block>,
    /// What cuBLAS has not taken yet.
    unspent_bytes: u64,
    known_shapes: HashSet<[u32; 5]>,
}

impl<C: Card> Reserve<C> {
    /// It holds nothing until [`Self::hold`] is called.
    pub fn new(card: C) -> Self {
        Self { card, blocks: Vec::new(), unspent_bytes: 0, known_shapes: HashSet::new() }
    }

    pub fn hold(&mut self) -> Result<()> {
        self.unspent_bytes = RESERVE_BYTES;
        self.refill();
        if self.held_bytes() < RESERVE_BYTES { Err(Fault::OutOfMemory.into()) } else { Ok(()) }
    }

    /// Makes a call to cuBLAS for `product`.
    pub fn call(&mut self, product: &Product, cublas: impl FnOnce() -> Result<()>) -> Result<()> {
        let Product { out, x, adds, .. } = product;
        let shape = [out.height / HEIGHT_STEP, out.width, x.width, out.is_f32, u32::from(*adds)];
        let result = if self.known_shapes.insert(shape) { self.lend(cublas) } else { cublas() };
        // A kernel that cuBLAS has no room to load is reported as an internal error, or a failed execution.
        result.map_err(|error| if self.is_card_full() { Fault::OutOfMemory.into() } else { error })
    }

    fn lend(&mut self, cublas: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(mut before) = self.card.free_bytes() else { return cublas() };
        if before < RESERVE_BYTES {
            before += self.held_bytes();
            self.blocks.clear();
        }
        let result = cublas();
        let taken = before.saturating_sub(self.card.free_bytes().unwrap_or(before));
        self.unspent_bytes = self.unspent_bytes.saturating_sub(taken);
        self.refill();
        result
    }

    fn refill(&mut self) {
        let wanted = (self.unspent_bytes / BLOCK_BYTES) as usize;
        self.blocks.truncate(wanted);
        let more = (self.blocks.len()..wanted).map_while(|_| self.card.allocate(BLOCK_BYTES));
        self.blocks.extend(more);
    }

    fn held_bytes(&self) -> u64 {
        self.blocks.len() as u64 * BLOCK_BYTES
    }

    fn is_card_full(&self) -> bool {
        self.card.free_bytes().is_some_and(|free| free < RESERVE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use candle_core::bail;

    use super::*;
    use crate::ops::cuda::View;

    const MIB: u64 = 1 << 20;

    /// A card's free bytes.
    #[derive(Clone)]
    struct Free(Rc<Cell<u64>>);
    struct Taken(Free, u64);

    impl Card for Free {
        type Block = Taken;

        fn free_bytes(&self) -> Option<u64> {
            Some(self.0.get())
        }

        fn allocate(&self, bytes: u64) -> Option<Taken> {
            self.0.set(self.0.get().checked_sub(bytes)?);
            Some(Taken(self.clone(), bytes))
        }
    }

    impl Drop for Taken {
        fn drop(&mut self) {
            self.0.0.update(|free| free + self.1);
        }
    }

    fn held_on(free_bytes: u64) -> (Reserve<Free>, Free) {
        let card = Free(Rc::new(Cell::new(free_bytes)));
        let mut reserve = Reserve::new(card.clone());
        reserve.hold().unwrap();
        (reserve, card)
    }

    /// A product of this height, for which cuBLAS loads a kernel of this size.
    fn multiply(reserve: &mut Reserve<Free>, height: u32, kernel_bytes: u64) -> Result<()> {
        let view = View { height, ..View::default() };
        let card = reserve.card.clone();
        reserve.call(&Product { out: view, x: view, weights: view, adds: false }, || {
            let Some(kernel) = card.allocate(kernel_bytes) else { bail!("CUBLAS_STATUS_EXECUTION_FAILED") };
            std::mem::forget(kernel);
            Ok(())
        })
    }

    #[test]
    fn cublas_can_load_kernels_after_a_neighbour_has_filled_the_card() {
        let (mut reserve, card) = held_on(1024 * MIB);
        for height in [100, 200, 300] {
            card.0.set(0);
            multiply(&mut reserve, height, 40 * MIB).unwrap();
        }
        assert_eq!((reserve.held_bytes(), card.0.get()), (8 * MIB, 0));
    }

    #[test]
    fn the_reserve_and_the_kernels_together_take_no_more_than_the_reserve_did() {
        let (mut reserve, card) = held_on(1024 * MIB);
        multiply(&mut reserve, 100, 48 * MIB).unwrap();
        assert_eq!((reserve.held_bytes(), card.0.get()), (80 * MIB, 1024 * MIB - RESERVE_BYTES));
    }

    #[test]
    fn a_failure_of_cublas_is_out_of_memory_only_on_a_full_card() {
        let (mut reserve, card) = held_on(1024 * MIB);
        assert_eq!(Fault::of(&multiply(&mut reserve, 100, 2048 * MIB).unwrap_err()), None);
        card.0.set(0);
        for height in [100, 200] {
            let error = multiply(&mut reserve, height, 200 * MIB).unwrap_err();
            assert_eq!(Fault::of(&error), Some(Fault::OutOfMemory));
        }
    }

    #[test]
    fn a_card_with_no_room_for_the_reserve_stops_the_start() {
        let error = Reserve::new(Free(Rc::new(Cell::new(100 * MIB)))).hold().unwrap_err();
        assert_eq!(Fault::of(&error), Some(Fault::OutOfMemory));
    }
}
