//! What a component implements in order to ask something of other nodes, and to answer them.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::shards::LocalShard;

pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A request from one node to another, about one shard.
pub(crate) trait Request: Serialize + DeserializeOwned + Send + Sync + 'static {
    type Response: Serialize + DeserializeOwned + Send + 'static;

    /// Names the request on the wire, as `component.action`. A changed encoding needs a new tag.
    const TAG: &'static str;
    /// The first cluster version whose nodes know this tag. The request is not sent before that is in force.
    const SINCE: ClusterVersion;
    const RETRY: Retry;
    /// Whether a node that does not lead the shard refuses the request.
    const NEEDS_LEADER: bool = true;
}

/// What to do when a request was sent but its outcome is unknown. A request that was refused has had no
/// effect, so it is always sent again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retry {
    /// Send it again, since running it twice does no harm.
    Idempotent,
    /// Report that the outcome is unknown.
    AtMostOnce,
}

/// Answers requests of type `R`, once it has been [registered](super::Rpc::register).
pub(crate) trait Handler<R: Request>: Send + Sync + 'static {
    fn handle(
        self: Arc<Self>,
        request: R,
        context: &mut Context,
    ) -> impl Future<Output = Result<R::Response>> + Send;
}

/// Gives a handler the shard that a request is about, and the state of the request's stream.
pub(crate) struct Context {
    pub(super) shard: LocalShard,
    pub(super) state: Vec<Box<dyn Any + Send>>,
}

impl Context {
    pub fn shard(&self) -> &LocalShard {
        &self.shard
    }

    /// Gives the stream's one value of type `T`, such as a file that arrives in several requests. It is dropped
    /// when the stream closes.
    pub fn state<T: Any + Default + Send>(&mut self) -> &mut T {
        if !self.state.iter().any(|value| value.is::<T>()) {
            self.state.push(Box::<T>::default());
        }
        let found = self.state.iter_mut().find_map(|value| value.downcast_mut());
        found.expect("the value was just added")
    }

    /// Gives the stream's state of type `Option<T>`, which `make` fills if it is empty.
    pub fn state_or_try_insert<T: Any + Send>(
        &mut self,
        make: impl FnOnce(&LocalShard) -> Result<T>,
    ) -> Result<&mut T> {
        let shard = self.shard.clone();
        match self.state::<Option<T>>() {
            Some(value) => Ok(value),
            empty => Ok(empty.insert(make(&shard)?)),
        }
    }
}
