//! The properties of the protocols' parsers, as tests and as lists for `fuzz/`.

use crate::{bedrock, hrana, postgres, redis, tls};

dolerite_fuzzkit::checks! {
    POSTGRES {
        postgres_messages = postgres::checks::MESSAGES, 5000;
        postgres_logins = postgres::checks::LOGINS, 5000;
        postgres_values = postgres::checks::VALUES, 30_000;
        postgres_copy = postgres::checks::COPY, 5000;
        certificates = tls::checks::CERTIFICATES, 5000;
    }
    SQL {
        sql_splitting_and_rewriting = postgres::checks::SQL, 5000;
    }
    REDIS {
        redis_commands = redis::checks::COMMANDS, 10_000;
        redis_patterns = redis::checks::PATTERNS, 5000;
    }
    BEDROCK {
        bedrock_requests = bedrock::checks::REQUESTS, 10_000;
        bedrock_replies = bedrock::checks::REPLIES, 5000;
        hrana_requests = hrana::checks::REQUESTS, 10_000;
    }
}
