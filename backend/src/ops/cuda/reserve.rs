//! Memory that is held for cuBLAS, which loads a kernel when a product first needs it, outside the pool.
//!
//! A neighbour cannot take what is held. On a full card it is handed back for the length of a product whose shape is
//! new. What cuBLAS keeps is held no longer, so the two together stay within the same share of the cap. What it
//! takes beyond that is charged to the pool's share.

use std::collections::HashSet;

use candle_core::{DType, Error, Result};

use super::Product;
use crate::ops::Fault;

pub const RESERVE_BYTES: u64 = 128 << 20;
const BLOCK_BYTES: u64 = 8 << 20;
/// Products whose heights are this near are taken to use one kernel, since asking the driver takes time. Below
/// this, cuBLAS has kernels for single heights.
const HEIGHT_STEP: u32 = 32;

/// A GPU's memory outside the pool.
pub trait Card {
    /// Memory that is freed when this is dropped.
    type Block;

    /// `None` if the context is spoilt.
    fn free_bytes(&self) -> Option<u64>;

    fn allocate(&self, bytes: u64) -> Option<Self::Block>;

    /// Counts what cuBLAS has taken beyond the reserve against the cap.
    fn charge(&self, bytes: u64);
}

/// Why a product failed.
pub struct Failure {
    pub error: Error,
    /// Whether cuBLAS fails in this way when it has no room.
    pub may_lack_memory: bool,
}

type Outcome = std::result::Result<(), Failure>;

pub struct Reserve<C: Card> {
    card: C,
    blocks: Vec<C::Block>,
    /// What cuBLAS has not taken yet.
    unspent_bytes: u64,
    known_shapes: HashSet<(DType, [u32; 5])>,
}

impl<C: Card> Reserve<C> {
    /// It holds nothing until [`Self::hold`] is called.
    pub fn new(card: C) -> Self {
        Self { card, blocks: Vec::new(), unspent_bytes: 0, known_shapes: HashSet::new() }
    }

    pub fn hold(&mut self) -> Result<()> {
        self.unspent_bytes = RESERVE_BYTES;
        self.refill();
        if self.held_bytes() < RESERVE_BYTES { Err(Fault::OutOfDeviceMemory.into()) } else { Ok(()) }
    }

    /// Makes a call to cuBLAS for `product`.
    pub fn call(&mut self, product: &Product, narrow: DType, cublas: impl FnOnce() -> Outcome) -> Result<()> {
        let Product { out, x, adds, .. } = product;
        let height =
            if out.height < HEIGHT_STEP { out.height } else { out.height.next_multiple_of(HEIGHT_STEP) };
        let shape = (narrow, [height, out.width, x.width, out.is_f32, u32::from(*adds)]);
        let result = if self.known_shapes.insert(shape) { self.lend(cublas) } else { cublas() };
        result.map_err(|Failure { error, may_lack_memory }| {
            if may_lack_memory && self.is_card_full() { Fault::OutOfDeviceMemory.into() } else { error }
        })
    }

    fn lend(&mut self, cublas: impl FnOnce() -> Outcome) -> Outcome {
        let Some(mut before) = self.card.free_bytes() else { return cublas() };
        if before < RESERVE_BYTES {
            before += self.held_bytes();
            self.blocks.clear();
        }
        let result = cublas();
        let taken = before.saturating_sub(self.card.free_bytes().unwrap_or(before));
        // The driver gives only the whole card's use. No kernel is this large, so a neighbour took it meanwhile.
        let taken = if taken > RESERVE_BYTES { 0 } else { taken };
        self.card.charge(taken.saturating_sub(self.unspent_bytes));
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

    use super::*;
    use crate::ops::cuda::View;

    const MIB: u64 = 1 << 20;

    /// A card's free bytes, and those that were charged.
    #[derive(Clone)]
    struct Free(Rc<Cell<u64>>, Rc<Cell<u64>>);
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

        fn charge(&self, bytes: u64) {
            self.1.update(|charged| charged + bytes);
        }
    }

    impl Drop for Taken {
        fn drop(&mut self) {
            self.0.0.update(|free| free + self.1);
        }
    }

    fn held_on(free_bytes: u64) -> (Reserve<Free>, Free) {
        let card = Free(Rc::new(Cell::new(free_bytes)), Rc::default());
        let mut reserve = Reserve::new(card.clone());
        reserve.hold().unwrap();
        (reserve, card)
    }

    /// A product of this height, for which cuBLAS loads a kernel of this size.
    fn multiply(reserve: &mut Reserve<Free>, height: u32, kernel_bytes: u64) -> Result<()> {
        multiply_in(DType::F16, reserve, height, kernel_bytes)
    }

    fn multiply_in(narrow: DType, reserve: &mut Reserve<Free>, height: u32, kernel_bytes: u64) -> Result<()> {
        let card = reserve.card.clone();
        reserve.call(&product(height), narrow, || {
            card.allocate(kernel_bytes).map(std::mem::forget).ok_or_else(|| failure(true))
        })
    }

    fn product(height: u32) -> Product {
        let view = View { height, ..View::default() };
        Product { out: view, x: view, weights: view, scale: 1.0, adds: false }
    }

    fn failure(may_lack_memory: bool) -> Failure {
        Failure { error: Error::msg("a status of cuBLAS's"), may_lack_memory }
    }

    #[test]
    fn the_kernels_of_each_small_height_and_each_type_are_counted_beyond_the_reserve() {
        let (mut reserve, card) = held_on(1024 * MIB);
        for (narrow, height) in [(DType::F16, 1), (DType::F16, 2), (DType::F16, 31), (DType::BF16, 31)] {
            multiply_in(narrow, &mut reserve, height, 40 * MIB).unwrap();
        }
        assert_eq!((reserve.held_bytes(), card.1.get()), (0, 160 * MIB - RESERVE_BYTES));
    }

    #[test]
    fn what_a_neighbour_takes_during_a_product_is_not_counted() {
        let (mut reserve, card) = held_on(1024 * MIB);
        multiply(&mut reserve, 100, 512 * MIB).unwrap();
        assert_eq!((reserve.held_bytes(), card.1.get()), (RESERVE_BYTES, 0));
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
            assert_eq!(Fault::of(&error), Some(Fault::OutOfDeviceMemory));
        }
        let refused = reserve.call(&product(100), DType::F16, || Err(failure(false)));
        assert_eq!(Fault::of(&refused.unwrap_err()), None);
    }

    #[test]
    fn a_card_with_no_room_for_the_reserve_stops_the_start() {
        let error = Reserve::new(Free(Rc::new(Cell::new(100 * MIB)), Rc::default())).hold().unwrap_err();
        assert_eq!(Fault::of(&error), Some(Fault::OutOfDeviceMemory));
    }
}
