//! Where a client comes from.

use std::net::SocketAddr;

/// Which of the server's ports it came to.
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
pub struct Origin {
    pub frontend: Frontend,
    pub address: SocketAddr,
}
