//! Who a client has proved to be.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A client that has logged in. An identity carries no rights: they are looked up on use, so that a revocation
/// reaches sessions that are already open.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    user: Arc<str>,
    proof: Proof,
}

/// What a client logged in with. The login is valid only for as long as that exists.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Proof {
    /// The client gave no credentials, which is enough only while the server has no users.
    None,
    Password {
        user_id: i64,
    },
    Token {
        id: Arc<str>,
    },
}

impl Identity {
    pub(crate) fn new(user: Arc<str>, proof: Proof) -> Self {
        Self { user, proof }
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub(crate) fn proof(&self) -> &Proof {
        &self.proof
    }
}
