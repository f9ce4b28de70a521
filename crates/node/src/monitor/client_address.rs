//! Where a client comes from.

use std::net::SocketAddr;

/// A client's connection, labelled with its origin.
pub type Socket = dolerite_runtime::Socket<ClientAddress>;
/// Tells a session that its client has disconnected.
pub type Hangup = dolerite_runtime::Hangup<ClientAddress>;

/// The protocol of the port to which a client has connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frontend {
    Postgres,
    Http,
    Redis,
    Bedrock,
}

impl Frontend {
    pub const ALL: [Self; 4] = [Self::Postgres, Self::Http, Self::Redis, Self::Bedrock];

    pub fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Http => "http",
            Self::Redis => "redis",
            Self::Bedrock => "bedrock",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ClientAddress {
    pub frontend: Frontend,
    pub address: SocketAddr,
}
