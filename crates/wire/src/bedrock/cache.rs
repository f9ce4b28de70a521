//! `ReadCache` and `WriteCache`, on the keys of the cache's database 0.

use bytes::Bytes;
use dolerite_node::cache::{self, Batch, CacheSession, Command, KeyAction, Set};
use dolerite_node::{Error, ErrorKind};

use super::reply::Reply;
use super::request::Request;
use crate::connection::Guarded;

const LONGEST_NAME: usize = 255;

fn name(request: &Request) -> Result<&[u8], Reply> {
    match request.get("name") {
        None => Err(Reply::missing("name")),
        Some(name) if name.len() > LONGEST_NAME => Err(Reply::malformed("name")),
        Some(name) => Ok(name),
    }
}

/// The name is a `GLOB` pattern.
pub async fn read(cache: &mut Guarded<CacheSession>, request: &Request) -> Result<Reply, Reply> {
    let find = Command::FindGlob(Bytes::copy_from_slice(name(request)?));
    let mut outcome = cache.run_batch(&Batch::of(0, find).into()).await?;
    match outcome.replies.pop() {
        Some(cache::Reply::List(found)) => match &found[..] {
            [cache::Reply::Bytes(name), cache::Reply::Bytes(value)] => {
                Ok(Reply::ok().header("name", name.clone()).body(value.clone()))
            }
            _ => unreachable!("a name and a value"),
        },
        Some(cache::Reply::Refused(_)) => {
            let message = "the value is larger than a message may be (--max-message)";
            Err(Error::new(ErrorKind::TooBig, message).into())
        }
        _ => Err(Reply::new("404 No match found")),
    }
}

/// Deletes the keys that match `invalidateName` and sets one, in one transaction.
pub async fn write(cache: &mut Guarded<CacheSession>, request: &Request) -> Result<Reply, Reply> {
    let name = name(request)?;
    let value = request.get("value").unwrap_or(&request.body);
    if value.is_empty() {
        return Err(Reply::missing("value header or content body"));
    }
    // The size is checked first, so that a refused write invalidates nothing.
    if !cache.has_room_for(name, value.len()) {
        return Err(Reply::new("402 Content larger than the cache itself"));
    }
    let delete = (request.get("invalidateName"))
        .map(|pattern| Command::DeleteGlob(Bytes::copy_from_slice(pattern)));
    let set = KeyAction::Set(Set {
        value: Bytes::copy_from_slice(value),
        ..Set::default()
    });
    let set = Command::OnKey(Bytes::copy_from_slice(name), set);
    let commands = delete.into_iter().chain([set]);
    let batch = Batch {
        commands: commands.map(|one| (0, one)).collect(),
        watches: Vec::new(),
        is_atomic: true,
    };
    cache.run_batch(&batch.into()).await?;
    Ok(Reply::ok().of_write())
}
