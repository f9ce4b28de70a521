//! Pages in memory. All of the store's `unsafe` is here, and all of it serves invariant 5.

#![allow(unsafe_code)]

mod frames;
mod mapping;
mod pins;
mod reader;
mod table;

pub(crate) use frames::{Frame, Frames};
pub use mapping::Mapping;
pub(crate) use pins::Pins;
pub use reader::Reader;
pub(crate) use table::PageTable;

/// SQLite may read this far past the end of a corrupt page, so that much stays mapped after each one.
pub(crate) const OVERREAD: usize = 256;
