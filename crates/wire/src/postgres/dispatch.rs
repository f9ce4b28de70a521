//! The loop that takes a client's messages and gives each to its handler.

use super::backend::Backend;
use super::error::{PgError, Result};
use super::execute::Describe;
use super::input::{tag, unexpected_message};
use super::{extended, reply, simple};

/// Answers messages until an error ends the connection, and returns that error.
pub async fn answer_messages(backend: &mut Backend<'_>) -> PgError {
    // After an error in the extended protocol, messages are dropped until the next Sync.
    let mut is_skipping = false;
    loop {
        if let Err(error) = answer_next(backend, &mut is_skipping).await {
            if let Err(fatal) = report(backend, error).await {
                return fatal;
            }
            is_skipping = true;
        }
    }
}

async fn answer_next(backend: &mut Backend<'_>, is_skipping: &mut bool) -> Result<()> {
    backend.registry.update_memory();
    if backend.channel.is_output_full() {
        backend.channel.flush_and_yield().await?;
    }
    let frame = backend.channel.receive().await?;
    while let Some(ids) = backend.channel.pop_withdrawn_statements() {
        backend.registry.close_statements(ids);
    }
    match frame.tag {
        tag::SYNC => {
            *is_skipping = false;
            let result = match backend.transaction.is_in_block() {
                true => Ok(()),
                false => backend.trigger_pieces.check_finished(),
            };
            end_request(backend, result).await?;
        }
        tag::TERMINATE => {
            backend.channel.flush().await.ok();
            return Err(PgError::disconnected());
        }
        tag::PARSE if *is_skipping => extended::skip_parse(backend, frame),
        _ if *is_skipping => {}
        tag::BIND => extended::bind(backend, frame).await?,
        tag::DESCRIBE => extended::describe(backend, frame).await?,
        tag::EXECUTE => extended::execute(backend, frame, Describe::No).await?,
        tag::PARSE => extended::parse(backend, frame).await?,
        tag::CLOSE => extended::close(backend, frame)?,
        tag::FLUSH => backend.channel.request_flush(),
        tag::QUERY => {
            let result = simple::query(backend, frame).await;
            end_request(backend, result).await?;
        }
        tag::FUNCTION_CALL => {
            let error = PgError::unsupported("fast-path function calls are not supported");
            end_request(backend, Err(error)).await?;
        }
        // These are the rest of a COPY that has already failed.
        tag::COPY_DATA | tag::COPY_DONE | tag::COPY_FAIL => {}
        other => return Err(unexpected_message(other)),
    }
    Ok(())
}

/// Ends a simple query, or answers a Sync. Fails only if the connection must end.
async fn end_request(backend: &mut Backend<'_>, mut result: Result<()>) -> Result<()> {
    if result.is_ok() {
        result = backend.commit_implicit().await;
    }
    if let Err(error) = result {
        report(backend, error).await?;
    }
    (backend.transaction).ready(&mut backend.channel, backend.trigger_pieces.status());
    Ok(())
}

/// Sends an error to the client and fails its transaction. An error that is fatal is returned instead.
async fn report(backend: &mut Backend<'_>, error: PgError) -> Result<()> {
    if error.ends_connection() {
        return Err(error);
    }
    reply::error(backend.channel.output(), &error);
    backend.channel.request_flush();
    backend.trigger_pieces.fail();
    let session = backend.channel.session();
    let failed = backend.transaction.fail(session, &mut backend.registry);
    failed.await.map_err(PgError::fatal)
}
