//! `MULTI`, `EXEC` and `WATCH`. Nothing is held on the server until `EXEC`, which is one batch.

use dolerite_node::cache::{Batch, Command, Watch};

use super::client::Client;
use super::commands::{Local, Request, Spec};
use super::error::{RedisError, Result, error, fixed};
use super::output::Output;

/// What a reply that the connection makes by itself counts for, since no other limit covers those.
const LOCAL_REPLY_SIZE: usize = 512;

#[derive(Default)]
pub struct Queue {
    commands: Vec<(u8, Command)>,
    /// One for each reply.
    steps: Vec<Step>,
    /// The database that the next command is for.
    database: u8,
    size: usize,
    is_doomed: bool,
}

enum Step {
    /// The next of the commands.
    Cache,
    Local(Local),
    /// Redis tells of a mistake in the arguments only when it comes to run the command.
    Mistake(RedisError),
}

#[derive(Default)]
pub struct Watches {
    pub list: Vec<Watch>,
    pub is_broken: bool,
    size: usize,
}

fn too_large(what: &str, limit: usize) -> RedisError {
    error(format_args!(
        "{what} may have at most {limit} bytes (--max-message)"
    ))
}

impl Queue {
    pub fn doom(&mut self) {
        *self = Self {
            is_doomed: true,
            ..Self::default()
        };
    }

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
            Err(mistake) => Step::Mistake(mistake),
        };
        self.steps.push(step);
        Ok(())
    }
}

impl Watches {
    /// A client that goes on after this has failed is not protected, so its `EXEC` is made to fail too.
    pub fn add(&mut self, new: Vec<Watch>, limit: usize) -> Result<()> {
        self.size += (new.iter().map(|watch| watch.key.len() + size_of::<Watch>())).sum::<usize>();
        if self.size > limit {
            self.is_broken = true;
            return Err(too_large("the watched keys", limit));
        }
        self.list.extend(new);
        Ok(())
    }
}

impl Client {
    /// The memory of its queued commands and watched keys.
    pub fn transaction_size(&self) -> usize {
        self.watches.size + self.queue.as_ref().map_or(0, |queue| queue.size)
    }

    pub fn multi(&mut self) {
        self.queue = Some(Queue {
            database: self.database,
            ..Queue::default()
        });
        self.output.ok();
    }

    pub fn enqueue(&mut self, spec: &Spec, request: Result<Request>, size: usize) -> Result<()> {
        let (queue, limit) = (
            self.queue.get_or_insert_default(),
            self.node.limits().max_message,
        );
        queue.size += match &request {
            Ok(Request::Local(Local::Describe(specs))) => size + specs.len() * LOCAL_REPLY_SIZE,
            Ok(Request::Local(_)) => size + LOCAL_REPLY_SIZE,
            _ => size,
        };
        let added = match queue.size <= limit {
            true => queue.add(spec, request),
            false => Err(too_large("a transaction", limit)),
        };
        if added.is_err() || queue.is_doomed {
            queue.doom();
        }
        added
    }

    fn take_queue(&mut self, command: &str) -> Result<(Queue, Watches)> {
        let queue = self.queue.take();
        let queue = queue.ok_or_else(|| error(format_args!("{command} without MULTI")))?;
        Ok((queue, std::mem::take(&mut self.watches)))
    }

    pub fn discard(&mut self) -> Result<()> {
        self.take_queue("DISCARD").map(|_| self.output.ok())
    }

    pub async fn exec(&mut self) -> Result<()> {
        let (queue, watches) = self.take_queue("EXEC")?;
        if queue.is_doomed {
            return Err(fixed(
                "EXECABORT Transaction discarded because of previous errors.",
            ));
        }
        if watches.is_broken {
            aborted(&mut self.output);
            return Ok(());
        }
        let batch = Batch {
            commands: queue.commands,
            watches: watches.list,
            is_atomic: true,
        };
        let (outcome, receipt) = self.run(&batch.into()).await;
        let start = self.output.position();
        match outcome {
            Err(error) => self.output.error(&error),
            Ok(outcome) if outcome.is_watch_broken => aborted(&mut self.output),
            Ok(outcome) => {
                self.output.array(queue.steps.len());
                let mut replies = outcome.replies.iter();
                for step in queue.steps {
                    match step {
                        Step::Cache => self.output.reply(replies.next().expect("all of them ran")),
                        Step::Local(local) => self.serve_local(local).await,
                        Step::Mistake(error) => self.output.error(&error),
                    }
                }
            }
        }
        self.output.hold(receipt, start, 1);
        Ok(())
    }
}

fn aborted(output: &mut Output) {
    output.nil(b'*');
}
