//! The requests of a pipeline, each of which has a result or an error of its own.

use super::batch;
use super::json::HranaJson;
use super::request::{Request, RequestKind, Text, malformed, required};
use super::results::Place;
use super::statement::Runner;
use crate::connection::Interrupted;
use crate::http::Failure;
use crate::json::Json;

/// Runs every request, also after one has failed. Returns whether the stream is still open.
pub(super) async fn run(
    runner: &mut Runner<'_>,
    requests: &[Request<'_>],
) -> Result<bool, Interrupted> {
    let mut is_open = true;
    for (index, request) in requests.iter().enumerate() {
        runner.connection.output().separate(index);
        runner.connection.begin_reply();
        match (request.kind, &request.stmt, &request.batch) {
            _ if !is_open => {
                runner.end_result(Place::Pipeline, Err(malformed("the stream is closed")));
            }
            (RequestKind::Execute, Some(stmt), _) => {
                runner.run_statement(stmt, Place::Pipeline).await?;
            }
            (RequestKind::Batch, _, Some(batch)) => match batch.check() {
                Ok(()) => batch::run(runner, batch).await?,
                invalid => runner.end_result(Place::Pipeline, invalid),
            },
            _ => {
                let result = run_without_rows(runner, request).await;
                runner.end_result(Place::Pipeline, result);
            }
        }
        is_open &= !matches!(request.kind, RequestKind::Close);
        runner.flush_if_full().await?;
    }
    // The stream's next request must find these commits durable, and may arrive before the response has ended.
    runner.connection.wait_until_durable().await?;
    Ok(is_open)
}

async fn run_without_rows(runner: &mut Runner<'_>, request: &Request<'_>) -> Result<(), Failure> {
    let Request { sql, sql_id, .. } = request;
    let response = match request.kind {
        RequestKind::Execute => return Err(malformed("the request has no `stmt`")),
        RequestKind::Batch => return Err(malformed("the request has no `batch`")),
        RequestKind::Sequence => {
            let script = runner.stored.resolve(sql, *sql_id)?;
            batch::run_script(runner, script.sql()).await?;
            open_response(runner, "sequence")
        }
        RequestKind::Describe => {
            let statement = runner.stored.resolve(sql, *sql_id)?;
            let description = runner.connection.session().describe(&statement).await?;
            let json = open_response(runner, "describe").raw(r#","result":"#);
            json.description(&description)
        }
        RequestKind::StoreSql => {
            let (id, Text(sql)) = (required(sql_id, "sql_id")?, required(sql, "sql")?);
            let limits = *runner.connection.limits();
            runner.stored.insert(*id, sql, &limits)?;
            open_response(runner, "store_sql")
        }
        RequestKind::CloseSql => {
            runner.stored.remove(*required(sql_id, "sql_id")?);
            open_response(runner, "close_sql")
        }
        RequestKind::GetAutocommit => {
            let is_autocommit = runner.is_autocommit();
            let json = open_response(runner, "get_autocommit").raw(r#","is_autocommit":"#);
            json.put(is_autocommit)
        }
        RequestKind::Close => {
            runner.connection.session().rollback();
            open_response(runner, "close")
        }
    };
    response.raw("}}");
    Ok(())
}

fn open_response<'a>(runner: &'a mut Runner<'_>, kind: &str) -> &'a mut Vec<u8> {
    let json = runner.connection.output();
    json.raw(r#"{"type":"ok","response":{"type":""#);
    json.raw(kind).raw("\"")
}
