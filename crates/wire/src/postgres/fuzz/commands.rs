//! The readers of triggers that arrive in pieces, and of calls that act on the session.

use dolerite_fuzzkit::{Check, seeds};
use dolerite_sql::{postgres_tokens, split_postgres};

use crate::postgres::calls::Calls;
use crate::postgres::pieces::{Origin, Outcome, Pieces};

pub const PIECES: Check = Check {
    holds: pieces,
    seeds: || {
        seeds([
            &b"CREATE TRIGGER r AFTER INSERT ON t BEGIN SELECT ';'; DELETE FROM s -- why\n; END; SELECT 1"[..],
            b"create temp trigger r before update of begin on t when 1 begin select case when 1 then 2 end; end;",
            b"CREATE TRIGGER r AFTER INSERT ON t BEGIN SELECT 1; COMMIT; DELETE FROM s; END;",
        ])
    },
};

pub const CALLS: Check = Check {
    holds: calls,
    seeds: || {
        seeds([
            &b"SELECT pg_catalog.pg_try_advisory_lock($1, (2 + 3)) AS got, pg_advisory_unlock_all()"[..],
            b"with s as (select set_config('a', 'b', true) v) select 1, pg_advisory_xact_lock_shared(7) from s;",
        ])
    },
};

/// Once a piece is held, nothing runs by itself before an END, and an assembled script has the tokens that were sent.
fn pieces(input: &[u8]) -> bool {
    let Ok(script) = str::from_utf8(input) else {
        return false;
    };
    let origin = Origin {
        is_psql: true,
        is_in_block: true,
        is_block_failed: false,
        is_in_batch: false,
    };
    let words = |text: &str| {
        let tokens = postgres_tokens(text).filter(|token| !token.is(";"));
        Vec::from_iter(tokens.map(|token| token.text.to_owned()))
    };
    let (mut pieces, mut sent, mut start) = (Pieces::new(1 << 20), Vec::new(), 0);
    let mut has_held = false;
    for end in postgres_tokens(script).filter(|token| token.is(";")) {
        let piece = &script[std::mem::replace(&mut start, end.end())..end.end()];
        let was_inside = pieces.is_inside();
        has_held |= was_inside;
        if !was_inside {
            sent.clear();
        }
        sent.extend(words(piece));
        match pieces.take(piece, origin, &mut Vec::new()) {
            Ok(Outcome::Whole) => assert!(!was_inside || split_postgres(piece).next().is_none()),
            Ok(Outcome::Assembled(whole)) => {
                assert_eq!(words(&whole), sent);
            }
            _ => {}
        }
    }
    has_held
}

/// The query for the arguments makes no such call itself.
fn calls(input: &[u8]) -> bool {
    let Some(Ok(Some(calls))) = str::from_utf8(input).ok().map(Calls::parse) else {
        return false;
    };
    let query = calls.operands_query().unwrap_or_default();
    assert!(matches!(Calls::parse(&query), Ok(None)), "{query}");
    true
}
