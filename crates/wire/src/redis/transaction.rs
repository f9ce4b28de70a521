//! `MULTI`, `EXEC` and `WATCH`. Nothing is locked on the server until `EXEC`, which runs as one batch.

use dolerite_node::cache::{Batch, Command, Watch};

use super::commands::{Local, Request, Spec};
use super::error::{RedisError, Result, error, fixed};

/// The memory that a queued command without a key is counted as, since no other limit covers its reply.
const LOCAL_REPLY_SIZE: usize = 512;

#[derive(Default)]
pub struct Transaction {
    /// The commands since `MULTI`, or `None` outside one.
    queue: Option<Queue>,
    watches: Watches,
}

#[derive(Default)]
struct Queue {
    commands: Vec<(u8, Command)>,
    steps: Vec<Step>,
    /// The database that the next command is for.
    database: u8,
    size: usize,
    is_aborted: bool,
}

/// The source of one element of the reply to `EXEC`.
pub enum Step {
    /// The next of the batch's commands.
    Cache,
    Local(Local),
    /// Redis reports invalid arguments only when it comes to run the command.
    Invalid(RedisError),
}

#[derive(Default)]
struct Watches {
    list: Vec<Watch>,
    is_broken: bool,
    size: usize,
}

impl Transaction {
    /// The memory of the queued commands and the watched keys.
    pub fn size(&self) -> usize {
        self.watches.size + self.queue.as_ref().map_or(0, |queue| queue.size)
    }

    pub fn is_queueing(&self) -> bool {
        self.queue.is_some()
    }

    pub fn is_watching(&self) -> bool {
        !self.watches.list.is_empty()
    }

    /// The watched keys, which every batch carries so that the cache can check them.
    pub fn watches(&mut self) -> &mut Vec<Watch> {
        &mut self.watches.list
    }

    /// A client that goes on after this has failed is not protected, so its `EXEC` is made to fail too.
    pub fn watch(&mut self, new: Vec<Watch>, limit: usize) -> Result<()> {
        let sizes = new.iter().map(|watch| watch.key.len() + size_of::<Watch>());
        self.watches.size += sizes.sum::<usize>();
        if self.watches.size > limit {
            self.break_watch();
            return Err(too_large("the watched keys", limit));
        }
        self.watches.list.extend(new);
        Ok(())
    }

    /// Makes the next `EXEC` run nothing, as if a watched key had changed.
    pub fn break_watch(&mut self) {
        self.watches.is_broken = true;
    }

    pub fn unwatch(&mut self) {
        self.watches = Watches::default();
    }

    pub fn begin(&mut self, database: u8) {
        self.queue = Some(Queue {
            database,
            ..Queue::default()
        });
    }

    /// Frees the queued commands, if there are any, and makes `EXEC` fail.
    pub fn abort(&mut self) {
        if let Some(queue) = &mut self.queue {
            *queue = Queue::default();
            queue.is_aborted = true;
        }
    }

    pub fn enqueue(
        &mut self,
        spec: &Spec,
        request: Result<Request>,
        size: usize,
        limit: usize,
    ) -> Result<()> {
        let queue = self.queue.get_or_insert_default();
        queue.size += match &request {
            Ok(Request::Local(Local::Describe(specs))) => size + specs.len() * LOCAL_REPLY_SIZE,
            Ok(Request::Local(_)) => size + LOCAL_REPLY_SIZE,
            _ => size,
        };
        let added = match queue.size <= limit {
            true => queue.add(spec, request),
            false => Err(too_large("a transaction", limit)),
        };
        if added.is_err() || queue.is_aborted {
            self.abort();
        }
        added
    }

    pub fn discard(&mut self) -> Result<()> {
        self.end("DISCARD").map(drop)
    }

    /// Ends the transaction for `EXEC`, and returns what to run, or `None` if a watched key has changed.
    pub fn take(&mut self) -> Result<Option<(Batch, Vec<Step>)>> {
        let (queue, watches) = self.end("EXEC")?;
        if queue.is_aborted {
            return Err(fixed(
                "EXECABORT Transaction discarded because of previous errors.",
            ));
        }
        let batch = Batch {
            commands: queue.commands,
            watches: watches.list,
            is_atomic: true,
        };
        Ok((!watches.is_broken).then_some((batch, queue.steps)))
    }

    fn end(&mut self, command: &str) -> Result<(Queue, Watches)> {
        let queue = self.queue.take();
        let queue = queue.ok_or_else(|| error(format_args!("{command} without MULTI")))?;
        Ok((queue, std::mem::take(&mut self.watches)))
    }
}

impl Queue {
    fn add(&mut self, spec: &Spec, request: Result<Request>) -> Result<()> {
        let step = match request {
            Ok(Request::Cache(command)) if !matches!(command, Command::Watch(_)) => {
                self.commands.push((self.database, command));
                Step::Cache
            }
            Ok(Request::Local(local)) => {
                if let Local::Select(database) = local {
                    self.database = database;
                }
                Step::Local(local)
            }
            Ok(_) => {
                let name = spec.name;
                return Err(error(format_args!(
                    "Command '{name}' not allowed inside a transaction"
                )));
            }
            Err(invalid) => Step::Invalid(invalid),
        };
        self.steps.push(step);
        Ok(())
    }
}

fn too_large(what: &str, limit: usize) -> RedisError {
    error(format_args!(
        "{what} may have at most {limit} bytes (--max-message)"
    ))
}
