//! What the server logs, and in what form. Logs go to standard error, a line for each event.

use std::io::{IsTerminal, stderr};
use std::time::Duration;

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::set_global_default;

#[derive(clap::Args)]
pub struct LogArguments {
    /// The form of the log, which goes to standard error.
    #[arg(
        long,
        env = "DOLERITE_LOG_FORMAT",
        value_name = "FORMAT",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    pub log_format: Format,
    /// The least important events that are logged.
    #[arg(
        long,
        env = "DOLERITE_LOG_LEVEL",
        value_name = "LEVEL",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    pub log_level: Level,
    /// Log each statement that takes this long, without its values. `0s` logs all, and `off` none.
    #[arg(long, env = "DOLERITE_SLOW_STATEMENT", value_name = "TIME", value_parser = threshold,
          default_value = "1s")]
    pub slow_statement: Threshold,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy)]
pub struct Threshold(pub Option<Duration>);

fn threshold(text: &str) -> Result<Threshold, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Threshold(None));
    }
    let advice = |error| format!("{error}; give a time such as 250ms, or off");
    let time = humantime::parse_duration(text).map_err(advice)?;
    Ok(Threshold(Some(time)))
}

pub fn start(format: Format, level: Level) {
    let level = match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    let log = tracing_subscriber::fmt().with_writer(stderr);
    let log = log
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    // `init` is avoided because it would also log what libraries do, and the SQL parser quotes its input.
    let started = match format {
        Format::Text => set_global_default(log.with_ansi(stderr().is_terminal()).finish()),
        Format::Json => set_global_default(log.json().flatten_event(true).finish()),
    };
    started.expect("no other subscriber has been set");
}
