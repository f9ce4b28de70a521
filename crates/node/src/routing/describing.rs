//! Where a session's questions about the schema are answered.

use std::sync::Arc;

use super::Patience;
use super::dispatch::mismatch;
use super::messages::{Product, Work};
use crate::commands::Command;
use crate::{Description, Result, Session, Statement, Values, Verb};

impl Session {
    pub(crate) async fn describe_in_cluster(
        &mut self,
        statement: &Statement,
    ) -> Result<Arc<Description>> {
        self.check_route()?;
        let is_boundary = matches!(
            statement.verb(),
            Verb::Begin | Verb::Commit | Verb::Rollback
        );
        if is_boundary || Command::parse(statement)?.is_some() {
            self.prepare(false).await?;
            return self.describe_here(statement).await;
        }
        let mut patience = None;
        loop {
            if let Some(described) = self.try_to_describe_here(statement).await.transpose() {
                return described;
            }
            let patience =
                *patience.get_or_insert_with(|| Patience::for_statement(&self.engine.settings));
            let work = Work::Describe(statement.clone());
            match Box::pin(self.forward(&work, true, patience))
                .await?
                .map(|it| it.product)
            {
                Some(Product::Described(mut description)) => {
                    let office = &self.shadow().uplink;
                    description.schema = description
                        .schema
                        .abroad(office.term() ^ u64::from(office.shard()) << 48);
                    return Ok(Arc::new(description));
                }
                Some(_) => return Err(mismatch()),
                None => {}
            }
        }
    }

    /// `None` if the shadow has to be asked.
    async fn try_to_describe_here(
        &mut self,
        statement: &Statement,
    ) -> Result<Option<Arc<Description>>> {
        if self.is_away() {
            if !self.shares_schema() {
                return Ok(None);
            }
            let described = self.describe_here(statement).await;
            return self.shares_schema().then_some(described).transpose();
        }
        if !self.engine.is_pinned() {
            // No newer schema could describe such a write differently, and running it finds any error.
            if self.is_stale()
                && matches!(statement.verb(), Verb::Insert | Verb::Update | Verb::Delete)
                && let Ok(description) = self.describe_here(statement).await
                && description.parameters.is_empty()
                && description.columns.is_empty()
            {
                return Ok(Some(description));
            }
            if !self.read_here().await? {
                return Ok(None);
            }
        }
        let described = self.describe_here(statement).await;
        self.unless_left(described)
    }

    /// May block, which costs the loop a move to another thread.
    pub(crate) fn peek_in_cluster(
        &mut self,
        sql: &str,
        parameters: &Values,
    ) -> Result<Vec<Values>> {
        let patience = Patience::for_statement(&self.engine.settings);
        loop {
            self.find_home()?;
            if !self.is_away() || self.shares_schema() {
                let rows = self.engine.peek(sql, parameters);
                if (!self.is_away() || self.shares_schema())
                    && let Some(rows) = self.unless_left(rows)?
                {
                    return Ok(rows);
                }
            }
            let work = Work::Peek {
                sql: sql.to_owned(),
                parameters: parameters.clone(),
            };
            match futures_lite::future::block_on(self.forward(&work, true, patience))?
                .map(|it| it.product)
            {
                Some(Product::Peeked(rows)) => return Ok(rows),
                Some(_) => return Err(mismatch()),
                None => {}
            }
        }
    }

    fn shares_schema(&mut self) -> bool {
        let schema = self.standing().and_then(|standing| standing.schema);
        schema.is_some() && schema == self.engine.durable_schema()
    }
}
