//! What the tasks of one run share: the machines, the databases' histories, the counts and the verdict.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dolerite_node::Node;
use dolerite_platform::clock::sleep;
use dolerite_store::{DatabaseId, LogIndex, Ownership};
use tokio::sync::{Notify, watch};

use crate::Flaw;
use crate::history::{Checked, History};
use crate::machine::Machine;
use crate::network::Network;
use crate::scheduler;

pub type Counts = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    Live,
    /// A drop has been sent, and may or may not have taken effect.
    Dropping,
    Dropped,
}

/// A database with its list. A name may be used again after a drop, but the table of the list is then another.
pub struct Database {
    pub name: String,
    pub table: String,
    /// This is false if a second `CREATE DATABASE` may still be on its way, and could bring the name back after a drop.
    pub may_be_dropped: bool,
    pub has_reused_name: bool,
    pub lifecycle: Cell<Lifecycle>,
    pub history: RefCell<History>,
}

pub struct World {
    pub flaw: Flaw,
    pub system_shard_count: u32,
    pub network: Network,
    pub cache_history: RefCell<History>,
    machines: RefCell<Vec<Rc<Machine>>>,
    databases: RefCell<Vec<Rc<Database>>>,
    last_number: Cell<i64>,
    /// Once this is set, no more faults, changes or clients' operations begin.
    is_calm: Cell<bool>,
    /// Wakes the idle clients, so that operations are under way when something happens.
    activity: Notify,
    /// The databases that each shard owns, as of the latest entry that any of its replicas has applied.
    owners: RefCell<BTreeMap<u32, (LogIndex, Vec<DatabaseId>)>>,
    last_owner: RefCell<BTreeMap<DatabaseId, u32>>,
    counts: RefCell<Counts>,
    violation: watch::Sender<Option<String>>,
}

/// A random duration in a range of milliseconds.
pub fn millis(range: std::ops::Range<u64>) -> Duration {
    Duration::from_micros(fastrand::u64(range.start * 1000..range.end * 1000))
}

impl World {
    pub fn new(flaw: Flaw) -> Rc<Self> {
        let machines = (1..=fastrand::u8(3..=5)).map(|host| Machine::new(host, false));
        Rc::new(Self {
            flaw,
            machines: RefCell::new(machines.collect()),
            system_shard_count: fastrand::u32(2..=4),
            network: Network::new(fastrand::u64(..)),
            cache_history: RefCell::default(),
            databases: RefCell::default(),
            last_number: Cell::default(),
            is_calm: Cell::default(),
            activity: Notify::new(),
            owners: RefCell::default(),
            last_owner: RefCell::default(),
            counts: RefCell::default(),
            violation: watch::Sender::new(None),
        })
    }

    pub fn machines(&self) -> Vec<Rc<Machine>> {
        self.machines.borrow().clone()
    }

    pub fn any_machine(&self) -> Rc<Machine> {
        fastrand::choice(self.machines()).expect("there are machines")
    }

    pub fn add_machine(&self, machine: Rc<Machine>) {
        self.machines.borrow_mut().push(machine);
    }

    pub fn remove_machine(&self, machine: &Machine) {
        machine.cut_power(self);
        self.machines
            .borrow_mut()
            .retain(|other| other.host != machine.host);
    }

    pub fn databases(&self) -> Vec<Rc<Database>> {
        self.databases.borrow().clone()
    }

    pub fn add_database(&self, database: Database) {
        self.databases.borrow_mut().push(Rc::new(database));
    }

    pub fn remove_database(&self, database: &Database) {
        self.databases
            .borrow_mut()
            .retain(|other| other.table != database.table);
    }

    /// A number that no other call returns.
    pub fn unique_number(&self) -> i64 {
        self.last_number.update(|number| number + 1);
        self.last_number.get()
    }

    pub fn is_calm(&self) -> bool {
        self.is_calm.get()
    }

    pub fn calm_down(&self) {
        self.is_calm.set(true);
        self.machines()
            .iter()
            .for_each(|machine| machine.cancel_disk_faults());
    }

    /// Wakes the idle clients, and gives them a moment to get operations under way.
    pub async fn stir_clients(&self) {
        self.activity.notify_waiters();
        sleep(millis(0..10)).await;
    }

    pub async fn wait_until_stirred(&self) {
        self.activity.notified().await;
    }

    /// Runs `work` in a machine's process. Gives `None` if its node is not running, or is killed first.
    pub async fn run_on<T: 'static>(
        &self,
        machine: &Machine,
        work: impl AsyncFnOnce(Arc<Node>) -> T + 'static,
    ) -> Option<T> {
        let task = scheduler::spawn(machine.process()?, work(machine.node()?));
        task.fallible().await
    }

    /// Checks that no two shards own one database. A replica that lags may still show a database as owned after it has
    /// departed, so each shard is judged by its most advanced replica.
    pub fn check_ownership(&self) {
        let owners = &mut *self.owners.borrow_mut();
        let mut has_changed = false;
        for shard in self
            .machines()
            .iter()
            .filter_map(|machine| machine.node())
            .flat_map(|node| node.shards())
        {
            let (applied, owned) = owners.entry(shard.number()).or_default();
            // A node that has yet to join has a log of its own.
            if shard.applied_index() > *applied && shard.state_machine().membership().is_some() {
                let mut databases = shard.databases();
                databases.retain(|database| database.state().ownership == Ownership::Owned);
                *applied = shard.applied_index();
                let before = std::mem::take(owned);
                owned.extend(databases.iter().map(|database| database.database_id()));
                has_changed |= *owned != before;
            }
        }
        let mut owner_of = BTreeMap::new();
        for (&shard, (_, owned)) in owners.iter().filter(|_| has_changed) {
            for &database in owned {
                if let Some(other) = owner_of.insert(database, shard) {
                    self.fail(format!(
                        "two owners: shards {other} and {shard} both serve database {database}"
                    ));
                }
                let previous = self.last_owner.borrow_mut().insert(database, shard);
                self.add(
                    "moves finished",
                    previous.is_some_and(|previous| previous != shard).into(),
                );
            }
        }
    }

    pub fn count(&self, event: &'static str) {
        tracing::debug!("{event}");
        self.add(event, 1);
    }

    pub fn add(&self, event: &'static str, count: u64) {
        *self.counts.borrow_mut().entry(event).or_default() += count;
    }

    pub fn counts(&self) -> Counts {
        self.counts.borrow().clone()
    }

    pub fn check(&self, checked: Checked) {
        if let Err(violation) = checked {
            self.fail(violation);
        }
    }

    /// Ends the run. Only the first violation is reported.
    pub fn fail(&self, violation: String) {
        let violation = format!("at {:.6?}: {violation}", scheduler::position().0);
        tracing::error!("{violation}");
        self.violation
            .send_modify(|first| _ = first.get_or_insert(violation));
    }

    pub async fn first_violation(&self) -> String {
        let mut violations = self.violation.subscribe();
        let violation = violations.wait_for(Option::is_some).await;
        violation
            .ok()
            .and_then(|violation| violation.clone())
            .expect("the world holds the sender")
    }
}
