//! The untyped requests, until each has a type of its own.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dolerite_store::{Handle, RequestId};

use super::{Chore, Fruit, Patience, not_leader};
use crate::{Node, Result};

impl Patience {
    pub fn of_node(node: &Node) -> Self {
        node.rpc.deadline()
    }
}

pub(crate) struct Errand(crate::rpc::Stream);

impl Errand {
    pub async fn ask(&self, chore: Chore) -> Result<Fruit> {
        match chore {
            Chore::FinishImport => self.0.call(&super::chores::Once(chore)).await,
            _ => self.0.call(&chore).await,
        }
    }

    pub async fn send_file(&self, file: &Handle, chore: fn(Bytes) -> Chore) -> Result<()> {
        self.0.send_file(file, chore).await
    }
}

impl Node {
    pub(crate) async fn start_errand(self: &Arc<Self>, shard: u32) -> Result<Errand> {
        self.rpc.connect(shard).await.map(Errand)
    }

    pub(crate) async fn run_errand<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        shard: u32,
        attempt: impl Fn(Errand) -> F,
    ) -> Result<T> {
        self.rpc
            .with_leader(shard, |stream| attempt(Errand(stream)))
            .await
    }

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

    pub(crate) async fn spread_news(self: &Arc<Self>) {
        if self.is_sharded() {
            self.rpc.broadcast(&super::chores::CatchUp).await;
        }
    }
}
