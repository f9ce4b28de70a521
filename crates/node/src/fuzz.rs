//! The properties of the node's parsers, as tests and as lists for `fuzz/`.

use crate::{commands, routing};

dolerite_fuzzkit::checks! {
    SQL {
        server_commands = commands::fuzz::COMMANDS, 10_000;
    }
    PEER {
        forwarded_messages = routing::fuzz::MESSAGES, 10_000;
    }
}
