//! SQL clients. They run on every node, and use any database, wherever its shard and its leader are.

use std::rc::Rc;
use std::sync::Arc;

use dolerite_node::{Advice, Error, ErrorKind, Node, Result};
use dolerite_platform::clock::{sleep, timeout};
use futures_lite::future::or;

use crate::connection::{Connection, Row};
use crate::history::Item;
use crate::scheduler::{self, ProcessId};
use crate::world::{Database, Lifecycle, World, millis};
use crate::{Flaw, cache_clients};

const CLIENTS_PER_NODE: usize = 2;
/// How many of a list's last items a read returns.
const ITEMS_PER_READ: i64 = 4;
/// Every wait in the server has a limit, so an operation that takes this long has hung.
const HANG: std::time::Duration = std::time::Duration::from_secs(60);

pub fn start(world: &Rc<World>, node: &Arc<Node>, process: ProcessId) {
    scheduler::spawn(process, cache_clients::run(world.clone(), node.clone())).detach();
    for _ in 0..CLIENTS_PER_NODE {
        scheduler::spawn(process, run(world.clone(), node.clone())).detach();
    }
}

async fn run(world: Rc<World>, node: Arc<Node>) {
    while !world.is_calm() {
        sleep(millis(10..200)).await;
        let Some(database) = fastrand::choice(world.databases()) else {
            continue;
        };
        match Client::connect(&world, &node, &database).await {
            Ok(mut client) => {
                world.add("clients connected", 1);
                client.run().await;
            }
            Err(error) => check_advice(&world, &node, &database, &error),
        }
    }
}

/// Checks that `error` is one that a correct request can get.
fn check_advice(world: &World, node: &Node, database: &Database, error: &Error) {
    // A node that cannot reach a majority connects by what it has, which may be an earlier database of this name.
    let may_be_stale = database.has_reused_name && error.kind() == ErrorKind::UnknownDatabase;
    if error.advice() == Advice::Fix && database.lifecycle.get() == Lifecycle::Live && !may_be_stale
    {
        let (node, database) = (node.name(), &database.name);
        world.fail(format!(
            "wrong advice: {node} blames a valid request to {database}: {error:?}"
        ));
    }
}

pub struct Client<'a> {
    world: &'a World,
    node: &'a Node,
    database: &'a Database,
    connection: Connection,
}

fn items(rows: &[Row]) -> Vec<Item> {
    rows.iter()
        .map(|row| Item {
            position: row[0],
            value: row[1],
        })
        .collect()
}

impl<'a> Client<'a> {
    pub async fn connect(
        world: &'a World,
        node: &'a Arc<Node>,
        database: &'a Database,
    ) -> Result<Self> {
        let mut connection = Connection::open(node, &database.name).await?;
        connection.waits_for_durability = world.flaw != Flaw::RepliesBeforeDurable;
        // A timeout makes the server give up on requests that are in flight, and say whether they may have committed.
        if !world.is_calm() && fastrand::u8(..3) == 0 {
            connection
                .query(&format!(
                    "SET statement_timeout = {}",
                    fastrand::u32(2..300)
                ))
                .await?;
        }
        if world.flaw == Flaw::ReadsWithoutBarrier {
            connection.query("SET read_consistency = local").await?;
        }
        Ok(Self {
            world,
            node,
            database,
            connection,
        })
    }

    /// Sends bursts of operations, and keeps its session through most errors, moves and changes of leader.
    async fn run(&mut self) {
        for _ in 0..fastrand::u32(1..12) {
            let stirred = async {
                self.world.wait_until_stirred().await;
                Ok(())
            };
            if or(self.connection.idle(millis(0..1500)), stirred)
                .await
                .is_err()
            {
                return;
            }
            for _ in 0..fastrand::u32(1..5) {
                if self.world.is_calm() {
                    return;
                }
                match timeout(HANG, self.any_operation()).await {
                    None => {
                        return self.world.fail(format!(
                            "hang: an operation on {} has no end",
                            self.node.name()
                        ));
                    }
                    Some(Err(error)) if self.ends_session(&error) => return,
                    Some(_) => {}
                }
            }
        }
    }

    async fn any_operation(&mut self) -> Result<()> {
        let was_dropped = self.database.lifecycle.get() == Lifecycle::Dropped;
        match fastrand::u8(..10) {
            ..4 => self.append().await,
            4..6 => self.transaction().await,
            6..9 => self.read(ITEMS_PER_READ).await,
            _ => self.read_twice().await,
        }?;
        if was_dropped {
            self.world.fail(format!(
                "dropped database: {} still serves {}",
                self.node.name(),
                self.database.name
            ));
        }
        Ok(())
    }

    /// Also checks that the error is one that a correct request can get.
    fn ends_session(&self, error: &Error) -> bool {
        tracing::debug!("{}: {:?}: {error}", self.database.name, error.kind());
        check_advice(self.world, self.node, self.database, error);
        error.advice() == Advice::Fix
            || matches!(
                error.kind(),
                ErrorKind::SessionLost | ErrorKind::ShuttingDown
            )
            || self.connection.is_in_transaction()
    }

    fn known_length(&self) -> i64 {
        self.database.history.borrow().known_length()
    }

    /// Whether this node leads the shard that has the database, so that a write needs no forwarding.
    fn is_on_leader(&self) -> bool {
        let mut shards = self.node.shards().into_iter();
        shards.any(|shard| {
            shard.writable_term().is_some() && shard.database(&self.database.name).is_some()
        })
    }

    async fn select(&mut self, limit: i64) -> Result<Vec<Item>> {
        let sql = format!(
            "SELECT position, value FROM {} ORDER BY position DESC LIMIT {limit}",
            self.database.table
        );
        Ok(items(&self.connection.query(&sql).await?))
    }

    /// The padding makes lists span pages.
    async fn insert(&mut self, value: i64) -> Result<Item> {
        self.database.history.borrow_mut().attempt(value);
        let table = &self.database.table;
        let sql = format!(
            "INSERT INTO {table} (value, padding) VALUES ({value}, zeroblob(300)) RETURNING position, value"
        );
        Ok(items(&self.connection.query(&sql).await?)[0])
    }

    /// Reads the last `limit` items, or with -1 all of them.
    pub async fn read(&mut self, limit: i64) -> Result<()> {
        let known_length = self.known_length();
        let items = self.select(limit).await?;
        self.world.add("reads", 1);
        self.world.check(
            self.database
                .history
                .borrow_mut()
                .read(known_length, &items),
        );
        Ok(())
    }

    /// A read-only transaction must see one state throughout.
    async fn read_twice(&mut self) -> Result<()> {
        let known_length = self.known_length();
        self.connection.query("BEGIN").await?;
        let first = self.select(ITEMS_PER_READ).await?;
        self.connection.idle(millis(0..30)).await?;
        let second = self.select(ITEMS_PER_READ).await?;
        self.connection.query("COMMIT").await?;
        if first != second {
            self.world.fail(format!(
                "not serializable: a transaction read {first:?}, and then {second:?}"
            ));
        }
        self.world.add("reads", 1);
        self.world.check(
            self.database
                .history
                .borrow_mut()
                .read(known_length, &first),
        );
        Ok(())
    }

    pub async fn append(&mut self) -> Result<()> {
        let known_length = self.known_length();
        let was_on_leader = self.is_on_leader();
        let value = self.world.unique_number();
        let mut inserted = self.insert(value).await;
        let is_unknown = |error: &Error| error.advice() == Advice::OutcomeUnknown;
        while self.world.flaw == Flaw::ResendsBlindly && inserted.as_ref().is_err_and(is_unknown) {
            inserted = self.insert(value).await;
        }
        let item = inserted.inspect_err(|error| self.record_failure(&[value], error))?;
        self.record_commit(known_length, was_on_leader, None, &[item]);
        Ok(())
    }

    async fn transaction(&mut self) -> Result<()> {
        let known_length = self.known_length();
        let was_on_leader = self.is_on_leader();
        let values = [self.world.unique_number(), self.world.unique_number()];
        let prepared = self.prepare_transaction(values).await;
        if prepared.is_err() || fastrand::u8(..8) == 0 {
            // Whatever the error says, a transaction cannot commit without its COMMIT.
            self.record_refusal(&values);
            if self.connection.is_in_transaction() {
                self.connection.query("ROLLBACK").await?;
            }
            return prepared.map(drop);
        }
        let (read, appended) = prepared?;
        let committed = self.connection.query("COMMIT").await;
        committed.inspect_err(|error| self.record_failure(&values, error))?;
        self.world.add("interactive transactions committed", 1);
        self.record_commit(known_length, was_on_leader, Some(&read), &appended);
        Ok(())
    }

    /// Returns what the transaction has read, and what it has appended.
    async fn prepare_transaction(&mut self, values: [i64; 2]) -> Result<(Vec<Item>, [Item; 2])> {
        let begin = ["BEGIN", "BEGIN IMMEDIATE", "BEGIN CONCURRENT"][fastrand::usize(..3)];
        self.connection.query(begin).await?;
        let read = self.select(ITEMS_PER_READ).await?;
        let first = self.insert(values[0]).await?;
        self.connection.idle(millis(0..10)).await?;
        Ok((read, [first, self.insert(values[1]).await?]))
    }

    fn record_commit(
        &self,
        known_length: i64,
        was_on_leader: bool,
        read: Option<&[Item]>,
        appended: &[Item],
    ) {
        self.world.add("writes acknowledged", 1);
        self.world.add(
            "writes acknowledged that were forwarded",
            (!was_on_leader && !self.is_on_leader()).into(),
        );
        self.world.check(
            self.database
                .history
                .borrow_mut()
                .commit(known_length, read, appended),
        );
    }

    fn record_failure(&self, values: &[i64], error: &Error) {
        if error.advice() == Advice::OutcomeUnknown && self.world.flaw != Flaw::CallsUnknownRefused
        {
            self.world.add("writes with an unknown outcome", 1);
        } else {
            self.record_refusal(values);
        }
    }

    fn record_refusal(&self, values: &[i64]) {
        self.world.add("writes refused or rolled back", 1);
        let history = &mut *self.database.history.borrow_mut();
        self.world
            .check(values.iter().try_for_each(|&value| history.refuse(value)));
    }
}
