//! The origin's side of a forwarded request: finding the shadow, and what the request's end means for the
//! session.

use std::sync::Arc;
use std::time::Instant;

use dolerite_engine::Spool;

use hashbrown::HashSet;

use super::flight::{Ending, Flight, result_lost};
use super::messages::{Done, Message, Opening, Product, Reply, Request, Standing, Work};
use super::{A_LEADER, Answer, Patience, is_refusal};
use crate::rpc::{Stream, decode};
use crate::{Error, ErrorKind, Receipt, Result, Session, TransactionState, Verb};

/// A session's stand-in on the leader. Dropping it rolls that back.
pub(super) struct Shadow {
    pub uplink: Stream,
    /// The id of the copy that it runs on.
    database: u64,
    standing: Standing,
    last_sent: Instant,
    /// Results with rows that are still on the leader.
    pub tails: HashSet<u64>,
}

impl Shadow {
    pub fn send(&mut self, message: Message<&Work>) {
        self.last_sent = Instant::now();
        self.uplink.notify("session", &message);
    }
    pub fn ask(&mut self, message: Message<&Work>) -> Option<crate::rpc::Replies> {
        self.last_sent = Instant::now();
        self.uplink.ask("session", &message)
    }
}

pub(super) struct Returned {
    pub product: Product,
    pub rows: Option<Box<Spool>>,
}

impl Session {
    #[inline]
    pub(super) fn standing(&self) -> Option<&Standing> {
        let shadow = self.route.as_ref()?.shadow.as_ref()?;
        Some(&shadow.standing).filter(|standing| standing.holds_anything())
    }

    /// Whether the session's transaction or temporary objects are on another node.
    #[inline]
    pub(crate) fn is_away(&self) -> bool {
        self.standing().is_some()
    }

    #[inline]
    pub(crate) fn state_away(&self) -> Option<(TransactionState, bool)> {
        self.standing().map(|it| (it.state, it.has_savepoints))
    }

    pub(crate) fn has_written(&self) -> bool {
        (self.standing()).map_or_else(|| self.engine.has_written(), |it| it.has_written)
    }

    pub(super) fn shadow(&mut self) -> &mut Shadow {
        self.route().shadow.as_mut().expect("it has been opened")
    }

    /// One attempt. `None` if nothing was done, and the work should be tried again, here first. Work that
    /// `is_logged` commits through the shadow's own session, and so with the request's id.
    pub(super) async fn forward(
        &mut self,
        work: &Work,
        is_logged: bool,
        patience: Patience,
    ) -> Result<Option<Returned>> {
        let (state, was_away) = (
            self.state(),
            self.is_away() || matches!(work, Work::Fetch { .. }),
        );
        if !was_away && !self.find_shadow(patience).await? {
            return Ok(None);
        }
        let mut rows = None;
        let ending = self.exchange(work, is_logged, patience, &mut rows).await?;
        self.note_request();
        let ending = match ending {
            Ending::Answered(done) if done.outcome.as_ref().is_err_and(is_refusal) => Ending::Void,
            Ending::Declined(error) if is_refusal(&error) => Ending::Void,
            Ending::Unanswered if was_away || work.only_waits() => Ending::Void,
            ending => ending,
        };
        let product = match ending {
            Ending::Answered(done) => self.take_over(*done)?,
            Ending::Void if !was_away => {
                let (node, route) = (self.node().clone(), self.route());
                (route.shadow, route.misses) = (None, route.misses + 1);
                let shard = route.home.0;
                self.engine.wait_until(node.pause(shard), None).await?;
                return Ok(None);
            }
            Ending::Declined(error) if !was_away => {
                self.route().shadow = None;
                return Err(error);
            }
            Ending::Void => return Err(self.lose_shadow(transaction_lost(), work, state)),
            Ending::Unanswered => return Err(self.lose_shadow(not_resent(), work, state)),
            Ending::Declined(error) | Ending::Failed(error) => {
                return Err(self.lose_shadow(error, work, state));
            }
            Ending::Committed => {
                let error = self.lose_shadow(result_lost(), work, state);
                self.engine.rollback();
                product_of_commit(work).ok_or(error)?
            }
        };
        Ok(Some(Returned { product, rows }))
    }

    /// Returns whether the session has a shadow on a node that leads.
    async fn find_shadow(&mut self, patience: Patience) -> Result<bool> {
        patience.check(A_LEADER)?;
        if self.find_home()? {
            return Ok(false);
        }
        // What it committed while this node led comes first.
        self.engine.pass_read_barrier().await?;
        let (shadow, home) = (self.route().shadow.take(), self.route().home);
        let shadow = shadow.filter(|shadow| {
            shadow.database == home.1 && shadow.uplink.is_usable(&self.node().view)
        });
        if shadow.is_some() {
            self.route().shadow = shadow;
            return Ok(true);
        }
        let (node, is_delegate) = (self.node().clone(), self.route().is_delegate);
        // A transaction on a copy that has departed may have to go on in another shard of this node's.
        let takes_reads = self.has_left() && !is_delegate;
        let sought = self
            .engine
            .wait_until(node.rpc.try_connect(home.0, takes_reads), patience.expiry());
        let Some(uplink) = sought.await?.ok_or_else(|| patience.expired(A_LEADER))? else {
            self.route().misses += 1;
            return Ok(false);
        };
        let shadow = Shadow {
            database: home.1,
            uplink,
            standing: Standing::EMPTY,
            last_sent: patience.start(),
            tails: HashSet::new(),
        };
        shadow.uplink.notify(
            "session.open",
            &(Opening {
                identity: self.identity.clone(),
                database: self.database().to_owned(),
                home,
                is_delegate,
                takes_reads,
            }),
        );
        self.route().shadow = Some(shadow);
        Ok(true)
    }

    /// Fails only before anything is sent.
    async fn exchange(
        &mut self,
        work: &Work,
        is_logged: bool,
        patience: Patience,
        rows: &mut Option<Box<Spool>>,
    ) -> Result<Ending> {
        self.engine.control().check()?;
        // The few queries that write, such as FTS's `optimize()`, change no row and do no harm when repeated.
        let is_read = work.verb() == Some(Verb::Select) && self.has_left();
        let may_commit = !is_logged || work.may_commit(self.state()) && !is_read;
        let handoff = self.engine.hand_off()?;
        let (shard, term) = (self.shadow().uplink.shard(), self.shadow().uplink.term());
        let trace = (may_commit && is_logged).then(|| self.node().trace_request(shard, term));
        let mut settings = self.engine.settings;
        // Its client could not be told in time if the commit were lost.
        settings.synchronous_commit = true;
        let request = Request {
            term,
            id: trace.as_ref().map(|trace| trace.id),
            settings,
            session_state: self.engine.session_state(),
            handoff,
            work,
        };
        let Some(ticket) = self.shadow().ask(Message::Request(Box::new(request))) else {
            return Ok(Ending::Void);
        };
        let mut flight = Flight::new(ticket, may_commit, patience);
        let ending = flight.follow(self, trace.as_ref()).await;
        *rows = flight.rows.unwrap_or_default();
        Ok(ending)
    }

    /// The shadow has whatever transaction there was here.
    fn take_over(&mut self, done: Done) -> Result<Product> {
        self.engine.rollback();
        self.engine.unpack(&done.session_state);
        self.shadow().standing = done.standing;
        if self.has_left() {
            self.route().floor = done.commit.max(self.route().floor);
        }
        if let Some(identity) = done.identity {
            self.identity = identity;
        }
        done.outcome
    }

    /// Invariant 4. Returns what to tell the client.
    fn lose_shadow(&mut self, error: Error, work: &Work, state: TransactionState) -> Error {
        let shadow = self.route().shadow.take();
        self.engine.rollback();
        self.engine.note_rollback_elsewhere();
        if shadow.is_some_and(|shadow| shadow.standing.has_own_objects) {
            let fatal = self.end_for_good(
                "this session's temporary objects were on a leader that has been replaced or cannot be \
                 reached; connect again",
            );
            return if error.kind() == ErrorKind::OutcomeUnknown {
                error
            } else {
                fatal
            };
        }
        if work.verb() != Some(Verb::Commit) {
            self.engine.abort_with(error.clone(), state);
        }
        error
    }

    /// Does not wait. The receipt stands for what the transaction has seen.
    pub(crate) fn roll_back_away(&mut self) -> Option<Receipt> {
        let state = self.standing()?.state;
        if state == TransactionState::Idle {
            return None;
        }
        self.engine.note_rollback_elsewhere();
        let shadow = self.shadow();
        let has_own_objects = shadow.standing.has_own_objects;
        shadow.standing = Standing {
            has_own_objects,
            ..Standing::EMPTY
        };
        let ticket = shadow.ask(Message::Rollback);
        let (receipt, settle) = Receipt::from_elsewhere();
        self.node().spawn(async move {
            let reply = match ticket {
                Some(ticket) => ticket.next().await,
                None => None,
            };
            let reply = reply.map(|reply| {
                reply
                    .and_then(|body| Ok(decode::<Reply>(&body)?.0))
                    .unwrap_or_else(|error| Reply::Settled(Err(error)))
            });
            settle(match reply {
                Some(Reply::Settled(Ok(_))) => Ok(()),
                // Its client knows that nothing in it counts until it commits.
                _ if state == TransactionState::Explicit => Ok(()),
                Some(Reply::Settled(Err(error))) if !is_refusal(&error) => Err(error),
                _ => Err(transaction_lost()),
            });
        });
        Some(receipt)
    }

    /// Tells the shadow now and then that the client is still sending or reading.
    #[inline]
    pub(crate) fn touch_shadow(&mut self) {
        let patience = |node: &crate::Node| node.limits().engine.idle_writer_timeout;
        if self.is_away() && self.shadow().last_sent.elapsed() > patience(self.node()) / 4 {
            self.shadow().send(Message::Touch);
        }
    }

    /// For an idle session that has stopped waiting for its request.
    pub(crate) fn abandon_shadow(&mut self) {
        self.engine.rollback();
        self.route().shadow = None;
    }

    /// The session starts afresh.
    pub(crate) fn forget_route(&mut self) {
        if let Some(route) = &mut self.route {
            (route.shadow, route.fatal) = (None, None);
        }
    }
}

/// The answer to `work` if it has committed, where that needs no word from the leader.
fn product_of_commit(work: &Work) -> Option<Product> {
    (work.verb() == Some(Verb::Commit)).then(|| match work {
        Work::Call(_) => Product::Answered(Answer::Done),
        _ => Product::Executed {
            columns: Arc::new([]),
            changes: 0,
            tail: None,
        },
    })
}

fn transaction_lost() -> Error {
    let message =
        "the transaction was rolled back, because its leader was replaced or cannot be reached";
    Error::new(ErrorKind::NotLeader, message)
}

fn not_resent() -> Error {
    let message = "the leader was lost while it had this request, which did not commit; it was not sent \
                   to the next leader, in case it was the cause";
    Error::new(ErrorKind::NotLeader, message)
}
