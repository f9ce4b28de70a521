//! Keeps SQLite within its thread's stack.
//!
//! SQLite's own limits on nesting multiply: flattening puts expressions of the greatest depth inside one
//! another, and a `VALUES` list is a compound of any length. What it does cope with at any point is an
//! allocation that fails. So its allocator refuses in two cases, which between them cover every recursion:
//!
//! - One that allocates as it descends is stopped at a fraction of the stack.
//! - One that does not is walking nodes that were allocated before, at least one for each level. So a
//!   connection may hold only as many nodes as the stack has room for frames.

use std::cell::Cell;
use std::ops::RangeInclusive;

use crate::{Error, ErrorKind};

/// The blocks that count as nodes. An `Expr` and a `Select` lie within it, and names and pages do not.
const NODE_SIZES: RangeInclusive<usize> = 64..=640;
/// The largest frames that SQLite spends on a node, with or without optimization: about 500 bytes for an
/// operator, and 800 for the three or more nodes of one term of a compound.
const STACK_PER_NODE: usize = 512;
/// A tree that was copied within this share of the stack can be walked, with larger frames, within the whole.
const ALLOCATING_SHARE: usize = 8;
/// Twice a main thread's stack, which is all that SQLite has in process.
const DEEPEST_ALLOCATION: usize = 16 << 20;
/// A thread that has declared nothing runs no client's SQL, and is taken for a main thread.
const UNDECLARED_DEPTH: usize = (8 << 20) / ALLOCATING_SHARE;
const UNSET: usize = usize::MAX;

thread_local! {
    /// The address below which nothing is allocated. Stacks grow downwards.
    static FLOOR: Cell<usize> = const { Cell::new(UNSET) };
    static MAX_NODES: Cell<Option<isize>> = const { Cell::new(None) };
}

/// Call it at the start of each thread that runs clients' SQL, with the size of its stack.
pub fn declare_stack(size: usize) {
    FLOOR.set(position() - DEEPEST_ALLOCATION.min(size / ALLOCATING_SHARE));
    MAX_NODES.set(Some((size / STACK_PER_NODE) as isize));
}

#[inline(always)]
fn position() -> usize {
    let marker = 0_u8;
    (&raw const marker).addr()
}

#[inline]
pub(crate) fn is_too_deep() -> bool {
    position() < FLOOR.get() && is_below_floor()
}

#[cold]
fn is_below_floor() -> bool {
    let is_set = FLOOR.get() != UNSET;
    if !is_set {
        FLOOR.set(position() - UNDECLARED_DEPTH);
    }
    is_set
}

/// 1 for a block that may be a node of a syntax tree, and otherwise 0.
#[inline]
pub(crate) fn nodes_in(block_size: usize) -> isize {
    NODE_SIZES.contains(&block_size).into()
}

#[inline]
pub(crate) fn max_nodes() -> Option<isize> {
    MAX_NODES.get()
}

#[cold]
pub(crate) fn too_complex() -> Error {
    let message = "the statement is too complex: with the views and triggers that it uses, it is too \
                   large or too deeply nested for the server's stack";
    Error::new(ErrorKind::TooBig, message)
}
