//! Recovers from what a power cut left, and holds the result against what clients were told.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use dolerite_simdisk::{Image, SimDisk};
use dolerite_store::Options;

use crate::common::{Rows, Server, Stock, show};
use crate::ledger::{Allowed, Contents, NAMES, digest};

/// An error is a broken promise.
pub type Checked<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

pub struct PowerCut {
    pub moment: String,
    pub image: Image,
    pub allowed: Allowed,
}

impl PowerCut {
    pub fn inspect(&self, seed: u64) -> Checked {
        let explain = |error| format!("after a power cut {}: {error}", self.moment).into();
        self.recover(seed).map_err(explain)
    }

    fn recover(&self, seed: u64) -> Checked {
        let disk = SimDisk::new(&self.image, seed)?;
        let options = Options {
            seed: Some(seed),
            ..Options::default()
        };
        let server = Server::open(Arc::new(disk.clone()), disk.root(), options)?;
        let found = served_contents(&server, &self.allowed)?;
        if seed.is_multiple_of(3) {
            server.shard.close()?;
            // A file that was missing and has been written again stays locked while it is mapped.
            drop(server);
            check_files(disk.root(), &found)?;
        }
        Ok(())
    }
}

pub fn sound_contents<E>(mut query: impl FnMut(&str) -> Result<Rows, E>) -> Checked<Contents>
where
    E: Error + Send + Sync + 'static,
{
    match show(&query("PRAGMA integrity_check")?).as_str() {
        "ok" => Ok(digest(query)?),
        problems => Err(format!("integrity_check: {problems}").into()),
    }
}

pub fn file_contents(stock: &Stock) -> Checked<Contents> {
    sound_contents(|sql| stock.query_with(sql, None).map(|table| table.rows))
}

pub fn expect(name: &str, found: Contents, allowed: &[Contents]) -> Checked {
    match allowed.contains(&found) {
        true => Ok(()),
        false => Err(format!("{name} holds {found:x?}, which is none of {allowed:x?}").into()),
    }
}

/// What each of [`NAMES`] holds.
pub fn served_contents(server: &Server, allowed: &Allowed) -> Checked<Vec<Contents>> {
    let check = |name: &str| {
        let mut found = None;
        if server.shard.database(name).is_some() {
            let mut client = server.connect(name, 0);
            found = sound_contents(|sql| client.send(sql))?;
        }
        expect(name, found, &allowed[name]).map(|()| found)
    };
    NAMES.into_iter().map(check).collect()
}

/// After a clean stop, stock SQLite finds each database in its file, and no file of a dropped one.
pub fn check_files(data: &Path, expected: &[Contents]) -> Checked {
    for (name, expected) in NAMES.iter().zip(expected) {
        let path = data.join(format!("databases/{name}.db"));
        let found = match path.exists() {
            true => file_contents(&Stock::open(&path))?,
            false => None,
        };
        expect(&format!("{name}.db"), found, &[*expected])?;
    }
    Ok(())
}
