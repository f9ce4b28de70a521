//! One running server: its sessions, its users, its databases' places in the cluster, and the SQL commands that are
//! the server's and not SQLite's. It knows no protocol. A protocol [listens](Node::listen), logs each client in with
//! the [`Authenticator`], and drives a [`Session`] for it.
//!
//! [`Node`] only wires components together. A module imports from those in the rows above its own, and `tests/layers.rs`
//! fails if the imports ever form a circle.
//!
//! | Modules                                   | Their job                                                       |
//! |-------------------------------------------|-----------------------------------------------------------------|
//! | `config`, `error`, `identity` and others  | plain types and helpers                                         |
//! | `monitor`, `clients`                      | counting statements; the registry of open sessions              |
//! | `advisory`                                | advisory locks                                                  |
//! | `shards`, `cluster_view`, `repair`        | this node's replicas, who leads each shard, and damaged pages   |
//! | `rpc`                                     | typed requests between nodes, and read barriers                 |
//! | `placement`                               | which shard has each database; creating, moving and dropping it |
//! | `accounts`                                | users, grants, tokens and logins                                |
//! | `history`, `catalog`, `transfer`          | past states; databases by name; imports, exports and branches   |
//! | `admin`, `status`, `verify`               | what operators ask                                              |
//! | `commands`                                | SQL beyond SQLite's                                             |
//! | `local_session`                           | running a session's work on this node                           |
//! | `routing`                                 | forwarding a session's work to a leader, and running it there   |
//! | `session`                                 | a client's session, as the protocols see it                     |
//! | `cache`, `jobs`                           | the services that run on sessions                               |
//! | `node`                                    | starting and stopping                                           |

mod accounts;
mod admin;
mod advisory;
pub mod cache;
mod catalog;
mod clients;
mod cluster_view;
mod commands;
mod config;
mod error;
mod folder;
#[cfg(test)]
mod formats;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod history;
mod identity;
pub mod jobs;
mod local_session;
mod monitor;
mod node;
mod placement;
mod random;
mod repair;
mod routing;
mod rpc;
mod schema;
mod session;
mod shards;
mod status;
mod tasks;
mod transfer;
mod verify;

pub use accounts::{
    AccountsState, Authenticator, Challenge, Credentials, NEEDS_SECRET, check_admin_password,
};
pub use admin::ClusterAdmin;
pub use advisory::{Lock, LockKey, LockRequest};
pub use catalog::{Catalog, Profile};
pub use clients::CancelKey;
pub use commands::settings::SavedSettings;
pub use config::{
    BackupConfig, Config, FIRST_DATABASE, Limits, PLACEMENT_DATABASE, SYSTEM_DATABASE, ScrubConfig,
};
pub use dolerite_archive::Status as BackupStatus;
pub use dolerite_cluster::{
    Config as ClusterConfig, LeaderRequest as ClusterRequest, MAX_REPLICAS, MAX_SHARDS,
    MembershipChange as ClusterChange,
};
pub use dolerite_engine::{
    Advice, Column, Completion, Cursor, Description, Error, ErrorKind, LazyTimer,
    MemoryReservation, ReceiptSet, Result, Row, SQLITE_VERSION, SchemaVersion, Scope, Statement,
    TransactionState, Value, Values, Verb, Violation, inspect, sql,
};
pub use dolerite_platform::topology::Cpus;
pub use dolerite_store::metrics::Distribution;
pub use dolerite_store::{CommitNumber, DamageReport};
pub use folder::{open_survivor, recover_folder};
pub use futures_lite::future::yield_now;
pub use identity::Identity;
pub use monitor::{ClientAddress, Frontend, Hangup, Monitor, Socket};
pub use node::{Environment, Node};
pub use placement::read_directory;
pub use session::Session;
pub use status::{
    ClusterStatus, Fault, FrontendMetrics, MemberStatus, Metrics, MetricsCollector, Severity,
    ShardMetrics, ShardStatus, Status,
};
pub use transfer::{Export, Import, Transfers};
pub use verify::{ShardState, Verifier, VerifyReport};
