//! A snapshot on a connection of its own, so that it holds up no other message. Each end reads or writes
//! its disk on a thread apart, one piece at a time.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dolerite_store::Shard;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::{Link, Network, Purpose};
use crate::driver::Event;
use crate::group::Group;
use crate::{Error, Input, Leadership, Membership, NodeId, Result, node_of};

/// Raft would otherwise ask for the next attempt at its next heartbeat.
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// How long the next attempt waits for the repair of damaged pages, without which it would fail too.
const REPAIR_WAIT: Duration = Duration::from_secs(30);
/// How long a snapshot waits for the backup.
const ARCHIVE_WAIT: Duration = Duration::from_secs(5);
/// The same for a leader that does not reign, whose writers may be waiting for the receiver.
const SHORT_ARCHIVE_WAIT: Duration = Duration::from_secs(1);

pub(crate) async fn send(network: Arc<Network>, group: Arc<Group>, to: NodeId, term: u64) {
    let sent = stream(&network, &group, to, term).await;
    if let Err(error) = &sent {
        network.complain(format!("cannot send a snapshot: {error}"));
        let (failed_at, leadership) = (Instant::now(), network.leadership(group.shard.number()));
        sleep(RETRY_DELAY).await;
        while group.shard.has_damage()
            && leadership.borrow().term == term
            && failed_at.elapsed() < REPAIR_WAIT
        {
            sleep(RETRY_DELAY).await;
        }
    }
    let has_arrived = sent.is_ok();
    group.mailbox.input(Input::SnapshotSent { to, has_arrived });
}

async fn stream(network: &Network, group: &Group, to: NodeId, term: u64) -> Result<()> {
    let (shard, from) = (group.shard.clone(), group.mailbox.member);
    // Raft takes a snapshot only if it names its receiver, and the shard may be applying that entry now.
    loop {
        let applied = shard.next_apply();
        let was_in = |membership: &Membership| {
            membership.has_removed(to)
                || membership.layout.is_none() && membership.epoch >= to - node_of(to)
        };
        match Membership::of(&shard)? {
            Some(membership) if membership.member(to).is_some() => break,
            Some(membership) if was_in(&membership) => return Ok(()),
            _ => applied.durable().await?,
        }
    }
    let purpose = Purpose::Snapshot {
        shard: shard.number(),
        from,
        to,
        term,
    };
    let mut link = network.dial_node(node_of(to), purpose).await?;
    link.receive::<Result<()>>().await??;
    let (leadership, runtime) = (network.leadership(shard.number()), Handle::current());
    let (mut reader, mut writer) = link.split();
    let sending = spawn_blocking(move || {
        let snapshot = shard.snapshot();
        wait_for_archive(&shard, term, snapshot.position().index);
        let written = snapshot.write(|piece| {
            if leadership.borrow().term != term {
                return Err(io::Error::other("this node no longer leads"));
            }
            writer.queue(piece);
            runtime.block_on(writer.flush())
        });
        (written, writer)
    });
    let (written, _writer) = sending.await.map_err(io::Error::other)?;
    written?;
    super::decode(&reader.receive().await?)?
}

/// The receiver's log will begin after `index`. If it led before the backup has come that far, there would be a gap.
fn wait_for_archive(shard: &Shard, term: u64, index: u64) {
    let began = Instant::now();
    let patience = || match shard.leader_term() == Some(term) {
        true => ARCHIVE_WAIT,
        false => SHORT_ARCHIVE_WAIT,
    };
    shard.hurry_archive();
    while shard.archived() < index && began.elapsed() < patience() {
        std::thread::sleep(ARCHIVE_WAIT / 250);
    }
}

/// `place` lets in one at a time, since each takes as much disk as the data.
pub(crate) async fn receive(
    network: &Network,
    place: Arc<Semaphore>,
    mut link: Link,
    shard: u32,
    (from, to): (NodeId, NodeId),
    term: u64,
) -> Result<()> {
    let group = network
        .group(shard)
        .filter(|group| group.mailbox.member == to);
    let (Some(group), Ok(place)) = (group, place.try_acquire_owned()) else {
        let busy = Error::Unavailable("the node is not ready for it yet".into());
        return Ok(link.send(&Err::<(), _>(busy)).await?);
    };
    link.send(&Ok::<(), Error>(())).await?;
    tracing::info!("receiving a snapshot of shard {shard}");
    let mut leadership = network.leadership(shard);
    let (mut receiver, runtime) = (group.shard.receive_snapshot(), Handle::current());
    let events = network.events.clone();
    let receiving = spawn_blocking(move || {
        let _place = place;
        let own_fault = |error: &dolerite_store::Error| {
            if matches!(error, dolerite_store::Error::Io { .. }) {
                events.send(Event::DiskTrouble);
            }
        };
        let mut take_pieces = || -> Result<()> {
            loop {
                let piece = runtime.block_on(next_piece(&mut link, &mut leadership, term))?;
                if receiver.add(&piece).inspect_err(own_fault)? {
                    return Ok(());
                }
            }
        };
        let received = take_pieces().and_then(|()| Ok(receiver.finish().inspect_err(own_fault)?));
        (received, link)
    });
    let (received, mut link) = receiving.await.map_err(io::Error::other)?;
    let outcome = received.map(|snapshot| {
        group.mailbox.input(Input::SnapshotReceived {
            from,
            term,
            snapshot,
        });
    });
    let told = link.send(&outcome).await;
    outcome.and(Ok(told?))
}

/// A sender that has frozen keeps its connection alive, and must not keep the next leader's snapshot out.
async fn next_piece(
    link: &mut Link,
    leadership: &mut watch::Receiver<Leadership>,
    term: u64,
) -> io::Result<Bytes> {
    tokio::select! {
        piece = link.reader.receive() => piece,
        _ = leadership.wait_for(|now| now.term > term) => Err(io::Error::other("its sender no longer leads")),
    }
}
