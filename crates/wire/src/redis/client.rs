//! One client's state, and the answering of its commands.
//!
//! A write opens a batch, which the commands behind it join until the input runs out. The batch then runs
//! as one transaction, on whichever node takes writes. Reads outside a batch are answered at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use bytes::Bytes;
use dolerite_node::cache::{Batch, Command, KeyAction, Outcome, Reply};
use dolerite_node::{Credentials, Error, ErrorKind, yield_now};
use dolerite_platform::clock;

use super::arguments::Arguments;
use super::commands::{self, COMMANDS, Hello, Local, Login, Request, Role, Spec};
use super::encoder::Encoder;
use super::error::{NO_LOGIN, RedisError, Result, fixed};
use super::info::{self, Sections};
use super::input::Input;
use super::pipeline::Pipeline;
use super::transaction::{Step, Transaction};
use super::{Redis, login};
use crate::connection::{Connection, FLUSH_SIZE, Interrupted};

/// How many commands run before the event loop's other clients do. It also bounds a batch.
const COMMANDS_PER_YIELD: usize = 128;

pub struct Client<'a> {
    connection: &'a mut Connection<Redis>,
    id: i64,
    name: Bytes,
    database: u8,
    transaction: Transaction,
    pipeline: Pipeline,
    /// Commands that have not run yet, each with the number of its database.
    batch: Vec<(u8, Command)>,
    is_batch_closed: bool,
    /// The request that follows the batch and cannot be part of it.
    next: Option<Result<Request>>,
    /// No further command will be taken.
    is_leaving: bool,
}

impl<'a> Client<'a> {
    pub fn new(connection: &'a mut Connection<Redis>) -> Self {
        static LAST_ID: AtomicI64 = AtomicI64::new(0);
        Self {
            connection,
            id: LAST_ID.fetch_add(1, Relaxed) + 1,
            name: Bytes::new(),
            database: 0,
            transaction: Transaction::default(),
            pipeline: Pipeline::default(),
            batch: Vec::new(),
            is_batch_closed: false,
            next: None,
            is_leaving: false,
        }
    }

    pub async fn serve(mut self) {
        let mut input = Input::new(self.connection.limits().max_message);
        self.log_out().await;
        loop {
            let has_more = self.answer_some(&mut input).await;
            if self.exchange(&mut input, has_more).await.is_err() {
                return;
            }
        }
    }

    /// Answers commands until none is left or the replies are large enough to send. Returns whether any may be left.
    async fn answer_some(&mut self, input: &mut Input) -> bool {
        let flush_at = self.connection.output_size() + FLUSH_SIZE;
        let mut taken = 0;
        while self.connection.output_size() < flush_at {
            if self.is_batch_closed || self.next.is_some() {
                self.step().await;
            } else if self.is_leaving {
                return false;
            } else if taken == COMMANDS_PER_YIELD {
                yield_now().await;
                taken = 0;
            } else {
                taken += 1;
                match input.next(self.is_logged_in()) {
                    Ok(Some(arguments)) if self.answer_from_copy(arguments.clone()) => {}
                    Ok(Some(arguments)) => self.accept(arguments).await,
                    Ok(None) if self.close_batch() => {}
                    Ok(None) => return false,
                    Err(protocol_error) => self.leave_with(protocol_error),
                }
                if taken == COMMANDS_PER_YIELD {
                    self.close_batch();
                }
            }
        }
        true
    }

    fn is_logged_in(&self) -> bool {
        self.connection.identity().is_some()
    }

    fn encoder(&mut self) -> Encoder<'_> {
        let is_resp3 = self.connection.protocol().is_resp3;
        Encoder::new(self.connection.output(), is_resp3)
    }

    /// Sends the replies so far, and waits until there are commands to answer.
    async fn exchange(&mut self, input: &mut Input, has_more: bool) -> Result<(), Interrupted> {
        self.connection.begin_reply();
        if self.is_leaving {
            self.connection.flush().await?;
            return has_more.then_some(()).ok_or(Interrupted::Closed);
        }
        let retained = input.index_size() + self.transaction.size();
        let exchange = self.connection.exchange(input.buffer(), retained, has_more);
        if exchange.await? {
            self.pipeline = Pipeline::default();
        }
        Ok(())
    }

    /// Answers a `GET` from this event loop's copy of the key, unless it must follow an earlier command.
    #[inline]
    fn answer_from_copy(&mut self, mut arguments: Arguments<'_>) -> bool {
        let is_get = arguments.len() == 2
            && (arguments.next()).is_some_and(|name| name.eq_ignore_ascii_case(b"get"));
        let is_independent = self.batch.is_empty()
            && !self.transaction.is_queueing()
            && !self.transaction.is_watching()
            && !self.connection.is_holding_replies();
        let is_resp3 = self.connection.protocol().is_resp3;
        if is_get
            && is_independent
            && let Some(key) = arguments.next()
            && let Some((cache, output)) = self.connection.cache_and_output()
        {
            let mut encoder = Encoder::new(output, is_resp3);
            return cache.get_copy((self.database, key), |value| encoder.bulk_or_nil(value));
        }
        false
    }

    /// Adds a command to the batch, or else makes it the request that follows the batch.
    async fn accept(&mut self, mut arguments: Arguments<'_>) {
        let size = arguments.size();
        let request = match self.authorize(&mut arguments).await {
            Ok(spec) => match (spec.parse)(&mut arguments) {
                request if self.transaction.is_queueing() && !ends_queue(&request) => {
                    let limit = self.connection.limits().max_message;
                    let queued = self.transaction.enqueue(spec, request, size, limit);
                    queued.map(|()| Local::Status("QUEUED").into())
                }
                request => request,
            },
            Err(error) => {
                self.transaction.abort();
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

    /// Answers the earlier commands, and then ends the connection with `error`.
    fn leave_with(&mut self, error: RedisError) {
        self.next = Some(Err(error));
        self.is_leaving = true;
        self.close_batch();
    }

    /// Lets no more commands join the batch. Returns whether it has any.
    fn close_batch(&mut self) -> bool {
        self.is_batch_closed = !self.batch.is_empty();
        self.is_batch_closed
    }

    /// Answers the batch, or as much of it as makes a large reply, or else the request behind it.
    async fn step(&mut self) {
        self.connection.begin_reply();
        if self.is_batch_closed {
            return self.answer_batch().await;
        }
        let answered = match self.next.take().expect("there is work") {
            Ok(Request::Cache(command)) => self.read(command).await,
            Ok(request) => Box::pin(self.answer(request)).await,
            Err(error) => Err(error),
        };
        if let Err(error) = answered {
            self.encoder().error(&error);
        }
        self.connection.end_reply(1);
    }

    /// Rights are checked before a write joins a batch, where its refusal would fail the reads too. The session
    /// is opened only for a command that needs it, so that a client can connect before the database exists.
    async fn authorize(&mut self, arguments: &mut Arguments<'_>) -> Result<&'static Spec> {
        let spec = commands::recognize(arguments)?;
        match spec.role {
            Role::NoAuth => {}
            _ if !self.is_logged_in() => return Err(NO_LOGIN),
            Role::Writes => {
                let checked = self.connection.open_cache().await?.check_may_write().await;
                checked.map_err(|error| self.session_error(error))?;
            }
            Role::Reads | Role::Server => {}
        }
        Ok(spec)
    }

    /// Closes a session whose database was dropped, so that the next command looks for a new one of that name.
    fn session_error(&mut self, error: Error) -> RedisError {
        if error.kind() == ErrorKind::UnknownDatabase {
            self.connection.close_cache();
        }
        error.into()
    }

    async fn read(&mut self, command: Command) -> Result<()> {
        // A read must see the client's own writes, and those are visible only once they are durable.
        if let Err(Interrupted::CommitLost(error)) = self.connection.wait_until_durable().await {
            return Err(error.into());
        }
        match command {
            Command::OnKey(key, KeyAction::Get) if !self.transaction.is_watching() => {
                let cache = self.connection.open_cache().await?;
                let reply = cache.get((self.database, &key)).await;
                let reply = reply.map_err(|error| self.session_error(error))?;
                self.encoder().reply(&reply);
            }
            command => {
                self.batch.push((self.database, command));
                self.answer_batch().await;
            }
        }
        Ok(())
    }

    /// If the replies are large, the commands that have not run stay in the batch.
    async fn answer_batch(&mut self) {
        let batch = Arc::new(Batch {
            commands: std::mem::take(&mut self.batch),
            watches: std::mem::take(self.transaction.watches()),
            is_atomic: false,
        });
        let outcome = self.run(&batch).await;
        let mut batch = Arc::unwrap_or_clone(batch);
        *self.transaction.watches() = std::mem::take(&mut batch.watches);
        let answered = match outcome {
            Ok(outcome) => self.encode_outcome(outcome),
            Err(error) => {
                // The `EXEC` behind a failed `WATCH` may be on its way already, and must not run unprotected.
                if batch.begins_watch() {
                    self.transaction.break_watch();
                }
                self.encoder().errors(&error, batch.commands.len());
                batch.commands.len()
            }
        };
        self.connection.end_reply(answered);
        batch.commands.drain(..answered);
        self.batch = batch.commands;
        self.close_batch();
    }

    async fn run(&mut self, batch: &Arc<Batch>) -> Result<Outcome> {
        let lock_timeout = self.connection.limits().engine.lock_timeout;
        let wait = self.pipeline.admit(batch, lock_timeout)?;
        let cache = self.connection.open_cache().await?;
        cache.limit_wait(wait);
        let outcome = cache.run_batch(batch).await;
        cache.limit_wait(lock_timeout);
        outcome.map_err(|error| {
            self.pipeline.record_failure(&error);
            self.session_error(error)
        })
    }

    /// Returns the number of commands that were answered.
    fn encode_outcome(&mut self, outcome: Outcome) -> usize {
        if outcome.is_watch_broken {
            self.transaction.break_watch();
        }
        let limit = self.connection.limits().max_message;
        let count = outcome.replies.len();
        for reply in outcome.replies {
            match reply {
                Reply::Watches(new) => match self.transaction.watch(new, limit) {
                    Ok(()) => self.encoder().ok(),
                    Err(error) => self.encoder().error(&error),
                },
                reply => self.encoder().reply(&reply),
            }
        }
        count
    }

    async fn answer(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Cache(_) => unreachable!("a cache command is read or batched"),
            Request::Exec => return self.exec().await,
            Request::Hello(hello) => return self.hello(hello).await,
            Request::Local(local) => {
                self.answer_local(local).await;
                return Ok(());
            }
            Request::Reset => {
                self.reset().await;
                return Ok(());
            }
            Request::Multi => self.transaction.begin(self.database),
            Request::Discard => self.transaction.discard()?,
            Request::Auth(login) => self.log_in(&login).await?,
            Request::Quit => self.is_leaving = true,
        }
        self.encoder().ok();
        Ok(())
    }

    async fn exec(&mut self) -> Result<()> {
        let Some((batch, steps)) = self.transaction.take()? else {
            self.encoder().nil(b'*');
            return Ok(());
        };
        let outcome = self.run(&batch.into()).await?;
        if outcome.is_watch_broken {
            self.encoder().nil(b'*');
            return Ok(());
        }
        self.encoder().array(steps.len());
        let mut replies = outcome.replies.iter();
        for step in steps {
            match step {
                Step::Cache => self.encoder().reply(replies.next().expect("all have run")),
                Step::Local(local) => self.answer_local(local).await,
                Step::Invalid(error) => self.encoder().error(&error),
            }
        }
        Ok(())
    }

    /// Afterwards the client is logged in only if the server has no users.
    async fn log_out(&mut self) {
        let anonymous = Credentials::None {
            user: login::DEFAULT_USER,
        };
        let identity = self
            .connection
            .authenticator()
            .authenticate(anonymous)
            .await;
        self.connection.set_identity(identity.ok());
    }

    async fn log_in(&mut self, login: &Login) -> Result<()> {
        let origin = self.connection.origin();
        let identity = login::identify(self.connection.authenticator(), origin, login).await?;
        self.connection.set_identity(Some(identity));
        Ok(())
    }

    async fn hello(&mut self, hello: Hello) -> Result<()> {
        if let Some(login) = &hello.login {
            self.log_in(login).await?;
        }
        if !self.is_logged_in() {
            return Err(fixed(
                "NOAUTH HELLO must be called with the client already authenticated, or with AUTH and a \
                 user name and password",
            ));
        }
        if let Some(name) = hello.name {
            self.name = name;
        }
        if let Some(is_resp3) = hello.is_resp3 {
            self.connection.protocol().is_resp3 = is_resp3;
        }
        info::hello(self.id, self.encoder());
        Ok(())
    }

    async fn reset(&mut self) {
        self.transaction = Transaction::default();
        self.database = 0;
        self.name = Bytes::new();
        self.connection.protocol().is_resp3 = false;
        self.log_out().await;
        self.encoder().status("RESET");
    }

    async fn answer_local(&mut self, local: Local) {
        let limits = *self.connection.limits();
        let is_resp3 = self.connection.protocol().is_resp3;
        let mut encoder = Encoder::new(self.connection.output(), is_resp3);
        match local {
            Local::Status(status) => encoder.status(status),
            Local::Echo(text) => encoder.bulk(text),
            Local::Select(database) => {
                self.database = database;
                encoder.ok();
            }
            Local::Unwatch => {
                self.transaction.unwatch();
                encoder.ok();
            }
            Local::SetName(name) => {
                self.name = name;
                encoder.ok();
            }
            Local::GetName if self.name.is_empty() => encoder.nil(b'$'),
            Local::GetName => encoder.bulk(&self.name),
            Local::GetId => encoder.integer(self.id),
            Local::Time => {
                let time = clock::unix_time();
                encoder.array(2);
                encoder.bulk(time.as_secs().to_string());
                encoder.bulk(time.subsec_micros().to_string());
            }
            Local::Info(names) => {
                let sections = Sections(&names);
                // A client must be able to connect while the cache cannot be read, so an error counts as no keys.
                let usage = match sections.usage_query() {
                    Some(batch) => self.run(&batch.into()).await.unwrap_or_default().replies,
                    None => Vec::new(),
                };
                self.encoder().text(&sections.render(&limits, &usage));
            }
            Local::Settings(patterns) => info::settings(&limits, &patterns, encoder),
            Local::Describe(specs) => info::describe(&specs, encoder),
            Local::CountCommands => encoder.integer(COMMANDS.len() as i64),
            Local::ListCommands => {
                encoder.array(COMMANDS.len());
                COMMANDS.iter().for_each(|spec| encoder.bulk(spec.name));
            }
            Local::Documentation => encoder.map(0),
        }
    }
}

fn ends_queue(request: &Result<Request>) -> bool {
    use Request::{Discard, Exec, Quit, Reset};
    matches!(request, Ok(Exec | Discard | Reset | Quit))
}
