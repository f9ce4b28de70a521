//! `--admin-password`. Every node of a cluster may be given it, and none can set it until there is a leader.
//!
//! The flag usually stays in a configuration, so it counts only when its value is new. Otherwise each restart would
//! undo `ALTER USER admin` and `DROP USER admin`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_timer::Delay;

use super::directory::{Account, Change, Directory};
use super::manage::{new_id, put_user};
use super::password::Verifier;
use crate::routing::Chore;
use crate::{Error, ErrorKind, Node, Result};

const ADMIN: &str = "admin";
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// How long a login waits for the cluster's first user, and for a new password of one that it has.
const WAIT_FOR_FIRST_USER: Duration = Duration::from_secs(5);
const WAIT_FOR_NEW_PASSWORD: Duration = Duration::from_millis(500);

fn admin(directory: &Directory) -> Option<&Account> {
    directory.users.get(ADMIN).map(|user| &user.account)
}

impl Node {
    /// Whether [`Node::set_admin_password`] would take it.
    pub fn check_admin_password(password: &str) -> Result<()> {
        Verifier::new(password).map(drop)
    }

    /// Makes `admin` a superuser with this password, unless it is the one that was given last. A single node blocks
    /// until it is done. In a cluster it is done in the background, and meanwhile nobody is let in unasked.
    pub fn set_admin_password(self: &Arc<Self>, password: &str) -> Result<()> {
        let (verifier, password) = (Verifier::new(password)?.to_string(), password.to_owned());
        if self.router.is_none() {
            return futures_lite::future::block_on(self.offer_admin(&password, &verifier))
                .map(drop);
        }
        self.accounts.awaits_admin.store(true, SeqCst);
        let node = self.clone();
        self.spawn(async move {
            // Another node's offer may come first, and is as good if it has the same password.
            while !matches!(node.offer_admin(&password, &verifier).await, Ok(true)) {
                Delay::new(RETRY_DELAY).await;
            }
            node.accounts.awaits_admin.store(false, SeqCst);
        });
        Ok(())
    }

    /// Returns whether the flag had this value already.
    async fn offer_admin(self: &Arc<Self>, password: &str, verifier: &str) -> Result<bool> {
        self.catch_up().await?;
        let (last, present) = {
            let directory = self.accounts.directory();
            let present = admin(&directory).map(|admin| admin.verifier.clone());
            (directory.admin_flag.clone(), present)
        };
        let is_same = |old: &Arc<Verifier>| old.to_string() == verifier || old.matches(password);
        let present = present.filter(is_same);
        if last.as_ref().is_some_and(is_same) {
            if present.is_none() {
                tracing::info!(
                    "--admin-password is ignored: it has the same value as before, and `admin` has been changed \
                     since; give it a new value to reset the password"
                );
            }
            return Ok(true);
        }
        let old = last.map(|last| last.to_string());
        // Keeping the salt keeps the logins that are under way.
        let new = present.map_or_else(|| verifier.to_owned(), |same| same.to_string());
        if self.router.is_none() {
            return self.replace_admin(old, &new).await.map(|()| false);
        }
        let chore = || Chore::SetAdmin {
            old: old.clone(),
            new: new.clone(),
        };
        self.ask_leader(0, chore).await?;
        Ok(false)
    }

    /// Does nothing unless the flag's last value still has the verifier `old`, so that nodes which start together do not
    /// change the salt under each other's clients.
    pub(crate) async fn replace_admin(
        self: &Arc<Self>,
        old: Option<String>,
        new: &str,
    ) -> Result<()> {
        let verifier = Arc::new(Verifier::new(new)?);
        let plan = move |_: &Node, directory: &Directory| {
            let now = admin(directory);
            if directory.admin_flag.as_ref().map(ToString::to_string) != old {
                return Ok((Vec::new(), ()));
            }
            let account = Account {
                id: now.map_or_else(new_id, |now| Ok(now.id))?,
                name: ADMIN.into(),
                is_superuser: true,
                verifier: verifier.clone(),
            };
            let mut changes = put_user(directory, account)?;
            changes.push(Change::SetAdminFlag(verifier));
            Ok((changes, ()))
        };
        self.change_accounts(plan).await
    }

    pub(super) async fn wait_for_admin(&self) -> Result<()> {
        let since = Instant::now();
        while self.accounts.awaits_admin.load(SeqCst) {
            if self.accounts.directory().has_users() && since.elapsed() > WAIT_FOR_NEW_PASSWORD {
                break;
            }
            if since.elapsed() > WAIT_FOR_FIRST_USER {
                let message =
                    "nobody can log in yet: the cluster needs a leader to take --admin-password";
                return Err(Error::new(ErrorKind::NotLeader, message));
            }
            Delay::new(RETRY_DELAY).await;
        }
        Ok(())
    }
}
