//! The properties of the protocols' parsers, as tests and as lists for `fuzz/`.

use crate::{bedrock, hrana, postgres, redis, tls};

dolerite_fuzzkit::checks! {
    POSTGRES {
        postgres_messages = postgres::fuzz::MESSAGES, 5000;
        postgres_logins = postgres::fuzz::LOGINS, 5000;
        postgres_values = postgres::fuzz::VALUES, 30_000;
        postgres_calls = postgres::fuzz::CALLS, 5000;
        postgres_pieces = postgres::fuzz::PIECES, 5000;
        postgres_copy = postgres::fuzz::COPY, 5000;
        certificates = tls::fuzz::CERTIFICATES, 5000;
    }
    SQL {
        sql_splitting_and_translating = postgres::fuzz::SQL, 5000;
    }
    REDIS {
        redis_commands = redis::fuzz::COMMANDS, 10_000;
        redis_patterns = redis::fuzz::PATTERNS, 5000;
    }
    BEDROCK {
        bedrock_requests = bedrock::fuzz::REQUESTS, 10_000;
        bedrock_replies = bedrock::fuzz::REPLIES, 5000;
        hrana_requests = hrana::fuzz::REQUESTS, 10_000;
    }
}
