//! An operator who creates, moves and drops databases, and changes the cluster, through any node. Like a real one, it
//! repeats a command whose outcome it does not know.

use std::rc::Rc;
use std::time::Duration;

use dolerite_node::{
    Advice, ClusterChange, ClusterRequest, ClusterStatus, Error, ErrorKind, FIRST_DATABASE, Result,
    ShardStatus,
};
use dolerite_platform::clock::{sleep, timeout};

use crate::cache_clients::CACHE_DATABASE;
use crate::connection::{Connection, log_in};
use crate::faults;
use crate::machine::Machine;
use crate::scheduler::{self, HARNESS};
use crate::world::{Database, Lifecycle, World, millis};

const MAX_DATABASES: usize = 3;
const MAX_SHARDS: u32 = 6;
const MAX_NODES: usize = 6;
/// A node that is cut off can take long to answer, so the operator then asks another. The first command goes on.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(3);

/// Runs one statement through a random node. Gives `None` if no answer comes.
async fn execute(world: &Rc<World>, database: &str, sql: &str) -> Option<Result<()>> {
    let (world, database, sql) = (world.clone(), database.to_owned(), sql.to_owned());
    let machine = world.any_machine();
    if machine.node().is_none() {
        return Some(Err(Error::new(ErrorKind::Unavailable, "the node is down")));
    }
    let mut command = scheduler::spawn(HARNESS, async move {
        let work = async move |node| {
            Connection::open(&node, &database)
                .await?
                .query(&sql)
                .await
                .map(drop)
        };
        world.run_on(&machine, work).await
    });
    let answer = timeout(COMMAND_TIMEOUT, &mut command).await;
    command.detach();
    answer.flatten()
}

/// Repeats a statement until it succeeds or fails with `done`. Returns whether every attempt had a known outcome, so
/// that none can still take effect.
async fn repeat(world: &Rc<World>, database: &str, sql: &str, done: ErrorKind) -> bool {
    let mut is_certain = true;
    loop {
        match execute(world, database, sql).await {
            Some(Ok(())) => return is_certain,
            Some(Err(error)) if error.kind() == done => return false,
            Some(Err(error)) if error.advice() != Advice::OutcomeUnknown => {}
            _ => is_certain = false,
        }
        sleep(millis(20..300)).await;
    }
}

pub async fn create_database(world: &Rc<World>, name: Option<String>) {
    let number = world.unique_number();
    let has_reused_name = name.is_some();
    let name = name.unwrap_or_else(|| format!("db{number}"));
    let table = format!("list{number}");
    let is_certain = repeat(
        world,
        FIRST_DATABASE,
        &format!("CREATE DATABASE {name}"),
        ErrorKind::DuplicateDatabase,
    )
    .await;
    let sql =
        format!("CREATE TABLE {table} (position INTEGER PRIMARY KEY, value INTEGER, padding BLOB)");
    repeat(world, &name, &sql, ErrorKind::DuplicateObject).await;
    world.count("databases created");
    world.add_database(Database {
        name,
        table,
        may_be_dropped: is_certain,
        has_reused_name,
        lifecycle: Lifecycle::Live.into(),
        history: Default::default(),
    });
}

pub async fn create_and_drop_databases(world: Rc<World>) {
    // A name is used again only if no earlier drop of it can still be on its way.
    let mut free_name = None;
    while !world.is_calm() {
        let databases = world.databases();
        if databases.len() < MAX_DATABASES && (databases.len() < 2 || fastrand::bool()) {
            create_database(&world, free_name.take()).await;
        } else if let Some(database) =
            fastrand::choice(databases).filter(|database| database.may_be_dropped)
        {
            world.stir_clients().await;
            database.lifecycle.set(Lifecycle::Dropping);
            let sql = format!("DROP DATABASE {}", database.name);
            let is_certain = repeat(&world, FIRST_DATABASE, &sql, ErrorKind::UnknownDatabase).await;
            free_name = is_certain.then(|| database.name.clone());
            if is_certain {
                database.lifecycle.set(Lifecycle::Dropped);
            }
            world.remove_database(&database);
            world.count("databases dropped");
        }
        sleep(millis(500..5000)).await;
    }
}

pub async fn move_databases(world: Rc<World>) {
    loop {
        sleep(millis(0..1000)).await;
        world.stir_clients().await;
        let (false, Some(database)) = (world.is_calm(), fastrand::choice(world.databases())) else {
            return;
        };
        let Some(status) = status(&world).await else {
            continue;
        };
        let shard = fastrand::usize(..status.shards.len());
        // A move takes only milliseconds, so few faults would meet one by chance.
        if fastrand::u8(..4) == 0 {
            let world = world.clone();
            let strike = async move {
                sleep(millis(0..30)).await;
                if !world.is_calm() {
                    faults::inject_any(&world);
                }
            };
            scheduler::spawn(HARNESS, strike).detach();
        }
        let name = if fastrand::u8(..5) == 0 {
            CACHE_DATABASE
        } else {
            &database.name
        };
        let sql = format!("ALTER DATABASE {name} SET SHARD {shard}");
        if !matches!(execute(&world, FIRST_DATABASE, &sql).await, Some(Ok(()))) {
            world.count("moves refused or interrupted");
        }
    }
}

/// A line for each shard, for the report of a failure.
pub fn describe(status: &ClusterStatus) -> String {
    let mut text = String::new();
    for ShardStatus {
        id,
        leader,
        voters,
        fault,
        members,
        ..
    } in &status.shards
    {
        let members = Vec::from_iter(
            members
                .iter()
                .map(|member| (&member.name, member.role, member.state)),
        );
        text += &format!(
            "\n  shard {id}: leader {leader:?}, voters {voters:?}, fault {fault:?}, members {members:?}"
        );
    }
    text
}

/// The status as a random node sees it.
pub async fn status(world: &World) -> Option<ClusterStatus> {
    let machine = world.any_machine();
    let status = world.run_on(&machine, async |node| node.status().cluster().await);
    timeout(COMMAND_TIMEOUT, status).await.flatten()
}

/// Returns whether the request has taken effect.
async fn request(world: &World, shard: u64, request: ClusterRequest) -> bool {
    let machine = world.any_machine();
    let work = async move |node: std::sync::Arc<dolerite_node::Node>| {
        node.admin()
            .change_cluster(&log_in(&node).await?, shard, request)
            .await
    };
    matches!(
        timeout(COMMAND_TIMEOUT, world.run_on(&machine, work)).await,
        Some(Some(Ok(true)))
    )
}

/// Makes one change at a time, and only to a cluster that is balanced, and so can spare a node.
pub async fn change_cluster(world: Rc<World>) {
    let mut last_host = world.machines().len() as u8;
    // A status may be out of date, so it cannot show that the cluster is ready to lose a second node.
    let mut has_lost_node = false;
    loop {
        sleep(millis(200..3000)).await;
        if world.is_calm() {
            return;
        }
        let Some(status) = status(&world).await else {
            continue;
        };
        let machines = world.machines();
        let voter_count = machines
            .iter()
            .filter(|machine| !machine.is_read_replica)
            .count();
        let shard_count = status.shards.len() as u32;
        let can_lose_node = !has_lost_node
            && status.is_balanced
            && status.shards[0].members.len() == machines.len();
        let machine = world.any_machine();
        match fastrand::u8(..6) {
            0 if shard_count < MAX_SHARDS => {
                let resize = ClusterChange::Resize {
                    shards: Some(shard_count + 1),
                    replicas: None,
                };
                world.add(
                    "shards added",
                    request(&world, 0, ClusterRequest::Change(resize))
                        .await
                        .into(),
                );
            }
            1 if machines.len() < MAX_NODES => {
                last_host += 1;
                let machine = Machine::new(last_host, fastrand::u8(..3) == 0);
                world.add_machine(machine.clone());
                faults::supervise(&world, &machine);
                world.count("nodes added");
            }
            2 if can_lose_node && (voter_count > 3 || machine.is_read_replica) => {
                has_lost_node = true;
                remove_node(&world, &machine).await;
            }
            3 if can_lose_node && !world.is_calm() => {
                has_lost_node = true;
                world.count("fault: lost disks");
                machine.lose_disk(&world);
            }
            _ => {
                world.stir_clients().await;
                let shard = fastrand::u64(..u64::from(shard_count));
                world.add(
                    "leaderships handed over",
                    request(&world, shard, ClusterRequest::HandOver(None))
                        .await
                        .into(),
                );
            }
        }
    }
}

async fn remove_node(world: &World, machine: &Machine) {
    let name = machine.name();
    let is_without_it = |status: ClusterStatus| {
        let members = &status.shards[0].members;
        !members.is_empty() && members.iter().all(|member| member.name != name)
    };
    let remove = || ClusterRequest::Change(ClusterChange::Remove(name.clone()));
    while !request(world, 0, remove()).await && !status(world).await.is_some_and(is_without_it) {
        sleep(millis(100..500)).await;
    }
    world.count("nodes removed");
    world.remove_machine(machine);
}
