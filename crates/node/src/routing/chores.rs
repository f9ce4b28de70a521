//! What one node does for another outside any session.

use std::sync::Arc;

use dolerite_store::RequestId;
use serde::{Deserialize, Serialize};

use super::not_leader;
use crate::rpc::{Context, Handler, Request, Retry};
use crate::{Node, Result};

#[derive(Serialize, Deserialize)]
pub(crate) enum Chore {
    Fate { request: RequestId, after: u64 },
    CreateCache,
    LookForCache { id: u64, claims: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Fruit {
    Done,
    Fate(Option<bool>),
    Cache(dolerite_services::cache::Presence),
}

impl Request for Chore {
    type Response = Fruit;
    const TAG: &str = "chore";
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<Chore> for Node {
    async fn handle(self: Arc<Self>, chore: Chore, context: &mut Context) -> Result<Fruit> {
        let held = context.shard();
        match chore {
            Chore::Fate { request, after } => {
                Ok(Fruit::Fate(held.shard().outcome_of(request, after)))
            }
            Chore::CreateCache => self.create_cache_database().await.map(|()| Fruit::Done),
            Chore::LookForCache { id, claims } => {
                let database = held.shard().database_by_id(id).ok_or_else(not_leader)?;
                self.look_for_cache_here(held, &database, claims)
                    .await
                    .map(Fruit::Cache)
            }
        }
    }
}
