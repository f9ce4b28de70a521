//! One client's state, and the answering of its commands.
//!
//! A write opens a batch, which the commands behind it join until the input runs out. The batch then runs
//! as one transaction, on whichever node takes writes. Reads outside a batch are answered here and now.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::SystemTime;

use bytes::Bytes;
use dolerite_node::cache::{Batch, CacheSession, Command, KeyAction, Outcome, Reply};
use dolerite_node::{ErrorKind, Hangup, Identity, Node};

use super::arguments::Arguments;
use super::commands::{self, Local, Request, Role, Spec};
use super::error::{NO_LOGIN, RedisError, Result};
use super::info;
use super::multi::{Queue, Watches};
use super::output::Output;
use super::pipeline::Pipeline;

pub struct Client {
    pub node: Arc<Node>,
    pub output: Output,
    pub identity: Option<Identity>,
    /// Opened for the first command that needs it, so that a client can connect before the database exists.
    pub session: Option<CacheSession>,
    pub id: i64,
    pub name: Bytes,
    pub database: u8,
    pub queue: Option<Queue>,
    pub watches: Watches,
    /// No further command will be taken.
    pub is_leaving: bool,
    pub hangup: Hangup,
    pub pipeline: Pipeline,
    /// Commands that have yet to run, and so to be answered.
    batch: Vec<(u8, Command)>,
    is_batch_closed: bool,
    /// What comes after the batch, and cannot be part of it.
    next: Option<Result<Request>>,
}

impl Client {
    pub fn new(node: Arc<Node>, hangup: Hangup) -> Self {
        static LAST_ID: AtomicI64 = AtomicI64::new(0);
        Self {
            node,
            output: Output::default(),
            identity: None,
            session: None,
            id: LAST_ID.fetch_add(1, Relaxed) + 1,
            name: Bytes::new(),
            database: 0,
            queue: None,
            watches: Watches::default(),
            is_leaving: false,
            hangup,
            pipeline: Pipeline::default(),
            batch: Vec::new(),
            is_batch_closed: false,
            next: None,
        }
    }

    /// Answers a `GET` from this core's copy of the key, if nothing stands in the way.
    #[inline]
    pub fn answer_from_copy(&mut self, mut arguments: Arguments<'_>) -> bool {
        let is_get = arguments.len() == 2
            && (arguments.next()).is_some_and(|name| name.eq_ignore_ascii_case(b"get"));
        let is_free = self.batch.is_empty()
            && self.queue.is_none()
            && self.watches.list.is_empty()
            && !self.output.is_held();
        let (true, Some(session), Some(key)) =
            (is_get && is_free, &mut self.session, arguments.next())
        else {
            return false;
        };
        let answer = |value: Option<&[u8]>| self.output.bulk_or_nil(value);
        session.get_copy((self.database, key), answer).is_some()
    }

    /// Takes in a command. Afterwards, take steps for as long as there [is work](Self::has_work).
    pub async fn accept(&mut self, mut arguments: Arguments<'_>) {
        let size = arguments.size();
        let request = match self.admit(&mut arguments).await {
            Ok(spec) => match (spec.parse)(&mut arguments) {
                request if self.queue.is_some() && !ends_queue(&request) => {
                    let queued = self.enqueue(spec, request, size);
                    queued.map(|()| Local::Status("QUEUED").into())
                }
                request => request,
            },
            Err(error) => {
                self.queue.iter_mut().for_each(Queue::doom);
                Err(error)
            }
        };
        // Listing every key would keep other writers waiting.
        let may_join =
            |command: &Command| !self.batch.is_empty() && !matches!(command, Command::Keys(_));
        match request {
            Ok(Request::Cache(command)) if command.writes() || may_join(&command) => {
                self.batch.push((self.database, command));
            }
            request => {
                self.next = Some(request);
                self.close_batch();
            }
        }
    }

    /// Answers what came before, and then ends the conversation with `error`.
    pub fn accept_last_word(&mut self, error: RedisError) {
        (self.next, self.is_leaving) = (Some(Err(error)), true);
        self.close_batch();
    }

    /// Returns whether there is one.
    pub fn close_batch(&mut self) -> bool {
        self.is_batch_closed = !self.batch.is_empty();
        self.is_batch_closed
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_batch_closed || self.next.is_some()
    }

    /// Adds at least one reply, and stops once it has added many bytes.
    pub async fn step(&mut self) {
        if self.is_batch_closed {
            return self.run_batch().await;
        }
        let served = match self.next.take().expect("there is work") {
            Ok(Request::Cache(command)) => self.read(command).await,
            Ok(request) => Box::pin(self.serve(request)).await,
            Err(error) => Err(error),
        };
        if let Err(error) = served {
            self.output.error(&error);
        }
    }

    /// Rights are checked before a write joins a batch, where it would take the reads down with it.
    async fn admit(&mut self, arguments: &mut Arguments<'_>) -> Result<&'static Spec> {
        let spec = commands::recognize(arguments)?;
        match spec.role {
            Role::Greets => {}
            _ if self.identity.is_none() => return Err(NO_LOGIN),
            Role::Writes => {
                let checked = self.session().await?.check_may_write().await;
                checked.map_err(|error| self.note_failure(error))?;
            }
            Role::Reads | Role::Serves => {}
        }
        Ok(spec)
    }

    async fn session(&mut self) -> Result<&mut CacheSession> {
        if self.session.is_none() {
            let identity = self.identity.as_ref().ok_or(NO_LOGIN)?;
            let mut session = Box::pin(self.node.open_cache(identity)).await?;
            session.watch(self.hangup.clone());
            self.session = Some(session);
        }
        Ok(self.session.as_mut().expect("it was just opened"))
    }

    /// After a drop, the next command looks for a new database of the same name.
    pub fn note_failure(&mut self, error: dolerite_node::Error) -> RedisError {
        self.session
            .take_if(|_| error.kind() == ErrorKind::UnknownDatabase);
        error.into()
    }

    async fn read(&mut self, command: Command) -> Result<()> {
        self.output.settle(&self.node).await;
        match command {
            Command::OnKey(key, KeyAction::Get) if self.watches.list.is_empty() => {
                let name = (self.database, &*key);
                let reply = self.session().await?.get(name).await;
                let reply = reply.map_err(|error| self.note_failure(error))?;
                self.output.reply(&reply);
            }
            command => {
                self.batch.push((self.database, command));
                self.run_batch().await;
            }
        }
        Ok(())
    }

    /// What is left of it, if its replies are large, stays in the batch.
    async fn run_batch(&mut self) {
        let batch = Arc::new(Batch {
            commands: std::mem::take(&mut self.batch),
            watches: std::mem::take(&mut self.watches.list),
            is_atomic: false,
        });
        let (outcome, receipt) = self.run(&batch).await;
        let mut batch = Arc::unwrap_or_clone(batch);
        self.watches.list = std::mem::take(&mut batch.watches);
        let start = self.output.position();
        let answered = match outcome {
            Ok(outcome) => self.add_replies(outcome),
            Err(error) => {
                // Its `EXEC` may be on the way already, and must not run unprotected.
                self.watches.is_broken |= batch.begins_watch();
                batch
                    .commands
                    .iter()
                    .for_each(|_| self.output.error(&error));
                batch.commands.len()
            }
        };
        self.output.hold(receipt, start, answered);
        batch.commands.drain(..answered);
        self.batch = batch.commands;
        self.close_batch();
    }

    pub async fn run(
        &mut self,
        batch: &Arc<Batch>,
    ) -> (Result<Outcome>, Option<dolerite_node::Receipt>) {
        let usual_wait = self.node.limits().engine.lock_timeout;
        let wait = match self.pipeline.admit(batch, usual_wait) {
            Ok(wait) => wait,
            Err(error) => return (Err(error.into()), None),
        };
        let session = match self.session().await {
            Ok(session) => session,
            Err(error) => return (Err(error), None),
        };
        session.limit_wait(wait);
        let (outcome, receipt) = (session.run(batch).await, session.take_receipt());
        session.limit_wait(usual_wait);
        let outcome = outcome.inspect_err(|error| self.pipeline.note_failure(error));
        (outcome.map_err(|error| self.note_failure(error)), receipt)
    }

    fn add_replies(&mut self, outcome: Outcome) -> usize {
        self.watches.is_broken |= outcome.is_watch_broken;
        let count = outcome.replies.len();
        for reply in outcome.replies {
            match reply {
                Reply::Watches(new) => {
                    match self.watches.add(new, self.node.limits().max_message) {
                        Ok(()) => self.output.ok(),
                        Err(error) => self.output.error(&error),
                    }
                }
                reply => self.output.reply(&reply),
            }
        }
        count
    }

    async fn serve(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Cache(_) => unreachable!("it has been read or batched"),
            Request::Local(local) => self.serve_local(local).await,
            Request::Multi => self.multi(),
            Request::Exec => self.exec().await?,
            Request::Discard => self.discard()?,
            Request::Hello(hello) => self.hello(hello).await?,
            Request::Auth(login) => self.log_in(login).await.map(|()| self.output.ok())?,
            Request::Reset => self.reset().await,
            Request::Quit => {
                self.is_leaving = true;
                self.output.ok();
            }
        }
        Ok(())
    }

    pub async fn serve_local(&mut self, local: Local) {
        let output = &mut self.output;
        match local {
            Local::Status(status) => output.status(status),
            Local::Echo(text) => output.bulk(text),
            Local::Select(database) => {
                self.database = database;
                output.ok();
            }
            Local::Unwatch => {
                self.watches = Watches::default();
                output.ok();
            }
            Local::SetName(name) => {
                self.name = name;
                output.ok();
            }
            Local::GetName => output.bulk_or_nil(Some(&*self.name).filter(|name| !name.is_empty())),
            Local::GetId => output.integer(self.id),
            Local::Time => {
                let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                output.array(2);
                output.bulk(time.as_secs().to_string());
                output.bulk(time.subsec_micros().to_string());
            }
            Local::Info(sections) => self.info(&sections).await,
            Local::Settings(patterns) => info::settings(self.node.limits(), &patterns, output),
            Local::Describe(specs) => info::describe(&specs, output),
            Local::CountCommands => output.integer(commands::COMMANDS.len() as i64),
            Local::ListCommands => {
                output.array(commands::COMMANDS.len());
                commands::COMMANDS
                    .iter()
                    .for_each(|spec| output.bulk(spec.name));
            }
            Local::Documentation => output.map(0),
        }
    }
}

fn ends_queue(request: &Result<Request>) -> bool {
    use Request::{Discard, Exec, Quit, Reset};
    matches!(request, Ok(Exec | Discard | Reset | Quit))
}
