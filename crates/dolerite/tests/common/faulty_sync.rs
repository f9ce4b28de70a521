//! Makes a running server's syncs slow, hang or fail, through a library that is preloaded into it.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::{Server, compile_library, scratch};

#[derive(Clone, Copy)]
pub enum SyncFault {
    /// Each sync takes a second.
    Slow,
    Hang,
    Fail,
}

/// Controls the syncs of a server that [`FaultySync::serve`] has started, also after it restarts.
pub struct FaultySync {
    folder: TempDir,
}

impl FaultySync {
    pub fn serve(flags: &[&str]) -> (Server, Self) {
        let syncs = Self { folder: scratch() };
        let library = compile_library("common/faulty_sync.c", syncs.folder.path());
        let setup = format!(
            "export LD_PRELOAD={library:?} SYNC_FAULT={:?}",
            syncs.switch()
        );
        (Server::after(&setup, flags), syncs)
    }

    pub fn inject(&self, fault: SyncFault) {
        let word = match fault {
            SyncFault::Slow => "slow",
            SyncFault::Hang => "hang",
            SyncFault::Fail => "fail",
        };
        fs::write(self.switch(), word).unwrap();
    }

    pub fn heal(&self) {
        fs::remove_file(self.switch()).unwrap();
    }

    fn switch(&self) -> PathBuf {
        self.folder.path().join("fault")
    }
}
