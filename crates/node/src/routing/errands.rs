//! The untyped requests, until each has a type of its own.

use std::sync::Arc;
use std::time::Duration;

use dolerite_store::RequestId;

use super::{Chore, Fruit, not_leader};
use crate::{Node, Result};

impl Node {
    pub(crate) async fn ask_leader(
        self: &Arc<Self>,
        shard: u32,
        chore: impl Fn() -> Chore,
    ) -> Result<Fruit> {
        self.rpc.call(shard, &chore()).await
    }

    pub(super) async fn inquire(
        self: &Arc<Self>,
        shard: u32,
        request: RequestId,
        after: u64,
    ) -> Result<()> {
        loop {
            match self
                .ask_leader(shard, || Chore::Fate { request, after })
                .await
            {
                Ok(Fruit::Fate(Some(has_committed))) => {
                    return has_committed.then_some(()).ok_or_else(not_leader);
                }
                _ => dolerite_platform::clock::sleep(Duration::from_millis(100)).await,
            }
        }
    }
}
