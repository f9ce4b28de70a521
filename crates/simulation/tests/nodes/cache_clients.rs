//! Cache clients. They keep one list in a string: `APPEND` adds a value and returns its position, and `GET` reads it.

use std::rc::Rc;
use std::sync::Arc;

use dolerite_node::cache::{Batch, CacheSession, Command, KeyAction, Reply};
use dolerite_node::{Advice, LazyTimer, Node, Result};
use dolerite_platform::clock::sleep;
use futures_lite::future::or;

use crate::connection::log_in;
use crate::history::Item;
use crate::world::{World, millis};

/// The server creates this database for the cache.
pub const CACHE_DATABASE: &str = "cache";
const KEY: &[u8] = b"list";
const ITEM_SIZE: usize = size_of::<i64>();

pub async fn run(world: Rc<World>, node: Arc<Node>) {
    while !world.is_calm() {
        sleep(millis(10..1000)).await;
        if let Err(error) = run_session(&world, &node).await {
            tracing::debug!("{CACHE_DATABASE}: {error:?}");
        }
    }
}

pub async fn open(node: &Node) -> Result<CacheSession> {
    node.cache().open(&log_in(node).await?).await
}

async fn run_session(world: &World, node: &Node) -> Result<()> {
    let mut session = open(node).await?;
    loop {
        let idle = or(sleep(millis(0..1500)), world.wait_until_stirred());
        session.as_mut().wait_for_client(idle).await?;
        match fastrand::bool() {
            _ if world.is_calm() => return Ok(()),
            true => append(world, &mut session).await?,
            false => read(world, &mut session).await?,
        }
    }
}

async fn durable<T>(session: &mut CacheSession, outcome: Result<T>) -> Result<T> {
    session
        .as_mut()
        .take_receipt()
        .unwrap_or_default()
        .durable_with(&mut LazyTimer::default())
        .await?;
    outcome
}

async fn append(world: &World, session: &mut CacheSession) -> Result<()> {
    let known_length = world.cache_history.borrow().known_length();
    let value = world.unique_number();
    world.cache_history.borrow_mut().attempt(value);
    let append = Command::OnKey(
        KEY.into(),
        KeyAction::Append(value.to_le_bytes().to_vec().into()),
    );
    let outcome = session.run(&Batch::of(0, append)).await;
    let outcome = durable(session, outcome).await;
    tracing::debug!("{CACHE_DATABASE}: APPEND {value}: {outcome:?}");
    let history = &mut *world.cache_history.borrow_mut();
    if outcome
        .as_ref()
        .is_err_and(|error| error.advice() != Advice::OutcomeUnknown)
    {
        world.check(history.refuse(value));
    }
    let [Reply::Integer(length)] = outcome?.replies[..] else {
        panic!("APPEND has not returned a length");
    };
    world.add("cache commands", 1);
    let position = length / ITEM_SIZE as i64;
    world.check(history.commit(known_length, None, &[Item { position, value }]));
    Ok(())
}

pub async fn read(world: &World, session: &mut CacheSession) -> Result<()> {
    let known_length = world.cache_history.borrow().known_length();
    let reply = session.get((0, KEY)).await;
    let list = match durable(session, reply).await? {
        Reply::Bytes(list) => list.to_vec(),
        _ => Vec::new(),
    };
    let item = |(bytes, position): (&[u8; ITEM_SIZE], i64)| Item {
        position,
        value: i64::from_le_bytes(*bytes),
    };
    let mut items = Vec::from_iter(list.as_chunks().0.iter().zip(1..).map(item));
    items.reverse();
    tracing::debug!("{CACHE_DATABASE}: GET: {:?}", items.first());
    world.add("cache commands", 1);
    world.check(world.cache_history.borrow_mut().read(known_length, &items));
    Ok(())
}
