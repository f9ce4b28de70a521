//! Why the cluster did not do what was asked, sorted by what the caller should do next.

use crate::{ClusterVersion, tagged_enum};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request is wrong, so repeating it will not help.
    #[error("{0}")]
    Refused(String),
    /// The request may succeed later.
    #[error("{0}")]
    Unavailable(String),
    /// The request must go to the leader, once there is one.
    #[error("the cluster has no leader that this node can reach")]
    NotLeader,
}

tagged_enum! { Error {
    0 => Refused(message), since ClusterVersion::V2;
    1 => Unavailable(message), since ClusterVersion::V2;
    2 => NotLeader, since ClusterVersion::V2;
}}

impl From<dolerite_store::Error> for Error {
    fn from(error: dolerite_store::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub(crate) fn refused<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Refused(message.into()))
}
