//! Pages in memory. All of the store's `unsafe` is here, and all of it serves invariant 5.

#![allow(unsafe_code)]

mod array;
mod checked;
mod file_lock;
mod frames;
mod mapping;
mod pins;
mod reader;
mod table;

pub(crate) use array::Array;
pub use checked::forget_checked_pages;
pub(crate) use file_lock::FileLock;
pub(crate) use frames::{Frame, Frames};
pub(crate) use mapping::{Inode, Mapping};
pub(crate) use pins::Pins;
pub use reader::{Check, Reader};
pub(crate) use table::{Page, PageTable};

/// SQLite may read this far past the end of a corrupt page, so that much stays mapped after each one.
pub(crate) const OVERREAD: usize = 256;
