//! The `dolerite` command.

mod backup;
mod cluster;
mod limits;
mod logging;
mod remote;
mod restore;
mod security;
mod serve;
mod status;
mod transfer;
mod tune;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A durable, fast server for SQLite databases.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the databases in a data folder.
    Serve(Box<serve::Arguments>),
    /// Make a new database on a running server from a SQLite file.
    Import(transfer::import::Arguments),
    /// Save a database of a running server as a SQLite file.
    Export(transfer::export::Arguments),
    /// Show how a running server and its cluster stand.
    Status(status::Arguments),
    /// Check the integrity of every database, and that all nodes have the same.
    Verify(verify::Arguments),
    /// List and change the nodes of a cluster.
    Cluster(cluster::Arguments),
    /// Make a new data folder from a backup.
    Restore(restore::Arguments),
    /// Print a plan to set this machine up for a server, or apply it.
    Tune(tune::Arguments),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let (format, level) = match &cli.command {
        Command::Serve(serve) => (serve.logs.log_format, serve.logs.log_level),
        _ => Default::default(),
    };
    logging::start(format, level);
    let outcome = match cli.command {
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Import(arguments) => transfer::import::run(&arguments),
        Command::Export(arguments) => transfer::export::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Verify(arguments) => verify::run(&arguments),
        Command::Cluster(arguments) => cluster::run(&arguments),
        Command::Restore(arguments) => restore::run(&arguments),
        Command::Tune(arguments) => tune::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
