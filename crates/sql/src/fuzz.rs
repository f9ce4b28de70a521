//! The properties of this crate's parsers, as tests and as a list for `fuzz/`.

dolerite_fuzzkit::checks! {
    SQL {
        definitions = crate::definition::fuzz::DEFINITIONS, 20_000;
    }
}
