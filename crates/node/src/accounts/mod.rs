//! Users, grants and tokens: who a client is ([`login`]), what it may do ([`directory`]), and changing that
//! ([`manage`]).
//!
//! The accounts are rows of the system database in shard 0 ([`tables`]). Each node answers from a copy in memory,
//! the [`Directory`].
//!
//! Invariants:
//!
//! 1. The directory takes a change only once it is durable, and takes it even if the client has gone.
//! 2. Either there are no users, and everyone may do everything, or at least one user is a superuser.
//! 3. Whatever changes anybody's rights raises [`Accounts::version`] before it is acknowledged.
//! 4. Grants and identities name users and databases by ids that are never reused.
//! 5. In a cluster the directory changes only by being read again from the tables. A change is planned on the
//!    leader, and is written only if the tables are still at the commit that it was planned from.

pub(crate) mod admin_password;
mod directory;
mod login;
mod manage;
mod offline;
mod password;
mod tables;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use dolerite_engine::{Engine, Error, ErrorKind, Result};
use dolerite_platform::{clock, thread};
use dolerite_runtime::Runtime;
use dolerite_store::DatabaseId;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::cluster_view::ClusterView;
use crate::config::Config;
use crate::error::{denied, invalid};
use crate::identity::Identity;
use crate::placement::CatchUp;
use crate::repair::once_repaired;
use crate::rpc::{Context, Handler, Rpc};
use crate::tasks::run_to_completion;
use admin_password::SetAdminPassword;
pub use admin_password::check_admin_password;
pub(crate) use directory::{Access, Directory};
use directory::{Change, GrantedAt};
pub use login::{AccountsState, Authenticator, Challenge, Credentials};
pub(crate) use manage::{AccountManager, AccountOutcome};
use password::Hasher;

/// Why a server with users needs `--cluster-secret` even on loopback.
pub const NEEDS_SECRET: &str = "any program on this machine could join the cluster and read all data without \
                                logging in; start every node with the same --cluster-secret";
/// How long the directory waits before it follows shard 0 again after that has failed.
const FOLLOW_RETRY_DELAY: Duration = Duration::from_millis(500);

/// The node's directory of accounts, and what keeps it equal to the tables.
pub(crate) struct Accounts {
    /// The engine of shard 0, which has the tables.
    engine: Arc<Engine>,
    view: Arc<ClusterView>,
    rpc: Arc<Rpc>,
    runtime: Arc<Runtime>,
    hasher: Hasher,
    directory: RwLock<Directory>,
    version: AtomicU64,
    /// This lock is held from planning a change until the directory has it.
    changing: tokio::sync::Mutex<()>,
    /// The directory was last read at this revision of the tables, or at a later one.
    loaded: Mutex<Option<tables::Revision>>,
    /// The directory has every change in shard 0's log up to this index.
    followed_to: AtomicU64,
    /// Whether `--admin-password` has been given, and the cluster has yet to store it.
    awaits_admin: AtomicBool,
    /// Whether damage had emptied shard 0 at the start, so that there may be users which this node has yet to be sent.
    were_lost: bool,
}

impl Accounts {
    /// Reads the accounts from shard 0, waiting for a repair if they are damaged.
    pub fn start(
        config: &Config,
        view: Arc<ClusterView>,
        rpc: Arc<Rpc>,
        runtime: Arc<Runtime>,
    ) -> Result<Arc<Self>> {
        let engine = view.shards().system().engine().clone();
        // A leader may refill the shard at any moment. Asking after the read could find it whole beside an empty
        // directory, and let clients in without a login.
        let were_lost = engine.shard().is_new() && engine.shard().log().lost().is_some();
        let directory = once_repaired(config, || read_directory(&engine))?;
        let accounts = Arc::new(Self {
            were_lost,
            engine,
            view,
            rpc,
            runtime,
            hasher: Hasher::start()?,
            directory: RwLock::new(directory),
            version: AtomicU64::new(0),
            changing: tokio::sync::Mutex::default(),
            loaded: Mutex::new(None),
            followed_to: AtomicU64::new(0),
            awaits_admin: AtomicBool::new(false),
        });
        accounts.rpc.register::<SetAdminPassword>(&accounts);
        if accounts.view.is_clustered() {
            accounts.rpc.register::<CatchUp>(&accounts);
            accounts.rpc.spawn(accounts.clone().keep_following());
        }
        Ok(accounts)
    }

    pub fn directory(&self) -> RwLockReadGuard<'_, Directory> {
        self.directory.read()
    }

    /// Rights that were looked up after reading the version are good for as long as it stays the same.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Makes every open session look its rights up again (invariant 3).
    pub fn invalidate_rights(&self) {
        self.version.fetch_add(1, SeqCst);
    }

    /// Gives `None` if `identity` has no grant on the database, and fails if its login has lapsed.
    pub fn access(&self, identity: &Identity, database: DatabaseId) -> Result<Option<Access>> {
        self.directory().access(identity, database)
    }

    /// Gives the start of the history that `identity` may read, or `None` if it may do everything.
    pub fn granted_at(&self, identity: &Identity, id: DatabaseId) -> Result<Option<GrantedAt>> {
        let directory = self.directory();
        let Some(user) = directory.restricted_user(identity)? else {
            return Ok(None);
        };
        let grant = user.grants.get(&id).map(|grant| Some(grant.granted_at));
        grant.ok_or_else(|| denied("read this database"))
    }

    /// `action` completes the error's "permission denied to".
    pub fn require_superuser(&self, identity: &Identity, action: &str) -> Result<()> {
        self.directory().require_superuser(identity, action)
    }

    pub fn require_administrator(&self, identity: &Identity) -> Result<()> {
        self.require_superuser(identity, "administer the server")
    }

    /// Whether there are any users, or may be. Once there are, there always will be.
    pub fn requires_login(&self) -> bool {
        // The directory is read last, since it gets its users before either of the other two reasons ends.
        self.awaits_admin.load(SeqCst)
            || self.were_lost && self.followed_to.load(SeqCst) == 0
            || self.directory().has_users()
    }

    /// Waits until this node has every change to shard 0, and so to the accounts and the placements, that was
    /// acknowledged anywhere before the call.
    pub async fn catch_up(&self) -> Result<()> {
        self.rpc.catch_up().await?;
        self.refresh()
    }

    /// Is like [`Accounts::catch_up`], but soon gives up, for work that must also be done without a majority.
    /// Returns whether it has caught up.
    pub async fn catch_up_briefly(&self) -> bool {
        let has_passed = self.rpc.catch_up_briefly().await;
        self.refresh().is_ok() && has_passed
    }

    /// Brings the directory up to what this node has applied of shard 0's log (invariant 5).
    #[inline]
    pub fn refresh(&self) -> Result<()> {
        let applied = u64::from(self.engine.shard().applied_index());
        if self.view.is_clustered() && self.followed_to.load(SeqCst) != applied {
            self.reload()?;
            self.followed_to.store(applied, SeqCst);
        }
        Ok(())
    }

    /// Makes a revocation reach the sessions that pass no read barrier.
    async fn keep_following(self: Arc<Self>) {
        loop {
            let applied = self.engine.shard().next_apply();
            if let Err(error) = self.refresh() {
                tracing::warn!("{error}");
            }
            if applied.wait().await.is_err() {
                clock::sleep(FOLLOW_RETRY_DELAY).await;
            }
        }
    }

    fn reload(&self) -> Result<()> {
        let mut loaded = self.loaded.lock();
        let revision = tables::revision(&self.engine);
        if *loaded == revision {
            return Ok(());
        }
        let directory = read_directory(&self.engine)?;
        // The node's start checks this too, but cannot see the users that are still only in the log.
        if directory.has_users()
            && let Err(error) = self.check_has_secret("it has users and no secret")
        {
            self.engine.shard().halt(error.message());
        }
        self.directory.write().replace(directory);
        self.invalidate_rights();
        *loaded = revision;
        Ok(())
    }

    fn check_has_secret(&self, problem: &str) -> Result<()> {
        let cluster = self.view.cluster();
        if cluster.is_some_and(|cluster| !cluster.has_secret()) {
            return Err(invalid(format!("{problem}: {NEEDS_SECRET}")));
        }
        Ok(())
    }

    /// Deletes the grants on a dropped database. Any that a crash leaves behind match nothing (invariant 4).
    pub async fn remove_grants_on(self: &Arc<Self>, database: DatabaseId) -> Result<()> {
        if !self.requires_login() {
            return Ok(());
        }
        self.change(move |directory| Ok((directory.revocations_of(database), ())))
            .await
    }

    /// Makes the changes that `plan` derives from the present directory, and returns the plan's other output.
    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl FnOnce(&Directory) -> Result<(Vec<Change>, T)> + Send + 'static,
    ) -> Result<T> {
        let accounts = self.clone();
        let work = async move {
            let _changing = accounts.changing.lock().await;
            match accounts.view.is_clustered() {
                true => accounts.change_in_cluster(plan).await,
                false => accounts.change_alone(plan).await,
            }
        };
        // A change that is durable must reach the directory even if its client has gone (invariant 1).
        run_to_completion(&self.runtime, work).await
    }

    async fn change_alone<T>(
        &self,
        plan: impl FnOnce(&Directory) -> Result<(Vec<Change>, T)>,
    ) -> Result<T> {
        let (changes, output) = plan(&self.directory())?;
        if !changes.is_empty() {
            tables::create(&self.engine).await?;
            tables::write(&self.engine, &changes, None).await?;
            self.directory.write().extend(changes);
            self.invalidate_rights();
        }
        Ok(output)
    }

    /// Another node may lead for a while between the planning and the writing, hence invariant 5.
    async fn change_in_cluster<T>(
        &self,
        plan: impl FnOnce(&Directory) -> Result<(Vec<Change>, T)>,
    ) -> Result<T> {
        tables::create(&self.engine).await?;
        let planned_at = tables::revision(&self.engine);
        self.reload()?;
        let (changes, output) = plan(&self.directory())?;
        if changes.is_empty() {
            return Ok(output);
        }
        self.check_has_secret("a user would protect nothing without a secret")?;
        tables::write(&self.engine, &changes, planned_at).await?;
        let reloaded = self.reload();
        reloaded.map_err(|error| Error::new(ErrorKind::OutcomeUnknown, error.message()))?;
        if self.view.is_sharded() {
            self.rpc.broadcast(&CatchUp).await;
        }
        Ok(output)
    }
}

impl Handler<CatchUp> for Accounts {
    async fn handle(self: Arc<Self>, _: CatchUp, _: &mut Context) -> Result<()> {
        self.catch_up().await
    }
}

/// Reads the accounts from the tables in shard 0. Blocking is harmless, since a read on a new session waits for nothing.
pub(crate) fn read_directory(engine: &Engine) -> Result<Directory> {
    let changes = thread::block_on(tables::read(engine))
        .map_err(|error| Error::new(error.kind(), format!("cannot read the users: {error}")))?;
    let mut directory = Directory::default();
    directory.extend(changes);
    Ok(directory)
}
