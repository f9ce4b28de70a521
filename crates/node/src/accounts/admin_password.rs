//! `--admin-password`, which makes `admin` a superuser. Every node of a cluster may be given the flag, and none can
//! store it until there is a leader.
//!
//! The flag usually stays in a configuration, so it counts only when its value is new. Otherwise each restart would
//! undo `ALTER USER admin` and `DROP USER admin`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_platform::{clock, thread};
use serde::{Deserialize, Serialize};

use super::Accounts;
use super::directory::{Account, Change, Directory};
use super::manage::{new_id, put_user};
use super::password::Verifier;
use crate::rpc::{Context, Handler, Request, Retry};

const ADMIN: &str = "admin";
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// How long a login waits for the flag to be stored, in a cluster that has no users yet.
const WAIT_FOR_FIRST_USER: Duration = Duration::from_secs(5);
/// How long a login waits for the flag to be stored before it goes by the users that there are.
const WAIT_FOR_NEW_PASSWORD: Duration = Duration::from_millis(500);

/// Fails if `password` is not a valid value for the flag.
pub fn check_admin_password(password: &str) -> Result<()> {
    Verifier::new(password).map(drop)
}

/// Stores the flag's value. A single node blocks until that is done, and a cluster does it in the background.
pub(super) fn store(accounts: &Arc<Accounts>, password: &str) -> Result<()> {
    let verifier = Verifier::new(password)?.to_string();
    if !accounts.view.is_clustered() {
        return thread::block_on(offer(accounts, password, &verifier)).map(drop);
    }
    accounts.awaits_admin.store(true, SeqCst);
    let runtime = &accounts.runtime;
    let (accounts, password) = (accounts.clone(), password.to_owned());
    let keep_offering = async move {
        // Another node's offer may come first, and is as good if it has the same password.
        while !matches!(offer(&accounts, &password, &verifier).await, Ok(true)) {
            clock::sleep(RETRY_DELAY).await;
        }
        accounts.awaits_admin.store(false, SeqCst);
    };
    runtime.spawn(keep_offering).detach();
    Ok(())
}

/// Holds a login back while the cluster has yet to store the flag's value.
pub(super) async fn wait_until_stored(accounts: &Accounts) -> Result<()> {
    let began = clock::now();
    while accounts.awaits_admin.load(SeqCst) {
        let waited = clock::since(began);
        if accounts.directory().has_users() && waited > WAIT_FOR_NEW_PASSWORD {
            break;
        }
        if waited > WAIT_FOR_FIRST_USER {
            let message =
                "nobody can log in yet: the cluster needs a leader to take --admin-password";
            return Err(Error::new(ErrorKind::NotLeader, message));
        }
        clock::sleep(RETRY_DELAY).await;
    }
    Ok(())
}

/// Returns `true` if the flag's stored value is `password` already, and otherwise asks the leader to store it.
async fn offer(accounts: &Accounts, password: &str, verifier: &str) -> Result<bool> {
    accounts.catch_up().await?;
    let (last_flag, admin_verifier) = {
        let directory = accounts.directory();
        let admin_verifier = admin(&directory).map(|admin| admin.verifier.clone());
        (directory.admin_flag.clone(), admin_verifier)
    };
    let is_same = |old: &Arc<Verifier>| old.to_string() == verifier || old.matches(password);
    let matching_verifier = admin_verifier.filter(is_same);
    if last_flag.as_ref().is_some_and(is_same) {
        if matching_verifier.is_none() {
            tracing::info!(
                "--admin-password is ignored: it has the same value as before, and `admin` has been changed \
                 since; give it a new value to reset the password"
            );
        }
        return Ok(true);
    }
    let request = SetAdminPassword {
        old: last_flag.map(|last| last.to_string()),
        // A new salt would fail the logins that are under way.
        new: matching_verifier.map_or_else(|| verifier.to_owned(), |same| same.to_string()),
    };
    accounts.rpc.call(0, &request).await?;
    Ok(false)
}

fn admin(directory: &Directory) -> Option<&Account> {
    directory.users.get(ADMIN).map(|user| &user.account)
}

/// Compares and sets the verifier of the flag's value. Without the comparison, nodes that start together would
/// change the salt under each other's clients.
#[derive(Serialize, Deserialize)]
pub(crate) struct SetAdminPassword {
    old: Option<String>,
    new: String,
}

impl Request for SetAdminPassword {
    type Response = ();
    const TAG: &str = "accounts.set_admin_password";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<SetAdminPassword> for Accounts {
    async fn handle(self: Arc<Self>, request: SetAdminPassword, _: &mut Context) -> Result<()> {
        let verifier = Arc::new(Verifier::new(&request.new)?);
        let plan = move |directory: &Directory| {
            if directory.admin_flag.as_ref().map(ToString::to_string) != request.old {
                return Ok((Vec::new(), ()));
            }
            let account = Account {
                id: admin(directory).map_or_else(new_id, |admin| Ok(admin.id))?,
                name: ADMIN.into(),
                is_superuser: true,
                verifier: verifier.clone(),
            };
            let mut changes = put_user(directory, account)?;
            changes.push(Change::SetAdminFlag(verifier));
            Ok((changes, ()))
        };
        self.change(plan).await
    }
}
