//! Gives a portal a new plan when its schema or time zone has changed, so that the client does not notice.
//!
//! What the client has been told stays true. As in PostgreSQL, a statement that has been described keeps the types of
//! its parameters, and fails if its columns would change.

use std::sync::Arc;

use dolerite_node::{Error, ErrorKind};

use super::backend::Backend;
use super::error::{PgError, Result};
use super::input::Body;
use super::parameters::{Signature, given};
use super::plan::{Action, Plan};
use super::planner::Purpose;
use super::portal::Portal;

/// Plans the portal's text again, also for the prepared statement that it came from, and decodes its values for the
/// new plan. `may_retype` says that the client is about to be told the columns.
pub async fn replan(
    backend: &mut Backend<'_>,
    portal: &mut Portal,
    may_retype: bool,
) -> Result<()> {
    let text = &portal.plan.clone().source.text;
    let Some(old) = portal.signature.clone() else {
        let plan = backend.plan(text, &[], Purpose::RunNow).await?;
        return adopt(backend, portal, plan, may_retype);
    };
    let (mut plan, mut new) = plan_with(backend, text, &old.declared()).await?;
    if let Some(kept) = old.kept_over(&new).filter(|_| portal.is_shape_fixed) {
        (plan, new) = plan_with(backend, text, &kept).await?;
    }
    portal.signature = Some(new.clone());
    adopt(backend, portal, plan, may_retype)?;
    if new.decodes_like(&old) {
        return Ok(());
    }
    if portal.sent.is_empty() {
        let message = "the schema changed the type of a parameter after its value had been decoded";
        return Err(Error::new(ErrorKind::Conflict, message).into());
    }
    let zone = backend.transaction.settings().zone();
    new.decode(
        &mut Body(&portal.sent),
        zone,
        &mut Vec::new(),
        &mut portal.parameters,
    )
}

async fn plan_with(
    backend: &mut Backend<'_>,
    text: &str,
    declared: &[u32],
) -> Result<(Arc<Plan>, Signature)> {
    let plan = backend
        .plan(text, &given(declared), Purpose::RunWithParameters)
        .await?;
    let signature = Signature::new(declared, &plan, backend.transaction.settings());
    Ok((plan, signature))
}

fn adopt(
    backend: &mut Backend<'_>,
    portal: &mut Portal,
    plan: Arc<Plan>,
    may_retype: bool,
) -> Result<()> {
    portal.shape = match (&portal.shape, &plan.shape) {
        (_, new) if may_retype => new.clone(),
        (None, None) => None,
        (Some(old), Some(new)) => Some(old.carried_over_to(new).ok_or_else(stale_description)?),
        _ => return Err(stale_description()),
    };
    let old = std::mem::replace(&mut portal.plan, plan);
    if !matches!(old.action, Action::Deferred) {
        backend.registry.replace_plan(portal);
    }
    Ok(())
}

/// asyncpg and JDBC know this error by its routine, and prepare the statement again.
#[cold]
pub fn stale_description() -> PgError {
    PgError::unsupported("cached plan must not change result type")
        .hint("The schema has changed. Prepare the statement again.")
        .routine("RevalidateCachedQuery")
}
