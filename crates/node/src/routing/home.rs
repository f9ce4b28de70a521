//! Keeps a session with its database, which may move to another shard, as the shard may to other nodes.
//!
//! A session runs on this node's copy if there is one. If not, it runs on a *stand-in*, which refuses every read
//! and write with [`ErrorKind::NotLeader`](crate::ErrorKind::NotLeader), so that they are forwarded.

use dolerite_cluster::PlacementEpoch;
use dolerite_store::Database;

use crate::{ErrorKind, Result, Session};

pub(super) const OBJECTS_LEFT_BEHIND: &str = "this session's temporary objects were lost when its database moved to another shard or node; connect again";

/// The end of a copy counts as a commit there, but not in the copy that goes on.
fn last_commit(copy: &Database) -> u64 {
    let commit = copy.commit_number();
    commit.saturating_sub(copy.is_dropped().into())
}

impl Session {
    /// `has_caught_up` is with shard 0, since the session's first request arrived.
    pub(crate) fn begin_at(&mut self, placement_epoch: PlacementEpoch, has_caught_up: bool) {
        let id = placement_epoch.id(self.engine.database().database_id());
        if let Some(route) = &mut self.route {
            (route.home, route.is_fresh) = (
                (placement_epoch.shard, id),
                has_caught_up && placement_epoch.shard == 0,
            );
        }
    }

    /// Whether what it runs on is a stand-in, or a copy that clients no longer use.
    #[inline]
    pub(crate) fn has_left(&self) -> bool {
        self.route.is_some()
            && (self.engine.database().check_ownership().is_err()
                || matches!(
                    self.engine.shard().check(),
                    Err(dolerite_store::Error::Moved)
                ))
    }

    /// Returns whether it has come to run on a copy of this node's. Fails if the database has been dropped.
    #[inline]
    pub(crate) fn find_home(&mut self) -> Result<bool> {
        match &self.route {
            Some(route)
                if !route.is_shadow && !route.is_delegate && self.has_left() && !self.is_away() =>
            {
                self.move_home()
            }
            _ => Ok(false),
        }
    }

    #[cold]
    fn move_home(&mut self) -> Result<bool> {
        let (node, old) = (self.node().clone(), self.engine.database().clone());
        let placement = node
            .placement(old.name())?
            .filter(|now| now.exists() && now.database_id == old.database_id());
        let placement =
            placement.ok_or_else(|| dolerite_store::Error::Dropped(old.name().to_owned()))?;
        let (placement_epoch, engine, store) = node.home_for(&placement, self.route().misses);
        self.route().home = (
            placement_epoch.shard,
            placement_epoch.id(placement.database_id),
        );
        // A transaction reads on from its snapshot, and is handed off if it writes.
        if !self.engine.can_move() || engine.is_none() && old.is_stand_in() {
            return Ok(false);
        } else if self.engine.has_own_objects() {
            return Err(self.end_for_good(OBJECTS_LEFT_BEHIND));
        }
        self.engine
            .move_to(engine.as_deref().unwrap_or(&node.shards.stand_ins), &store);
        self.cache = None;
        let route = self.route();
        route.is_fresh = false;
        route.floor = route.floor.max(last_commit(&old));
        Ok(engine.is_some())
    }

    /// Gets ready to read this node's copy. Returns `false` if there is none, and the read has to be forwarded.
    pub(crate) async fn read_here(&mut self) -> Result<bool> {
        self.find_home()?;
        let ready = self.before_read().await;
        Ok(self.unless_left(ready)?.is_some())
    }

    /// `None` if a read has failed for want of a copy, and can be forwarded.
    #[inline]
    pub(crate) fn unless_left<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error)
                if error.kind() == ErrorKind::NotLeader && self.has_left() && !self.is_shadow() =>
            {
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// The newest commit that it would read, or has seen on another node.
    pub fn applied_commit(&self) -> u64 {
        let floor = self
            .route
            .as_ref()
            .filter(|_| self.has_left())
            .map_or(0, |route| route.floor);
        floor.max(last_commit(self.engine.database()))
    }

    /// Makes [`Session::applied_commit`] current for a database that this node lacks.
    pub(crate) async fn ask_for_commit(&mut self) -> Result<()> {
        let (node, database) = (self.node().clone(), self.engine.database().clone());
        let (_, found) = self
            .wait_for_client(node.locate(database.name(), database.database_id()))
            .await??;
        self.route().floor = found.commit.max(self.route().floor);
        Ok(())
    }
}
