//! Compiles SQLite's unmodified source, which `libsqlite3-sys` brings, with options of our own.
//!
//! That crate takes options only from the environment, which `cargo install --git` would lose. This library is linked
//! whole, so the linker never needs that crate's own copy, which `.cargo/config.toml` leaves empty.

use std::env;
use std::path::Path;

const WRAPPER: &str = "src/ffi/sqlite.c";

/// What `libsqlite3-sys` would enable, less what a server has no use for, and the math functions.
const FEATURES: [&str; 12] = [
    "SQLITE_DEFAULT_FOREIGN_KEYS",
    "SQLITE_ENABLE_COLUMN_METADATA",
    "SQLITE_ENABLE_DBSTAT_VTAB",
    "SQLITE_ENABLE_FTS3",
    "SQLITE_ENABLE_FTS3_PARENTHESIS",
    "SQLITE_ENABLE_FTS5",
    "SQLITE_ENABLE_MATH_FUNCTIONS",
    "SQLITE_ENABLE_RTREE",
    "SQLITE_ENABLE_STAT4",
    "SQLITE_SOUNDEX",
    "SQLITE_THREADSAFE",
    "SQLITE_USE_URI",
];

const FOR_SPEED: [&str; 6] = [
    // Without these three, a query that makes a table of its own or asks for local time takes a global mutex.
    "SQLITE_DISABLE_PAGECACHE_OVERFLOW_STATS",
    "HAVE_GMTIME_R",
    "HAVE_LOCALTIME_R",
    "SQLITE_OMIT_SHARED_CACHE",
    "HAVE_ISNAN",
    "HAVE_USLEEP",
];

fn main() {
    // Clippy links nothing.
    if cfg!(clippy) {
        return;
    }
    let folder = env::var_os("DEP_SQLITE3_INCLUDE").expect("libsqlite3-sys is bundled");
    let source = Path::new(&folder).join("sqlite3.c");
    println!("cargo::rerun-if-changed={}", source.display());
    println!("cargo::rerun-if-changed={WRAPPER}");
    let mut build = cc::Build::new();
    for option in FEATURES.iter().chain(&FOR_SPEED) {
        build.define(option, "1");
    }
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // These let SQLite's calls to its own public functions be inlined, and make its calls to libc direct.
        build.flag("-fno-semantic-interposition").flag("-fno-plt");
        build.define("HAVE_STRCHRNUL", "1");
    }
    build
        .file(WRAPPER)
        .include(folder)
        .warnings(false)
        .link_lib_modifier("+whole-archive")
        .compile("dolerite_sqlite");
}
