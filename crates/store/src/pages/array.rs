//! An array that grows without moving, so that it is read without a lock.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// Segments double in size, so a small database has a small array.
const FIRST_SEGMENT_BITS: u32 = 6;
const SEGMENTS: usize = (33 - FIRST_SEGMENT_BITS) as usize;

/// # Safety
/// All zeros is a value of the type.
pub(crate) unsafe trait Zeroable {}
// SAFETY: zeros are a null pointer.
unsafe impl<T> Zeroable for AtomicPtr<T> {}
// SAFETY: zeros are the number 0.
unsafe impl Zeroable for AtomicU64 {}

#[derive(Default)]
pub(crate) struct Array<T>([OnceLock<Box<[T]>>; SEGMENTS]);

fn locate(index: u32) -> (usize, usize) {
    let position = u64::from(index) + (1 << FIRST_SEGMENT_BITS);
    let bits = position.ilog2();
    let segment = bits - FIRST_SEGMENT_BITS;
    (segment as usize, (position - (1 << bits)) as usize)
}

impl<T: Zeroable> Array<T> {
    /// Returns `None` for an item that has not been allocated, and so is zero.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        let (segment, index) = locate(index);
        Some(&self.0[segment].get()?[index])
    }

    pub fn get_or_grow(&self, index: u32) -> &T {
        let (segment, index) = locate(index);
        &self.0[segment].get_or_init(|| {
            // The allocator zeroes the segment, so that parts which are never written take no memory.
            let items = Box::new_zeroed_slice(1 << (segment as u32 + FIRST_SEGMENT_BITS));
            // SAFETY: `T` is `Zeroable`.
            unsafe { items.assume_init() }
        })[index]
    }
}
