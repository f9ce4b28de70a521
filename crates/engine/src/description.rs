//! What SQLite says about a statement that it has compiled.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub declared_type: Option<String>,
}

/// A value that differs whenever a statement might compile differently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SchemaVersion {
    pub(crate) losses: u64,
    pub(crate) cookie: u32,
    /// This is not 0 while the connection has a schema of its own: temporary objects, or uncommitted changes.
    pub(crate) private: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub columns: Arc<[Column]>,
    /// SQLite's names for the parameters, with their prefix.
    pub parameters: Vec<Option<String>>,
    pub read_only: bool,
    pub is_explain: bool,
    pub schema: SchemaVersion,
}

impl Default for Description {
    fn default() -> Self {
        Self {
            // `Arc::default` would share one reference count among all cores.
            columns: Arc::new([]),
            parameters: Vec::new(),
            read_only: false,
            is_explain: false,
            schema: SchemaVersion::default(),
        }
    }
}

impl SchemaVersion {
    /// Turns a version from the remote node that `origin` stands for into one that equals none of this node's own.
    pub fn for_remote(self, origin: u64) -> Self {
        let private = FixedState::default().hash_one((self, origin)) | 1 << 63;
        Self { private, ..self }
    }
}
