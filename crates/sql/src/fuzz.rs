//! The properties of this crate's parsers, as tests and as a list for `fuzz/`.

dolerite_fuzzkit::checks! {
    SQL {
        classifications = crate::statement::fuzz::STATEMENTS, 20_000;
        definitions = crate::definition::fuzz::DEFINITIONS, 20_000;
        catalogs = crate::postgres::catalog::fuzz::CATALOGS, 1_000;
        scalars = crate::postgres::scalar::fuzz::TEXTS, 10_000;
        decimals = crate::postgres::scalar::fuzz::ARITHMETIC, 3_000;
        arrays = crate::postgres::array::fuzz::ARRAYS, 20_000;
        json = crate::postgres::json::fuzz::DOCUMENTS, 20_000;
        binary_json = crate::postgres::json::fuzz::BLOBS, 5_000;
        patterns = crate::postgres::text::fuzz::PATTERNS, 10_000;
        times = crate::postgres::time::fuzz::TEXTS, 20_000;
        stored_times = crate::postgres::time::fuzz::SPELLINGS, 20_000;
        time_functions = crate::postgres::time::fuzz::ARGUMENTS, 10_000;
        changes = crate::definition::fuzz::CHANGES, 20_000;
        translated_definitions = crate::postgres::ddl::fuzz::TRANSLATIONS, 20_000;
    }
}
