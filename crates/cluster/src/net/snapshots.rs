//! Sends and receives Raft snapshots. Each has a connection of its own, so that it holds up no other message, and each
//! end reads or writes its disk on a separate thread, one piece at a time.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dolerite_platform::{clock, thread};
use dolerite_store::{LogIndex, Shard, Term};
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::{Link, Network, Purpose};
use crate::events::Event;
use crate::executor::unblock;
use crate::group::RaftGroup;
use crate::{Error, Input, Leadership, MemberId, Membership, Result, node_of};

/// How long a failure is kept from Raft, which would otherwise try again at its next heartbeat.
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// How long the next attempt waits for the repair of damaged pages, without which it would fail too.
const REPAIR_WAIT: Duration = Duration::from_secs(30);
/// How long a Raft snapshot waits for the backup to reach its position.
const ARCHIVE_WAIT: Duration = Duration::from_secs(5);
/// The wait is shorter on a leader that accepts no writes yet, because it may need the receiver before it can.
const SHORT_ARCHIVE_WAIT: Duration = Duration::from_secs(1);

pub(crate) async fn send(network: Arc<Network>, group: Arc<RaftGroup>, to: MemberId, term: Term) {
    let sent = try_send(&network, &group, to, term).await;
    if let Err(error) = &sent {
        network
            .state
            .warn_once(format!("cannot send a snapshot: {error}"));
        let failed_at = clock::now();
        let leadership = network.state.leadership(group.shard.number());
        clock::sleep(RETRY_DELAY).await;
        while group.shard.repairs().has_damage()
            && leadership.borrow().term == term
            && clock::since(failed_at) < REPAIR_WAIT
        {
            clock::sleep(RETRY_DELAY).await;
        }
    }
    let has_arrived = sent.is_ok();
    group.mailbox.send(Input::SnapshotSent { to, has_arrived });
}

async fn try_send(network: &Network, group: &RaftGroup, to: MemberId, term: Term) -> Result<()> {
    let shard = group.shard.clone();
    // Raft accepts a snapshot only if its membership names the receiver, and the shard may have yet to apply that entry.
    loop {
        let applied = shard.next_apply();
        match Membership::of(&shard)? {
            Some(membership) if membership.member(to).is_some() => break,
            Some(membership) if membership.has_dropped(to) => return Ok(()),
            _ => applied.wait().await?,
        }
    }
    let purpose = Purpose::Snapshot {
        shard: shard.number(),
        from: group.mailbox.member,
        to,
        term,
    };
    let mut link = network.dial_node(node_of(to), purpose).await?;
    link.receive::<Result<()>>().await??;
    let leadership = network.state.leadership(shard.number());
    let send_pieces = move || -> Result<Link> {
        let snapshot = shard.state_machine().snapshot();
        wait_for_archive(&shard, term, snapshot.position().index);
        snapshot.write(|piece| {
            if leadership.borrow().term != term {
                return Err(io::Error::other("this node no longer leads"));
            }
            link.writer.queue(piece);
            thread::block_on(link.writer.flush())
        })?;
        Ok(link)
    };
    unblock(send_pieces).await??.receive().await?
}

/// The receiver's log will begin after `index`. If the receiver became leader before the backup had come that far, the
/// backup would have a gap.
fn wait_for_archive(shard: &Shard, term: Term, index: LogIndex) {
    let began = clock::now();
    let limit = || match shard.writable_term() == Some(term) {
        true => ARCHIVE_WAIT,
        false => SHORT_ARCHIVE_WAIT,
    };
    shard.backup().request_upload();
    while shard.backup().archived() < index && clock::since(began) < limit() {
        thread::sleep(ARCHIVE_WAIT / 250);
    }
}

/// `receiver` is the group that the snapshot is for and a permit to receive it. Without them, the sender is refused.
pub(crate) async fn receive(
    network: &Network,
    mut link: Link,
    receiver: Option<(Arc<RaftGroup>, OwnedSemaphorePermit)>,
    from: MemberId,
    term: Term,
) -> Result<()> {
    let Some((group, permit)) = receiver else {
        let busy = Error::Unavailable("the node is not ready for it yet".into());
        return Ok(link.send(&Err::<(), _>(busy)).await?);
    };
    link.send(&Ok::<(), Error>(())).await?;
    let shard = group.shard.number();
    tracing::info!("receiving a snapshot of shard {shard}");
    let mut leadership = network.state.leadership(shard);
    let mut incoming = group.shard.state_machine().receive_snapshot();
    let events = network.events.clone();
    let receive_pieces = move || {
        let _permit = permit;
        let report_disk_failure = |error: &dolerite_store::Error| {
            if matches!(error, dolerite_store::Error::Io { .. }) {
                events.send(Event::DiskFailure);
            }
        };
        let mut add_pieces = || -> Result<()> {
            loop {
                let piece = thread::block_on(next_piece(&mut link, &mut leadership, term))?;
                if incoming.add(&piece).inspect_err(report_disk_failure)? {
                    return Ok(());
                }
            }
        };
        let received =
            add_pieces().and_then(|()| Ok(incoming.finish().inspect_err(report_disk_failure)?));
        (received, link)
    };
    let (received, mut link) = unblock(receive_pieces).await?;
    let outcome = received.map(|snapshot| {
        group.mailbox.send(Input::SnapshotReceived {
            from,
            term,
            snapshot,
        })
    });
    let replied = link.send(&outcome).await;
    outcome?;
    Ok(replied?)
}

/// Gives up once there is a later term. A sender that has frozen keeps its connection alive, and must not keep the next
/// leader's snapshot out.
async fn next_piece(
    link: &mut Link,
    leadership: &mut watch::Receiver<Leadership>,
    term: Term,
) -> io::Result<Bytes> {
    tokio::select! {
        biased;
        _ = leadership.wait_for(|now| now.term > term) => Err(io::Error::other("its sender no longer leads")),
        piece = link.reader.receive() => piece,
    }
}
