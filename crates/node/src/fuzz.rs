//! The properties of the node's parsers, as tests and as lists for `fuzz/`.

dolerite_fuzzkit::checks! {
    SQL {
        server_commands = crate::commands::fuzz::COMMANDS, 10_000;
    }
    PEER {
        forwarded_messages = crate::routing::fuzz::MESSAGES, 10_000;
    }
}
