//! One running server: its event loops, its clients, and the commands that are the server's and not
//! SQLite's. It knows no protocol. A protocol [listens](Node::listen), and drives a [`Session`] for each
//! client.

mod accounts;
pub mod cache;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod clients;
mod cluster_view;
mod commands;
mod config;
mod databases;
mod error;
mod folder;
mod history;
mod identity;
pub mod jobs;
mod membership;
mod monitor;
mod node;
mod placement;
mod random;
mod repair;
mod routing;
mod rpc;
mod runtime;
mod schema;
mod session;
mod shards;
mod status;
mod transfer;
mod verify;

pub use accounts::{Action, Challenge, Credentials, SYSTEM_DATABASE};
pub use clients::CancelKey;
pub use commands::runs_alone;
pub use config::{Config, Limits};
pub use dolerite_archive::Status as BackupStatus;
pub use dolerite_cluster::{
    Change as ClusterChange, Config as ClusterConfig, MAX_REPLICAS, MAX_SHARDS,
    Request as ClusterRequest,
};
pub use dolerite_engine::{
    Advice, Alarm, Column, Completion, Cursor, Description, Error, ErrorKind, MemoryReservation,
    Receipt, Result, Row, SQLITE_VERSION, SchemaVersion, Scope, Statement, TransactionState, Value,
    Values, Verb, inspect, sql,
};
pub use dolerite_store::meters::Distribution;
pub use dolerite_store::{Condition, DamageReport, Space};
pub use futures_lite::future::yield_now;
pub use history::{BackupConfig, States};
pub use identity::Identity;
pub use membership::{NEEDS_SECRET, open_survivor};
pub use monitor::{Fault, Figures, Frontend, FrontendFigures, Origin, Severity, ShardFigures};
pub use node::{FIRST_DATABASE, Node};
pub use placement::{PLACEMENT_DATABASE, read_directory};
pub use repair::ScrubConfig;
pub use runtime::{Core, Cpus, Hangup, Socket, pin_loops, timeout};
pub use session::Session;
pub use status::{ClusterStatus, MemberStatus, ShardStatus};
pub use transfer::{Export, Import};
pub use verify::Verdict;
