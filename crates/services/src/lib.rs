//! The cache and the job queue. Each keeps its state in ordinary tables, and runs its commands as SQL on an engine
//! session, so one implementation serves every protocol. They know nothing of sockets, users or other nodes.

pub mod cache;
pub mod jobs;
pub mod sql;
pub mod table;
