//! Once the faults have stopped, the cluster must recover by itself: balanced, with every node serving every database,
//! and with nothing left of a move or a drop.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dolerite_node::{ClusterStatus, FIRST_DATABASE, Node};
use dolerite_platform::clock::{self, sleep};
use dolerite_store::Ownership;

use crate::cache_clients::{self, CACHE_DATABASE};
use crate::clients::Client;
use crate::connection::log_in;
use crate::history::Checked;
use crate::operator;
use crate::world::World;

pub const TIME_LIMIT: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub async fn check(world: &Rc<World>) -> Checked {
    eventually(async || check_balance(world).await).await?;
    eventually(async || check_service(world).await).await?;
    eventually(async || check_copies(world)).await?;
    eventually(async || check_replicas(world).await).await
}

pub async fn eventually(check: impl AsyncFn() -> Checked) -> Checked {
    let began = clock::now();
    loop {
        match check().await {
            Err(_) if clock::since(began) < TIME_LIMIT => sleep(RETRY_DELAY).await,
            outcome => return outcome.map_err(|problem| format!("no recovery: {problem}")),
        }
    }
}

pub async fn check_balance(world: &World) -> Checked {
    let status = operator::status(world)
        .await
        .ok_or("a node gives no status")?;
    let is_whole = status.shards[0].members.len() == world.machines().len();
    if !status.is_balanced || !is_whole {
        return Err(format!(
            "the cluster is not balanced: {}",
            operator::describe(&status)
        ));
    }
    check_votes(world, &status)
}

/// Every shard has three voters, and the nodes' numbers of votes differ by one at most.
fn check_votes(world: &World, status: &ClusterStatus) -> Checked {
    let voters = world
        .machines()
        .into_iter()
        .filter(|machine| !machine.is_read_replica);
    let mut votes = BTreeMap::from_iter(voters.map(|machine| (machine.name(), 0)));
    for voter in status.shards.iter().flat_map(|shard| &shard.voters) {
        *votes.entry(voter.clone()).or_default() += 1;
    }
    let spread = votes.values().max().unwrap_or(&0) - votes.values().min().unwrap_or(&0);
    match spread <= 1 && status.shards.iter().all(|shard| shard.voters.len() == 3) {
        true => Ok(()),
        false => Err(format!(
            "the votes are uneven: {}",
            operator::describe(status)
        )),
    }
}

/// Every node takes a write to every database, and then shows the whole list.
async fn check_service(world: &Rc<World>) -> Checked {
    for machine in world.machines() {
        let shared = world.clone();
        let read_cache = async move |node: Arc<Node>| {
            cache_clients::read(&shared, &mut cache_clients::open(&node).await?).await
        };
        let outcome = world
            .run_on(&machine, read_cache)
            .await
            .ok_or("a node is down")?;
        outcome.map_err(|error| format!("{} does not serve the cache: {error}", machine.name()))?;
        for database in world.databases() {
            let shared = world.clone();
            let work = async move |node| {
                let mut client = Client::connect(&shared, &node, &database).await?;
                client.append().await?;
                client.read(-1).await
            };
            let outcome = world.run_on(&machine, work).await.ok_or("a node is down")?;
            outcome.map_err(|error| format!("{} does not serve: {error}", machine.name()))?;
        }
    }
    Ok(())
}

/// No replica keeps a copy that is arriving, has departed, or belongs to a database that was dropped.
fn check_copies(world: &World) -> Checked {
    let databases = world.databases();
    let is_wanted = |name: &str| {
        [FIRST_DATABASE, CACHE_DATABASE].contains(&name)
            || name.starts_with('_')
            || databases.iter().any(|database| database.name == name)
    };
    for machine in world.machines() {
        for shard in machine.node().ok_or("a node is down")?.shards() {
            for copy in shard.databases() {
                let ownership = copy.state().ownership;
                if ownership != Ownership::Owned || !is_wanted(copy.name()) {
                    let (node, shard, name) = (machine.name(), shard.number(), copy.name());
                    return Err(format!(
                        "{node} still has {name} in shard {shard}, as {ownership:?}"
                    ));
                }
            }
        }
    }
    Ok(())
}

/// Has the cluster read every page on every node, as `dolerite verify` does.
async fn check_replicas(world: &World) -> Checked {
    let verify = async |node: Arc<Node>| node.verifier().verify(&log_in(&node).await?, false).await;
    let report = world
        .run_on(&world.any_machine(), verify)
        .await
        .ok_or("a node is down")?;
    match report.map_err(|error| error.to_string())?.problems {
        problems if problems.is_empty() => Ok(()),
        problems => Err(format!("the replicas differ: {problems:?}")),
    }
}
