//! Stands in for a protocol: drives a [`Session`], and holds each reply until it is durable.

use std::sync::Arc;
use std::time::Duration;

use dolerite_node::{
    Credentials, Identity, LazyTimer, Node, Result, Scope, Session, Statement, TransactionState,
    Value, Values,
};
use dolerite_platform::clock::sleep;

/// A row's integers. Any other value is 0.
pub type Row = Vec<i64>;

pub struct Connection {
    session: Session,
    /// A planted flaw sets this to false.
    pub waits_for_durability: bool,
}

pub async fn log_in(node: &Node) -> Result<Identity> {
    node.authenticator()
        .authenticate(Credentials::None { user: "simulation" })
        .await
}

impl Connection {
    pub async fn open(node: &Arc<Node>, database: &str) -> Result<Self> {
        let connect = async { node.connect(&log_in(node).await?, database).await };
        let session = connect
            .await
            .inspect_err(|error| tracing::debug!("{database}: cannot connect: {error:?}"))?;
        Ok(Self {
            session,
            waits_for_durability: true,
        })
    }

    pub fn is_in_transaction(&self) -> bool {
        self.session.state() != TransactionState::Idle
    }

    /// Waits as the server does for the client's next request. An error ends the connection.
    pub async fn idle(&mut self, duration: Duration) -> Result<()> {
        self.session.wait_for_client(sleep(duration)).await
    }

    pub async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.idle(Duration::from_micros(fastrand::u64(20..500)))
            .await?;
        self.session.begin_request();
        let rows = self.execute(sql).await;
        let durable = match self.session.take_receipt() {
            Some(receipt) if self.waits_for_durability => {
                receipt.durable_with(&mut LazyTimer::default()).await
            }
            _ => Ok(()),
        };
        let rows = durable.and(rows);
        tracing::debug!("{}: {sql}: {rows:?}", self.session.database());
        rows
    }

    async fn execute(&mut self, sql: &str) -> Result<Vec<Row>> {
        let cursor = self
            .session
            .execute(&Statement::new(sql), &Values::new(), Scope::Autocommit)
            .await?;
        let integer = |value: Value<'_>| match value {
            Value::Integer(integer) => integer,
            _ => 0,
        };
        let mut rows = Vec::new();
        let outcome = loop {
            self.session.fetch(&cursor).await;
            match self.session.next_row(&cursor) {
                Ok(Some(row)) => rows.push(row.iter().map(integer).collect()),
                Ok(None) => break Ok(rows),
                Err(error) => break Err(error),
            }
        };
        self.session.finish(cursor);
        outcome
    }
}
