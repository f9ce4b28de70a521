//! Lets single `SET`s that arrive together share one transaction, which costs more than any of them.
//!
//! The first to arrive owns the write batch. It yields to the other ready clients, runs their commands after its
//! own, and gives each its reply and the receipt. If the transaction fails, nothing was committed and nobody has
//! heard of it, so each command runs again alone and meets only its own error.

use dolerite_engine::{Error, ErrorKind, ReceiptSet, Result, Session};
use dolerite_services::cache::{Batch, Command, KeyAction, Outcome, SetAnswer};
use dolerite_store::CopyId;
use futures_lite::future::yield_now;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::databases::DatabaseCache;

const MAX_MEMBERS: usize = 127;
const MAX_VALUE_SIZE: usize = 4 << 10;

/// One command's share of a transaction.
pub(super) struct Share {
    pub outcome: Result<Outcome>,
    pub receipt: Option<ReceiptSet>,
}

/// Holds the write batch that can be joined now, if there is one.
#[derive(Default)]
pub(super) struct WriteBatcher(Mutex<Option<WriteBatch>>);

struct WriteBatch {
    database: CopyId,
    members: Vec<Member>,
}

struct Member {
    command: (u8, Command),
    /// Sending `None` tells the member to run alone.
    share: oneshot::Sender<Option<Share>>,
}

enum Role<'a> {
    Owner(OpenBatch<'a>),
    Member(oneshot::Receiver<Option<Share>>),
}

/// Closes the write batch when dropped, so that nobody joins an owner that has gone.
struct OpenBatch<'a>(Option<&'a WriteBatcher>);

impl OpenBatch<'_> {
    fn close(&mut self) -> Vec<Member> {
        let batch = self.0.take().and_then(|batcher| batcher.0.lock().take());
        batch.map_or_else(Vec::new, |batch| batch.members)
    }
}

impl Drop for OpenBatch<'_> {
    fn drop(&mut self) {
        dismiss(self.close());
    }
}

fn dismiss(members: Vec<Member>) {
    for member in members {
        let _ = member.share.send(None);
    }
}

/// Gives the only command of `batch`, if that is a `SET` whose work and reply are small.
pub(super) fn single_set(batch: &Batch) -> Option<&(u8, Command)> {
    match &batch.commands[..] {
        [command @ (_, Command::OnKey(_, KeyAction::Set(set)))]
            if !batch.is_atomic
                && batch.watches.is_empty()
                && set.answer != SetAnswer::OldValue
                && set.value.len() <= MAX_VALUE_SIZE =>
        {
            Some(command)
        }
        _ => None,
    }
}

impl WriteBatcher {
    /// Returns `None` if nothing was committed and `command` has to run alone. The caller must have checked its
    /// user's right to write, since the transaction may run with another user's rights.
    pub async fn write(
        &self,
        cache: &DatabaseCache,
        session: &mut Session,
        command: &(u8, Command),
        needs_tables: bool,
    ) -> Option<Share> {
        match self.join(session.database().copy_id(), command)? {
            Role::Owner(mut batch) => {
                yield_now().await;
                write_together(cache, session, command, batch.close(), needs_tables).await
            }
            Role::Member(share) => share.await.unwrap_or_else(|_| {
                let message = "the write was cut short as it ran";
                Some(Share {
                    outcome: Err(Error::new(ErrorKind::OutcomeUnknown, message)),
                    receipt: None,
                })
            }),
        }
    }

    fn join(&self, database: CopyId, command: &(u8, Command)) -> Option<Role<'_>> {
        match &mut *self.0.lock() {
            Some(open) if open.database == database && open.members.len() < MAX_MEMBERS => {
                let (share, receiver) = oneshot::channel();
                let command = command.clone();
                open.members.push(Member { command, share });
                Some(Role::Member(receiver))
            }
            Some(_) => None,
            closed => {
                let members = Vec::new();
                *closed = Some(WriteBatch { database, members });
                Some(Role::Owner(OpenBatch(Some(self))))
            }
        }
    }
}

async fn write_together(
    cache: &DatabaseCache,
    session: &mut Session,
    own: &(u8, Command),
    members: Vec<Member>,
    needs_tables: bool,
) -> Option<Share> {
    if members.is_empty() {
        return None;
    }
    let commands = std::iter::once(own).chain(members.iter().map(|member| &member.command));
    let batch = Batch {
        commands: commands.cloned().collect(),
        watches: Vec::new(),
        is_atomic: true,
    };
    let written = cache.write(session, &batch, needs_tables).await;
    let receipt = session.take_receipt();
    let mut replies = match written {
        Ok(Some(outcome)) => Ok(outcome.replies.into_iter()),
        // Running again would wait a second time, or might write twice.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::LockTimeout | ErrorKind::OutcomeUnknown
            ) =>
        {
            Err(error)
        }
        _ => {
            dismiss(members);
            return None;
        }
    };
    let mut next_share = || {
        let outcome = match &mut replies {
            Ok(replies) => Ok(Outcome {
                replies: replies.take(1).collect(),
                is_watch_broken: false,
            }),
            Err(error) => Err(error.clone()),
        };
        let receipt = receipt.clone();
        Some(Share { outcome, receipt })
    };
    let own = next_share();
    for member in members {
        let _ = member.share.send(next_share());
    }
    own
}
