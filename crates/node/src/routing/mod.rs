//! Lets any node take any request, by forwarding to the leader whatever cannot run where it arrived.
//!
//! The node that has the client is the *origin*. Reads run there, behind the read barrier. Work that needs the
//! write lock goes, one statement at a time, to a *remote session* on the leader of the database's shard. So
//! do reads, if the origin has no copy of the database.
//!
//! A write through a follower passes through these files:
//!
//! 1. [`Route::run`] (`route.rs`) tries it on the origin, where the engine refuses it the write lock.
//! 2. `remote.rs` opens a remote session over [`rpc`](crate::rpc), and sends the write with the session's state.
//! 3. `server.rs`, on the leader, runs it and replies twice: with the result, and again when the commit is durable.
//! 4. `in_flight.rs`, on the origin, awaits both replies. If the leader is lost, it learns the outcome from the log.
//!
//! Invariants:
//!
//! 1. Work is tried on the origin first, unless the remote session holds a transaction, temporary objects or
//!    advisory locks. It moves only on [`AttemptError::NotHere`], which says that nothing was done.
//! 2. A request that may commit carries an id that is valid for one term. It is sent again only when it is
//!    certain not to have committed, and then with a new id.
//! 3. The client gets the result of a forwarded request only once all that the result reveals is durable, except
//!    inside a transaction.
//! 4. A transaction that loses its remote session is aborted, so that none of its later statements commits alone.
//!    A session that loses temporary objects ends, so that their names never come to mean other tables. So does
//!    one that loses advisory locks, which another session may then hold.
//! 5. A request is not sent again if the node that had it was lost before it replied. The request may have
//!    killed that node, and would kill each leader in turn. Work that is [`Work::IS_HARMLESS`] is exempt.
//!
//! To run something other than SQL in this way, define a [`Work`] type, implement [`Service`] for it, and pass
//! the service to [`SessionServer::register`].
//!
//! [`AttemptError::NotHere`]: crate::local_session::AttemptError::NotHere

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod in_flight;
mod locks;
pub(crate) mod messages;
mod remote;
mod route;
mod server;
pub(crate) mod sql;
mod work;

pub(crate) use locks::Locks;
pub(crate) use messages::TransactionStatus;
pub(crate) use route::Route;
pub(crate) use server::SessionServer;
pub(crate) use sql::{CommitImplicit, Sql};
pub(crate) use work::{CommitTracking, Service, Work};
