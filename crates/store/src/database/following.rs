//! A follower's side: groups that another node made.

use std::sync::Arc;

use super::{Database, Head};
use crate::base_file::BaseFile;
use crate::group::{Group, Work};
use crate::{Mapping, Ownership, Receipt, State};

impl Database {
    /// Whether nobody is writing, and all that was written is durable.
    pub(crate) fn is_at_rest(&self) -> bool {
        let inner = self.inner.lock();
        inner.claim.is_none() && inner.tip_receipt.is_none()
    }

    /// Makes `head`, which another node wrote, the tip of a database at rest. Publish the group next.
    pub(crate) fn adopt(&self, head: Head, work: Work) -> Group {
        let mut inner = self.inner.lock();
        let (head, receipt) = (Arc::new(head), Receipt::unprompted());
        inner.tip_receipt = Some(receipt.clone());
        Group {
            parent: std::mem::replace(&mut inner.tip, head.clone()),
            head,
            work,
            receipt,
        }
    }

    /// The creation of a database that has just been made.
    pub(crate) fn adopt_own_head(&self, state: State) -> Group {
        self.adopt(Head::clone(&self.durable_head()), Work::Create(state))
    }

    pub(crate) fn adopt_file(
        &self,
        file: &Arc<BaseFile>,
        state: State,
        mapping: Option<Arc<Mapping>>,
    ) -> Group {
        let head = Head::of_file(file, &state, &self.pins);
        self.adopt(Head { mapping, ..head }, Work::Install(state))
    }

    /// With `may_have_moved`, its sessions are sent to look for it elsewhere.
    pub(crate) fn adopt_drop(&self, may_have_moved: bool) -> (Group, State) {
        let mut head = self.head_after_drop(&self.durable_head());
        if may_have_moved {
            head.ownership = Ownership::Departed;
        }
        let state = State {
            commit: head.commit,
            ..self.state()
        };
        (self.adopt(head, Work::Drop), state)
    }
}
