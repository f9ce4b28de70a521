//! A database's newest commit, durable or not, and who may add to it.
//!
//! The holder of the engine's write lock registers here as the one writer. If the log loses the tip meanwhile, the writer
//! goes on seeing consistent pages, and the tip goes back to the durable commit only when the write ends:
//!
//! ```text
//!         begin_write           lose
//! Absent ------------> Active --------> Lost
//!    ^                   |               |
//!    +-------------------+---------------+
//!                    end_write
//! ```

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::CommitView;
use crate::commit_group::{CommitGroup, Operation};
use crate::{Error, Receipt, Term};

pub(super) struct Tip {
    pub view: Arc<CommitView>,
    /// The receipt of `view`, unless that is durable.
    pub receipt: Option<Receipt>,
    /// The commit groups that the committer or the leader's apply thread has not taken yet, oldest first.
    pub groups: VecDeque<CommitGroup>,
    writer: WriterState,
}

enum WriterState {
    Absent,
    /// `waker` is the writer's task, if that waits for something else.
    Active {
        term: Term,
        waker: Option<Waker>,
    },
    /// The tip will never be durable (invariant 2).
    Lost {
        term: Term,
        error: Error,
    },
}

impl Tip {
    pub fn new(view: Arc<CommitView>) -> Self {
        Self {
            view,
            receipt: None,
            writer: WriterState::Absent,
            groups: VecDeque::new(),
        }
    }

    /// Whether nobody is writing, and all that was written is durable.
    pub fn is_idle(&self) -> bool {
        matches!(self.writer, WriterState::Absent) && self.receipt.is_none()
    }

    pub fn begin_write(&mut self, term: Term) {
        assert!(
            matches!(self.writer, WriterState::Absent),
            "a database has one writer at a time"
        );
        self.writer = WriterState::Active { term, waker: None };
    }

    /// The term in which the writer began, if there is one.
    pub fn writer_term(&self) -> Option<Term> {
        match self.writer {
            WriterState::Absent => None,
            WriterState::Active { term, .. } | WriterState::Lost { term, .. } => Some(term),
        }
    }

    /// Returns why the tip was lost during the write, if it was. The caller must then undo it.
    #[must_use]
    pub fn end_write(&mut self) -> Option<Error> {
        match std::mem::replace(&mut self.writer, WriterState::Absent) {
            WriterState::Lost { error, .. } => Some(error),
            _ => None,
        }
    }

    /// Tells the writer that its tip is lost. Returns false if there is no writer.
    pub fn lose(&mut self, error: &Error) -> bool {
        let Some(term) = self.writer_term() else {
            return false;
        };
        let lost = WriterState::Lost {
            term,
            error: error.clone(),
        };
        if let WriterState::Active {
            waker: Some(waker), ..
        } = std::mem::replace(&mut self.writer, lost)
        {
            waker.wake();
        }
        true
    }

    pub fn loss(&self) -> Option<&Error> {
        match &self.writer {
            WriterState::Lost { error, .. } => Some(error),
            _ => None,
        }
    }

    pub fn poll_loss(&mut self, context: &Context<'_>) -> Poll<Error> {
        if let WriterState::Active { waker, .. } = &mut self.writer {
            *waker = Some(context.waker().clone());
        }
        self.loss().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    /// Makes `view` the tip, and returns the commit group that leads to it.
    pub fn advance(
        &mut self,
        view: CommitView,
        operation: Operation,
        receipt: Receipt,
    ) -> CommitGroup {
        let view = Arc::new(view);
        self.receipt = Some(receipt.clone());
        CommitGroup {
            parent: std::mem::replace(&mut self.view, view.clone()),
            view,
            operation,
            receipt,
        }
    }

    /// Returns the newest group, for a write set to join it. `resized` is its new view if the size has changed.
    pub fn join_newest_group(&mut self, resized: Option<CommitView>) -> &mut CommitGroup {
        let group = self.groups.back_mut().expect("a group is open");
        if let Some(view) = resized {
            self.view = Arc::new(view);
            group.view = self.view.clone();
        }
        group
    }
}
