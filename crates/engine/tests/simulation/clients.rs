//! What clients do to a simulated server. Each checks what it sees against the ledger, and adds to it.

use dolerite_engine::{Advice, Result, Value, Values};
use dolerite_store::Export;
use fastrand::Rng;

use crate::common::{Client, Stock};
use crate::inspection::{Checked, expect, file_contents};
use crate::ledger::{Contents, NAMES, digest};
use crate::world::{Phase, World};

const EMPTY_SCHEMA: &str = "SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM sqlite_schema)";

/// A read transaction, and what it must go on seeing.
pub struct Snapshot(Client, Contents);

impl Snapshot {
    pub fn check(mut self) -> Checked {
        expect("a snapshot", digest(|sql| self.0.send(sql))?, &[self.1])
    }
}

fn set_layout(client: &mut Client, random: &mut Rng) -> Result<()> {
    client.send(&format!("PRAGMA page_size = {}", 512 << random.u32(..6)))?;
    client.send(&format!("PRAGMA auto_vacuum = {}", random.u32(..2)))?;
    Ok(())
}

fn change_rows(client: &mut Client, random: &mut Rng, is_large: bool) -> Result<()> {
    if !client.send(EMPTY_SCHEMA)?.is_empty() {
        client.send("CREATE TABLE kv(k INTEGER PRIMARY KEY, mark, v)")?;
        client.send("CREATE INDEX marks ON kv(mark)")?;
    }
    let mark = random.u32(..);
    if random.u32(..6) == 0 {
        client.send(&format!("ALTER TABLE kv ADD c{mark} DEFAULT {mark}"))?;
    }
    if random.u32(..4) == 0 {
        client.send(&format!("DELETE FROM kv WHERE k >= {}", random.u32(..40)))?;
    }
    client.send(&format!(
        "UPDATE kv SET mark = {mark} WHERE k % 5 = {mark} % 5"
    ))?;
    let sizes = (0..random.u32(1..8)).map(|_| [10, 300, 3000, 9000][random.usize(..4)]);
    let sizes: Vec<usize> = sizes.chain(is_large.then_some(2_200_000)).collect();
    for size in sizes {
        let mut blob = vec![0; size];
        random.fill(&mut blob);
        let key = random.u32(..40) + if size > 1 << 20 { 40 } else { 0 };
        let sql = format!("REPLACE INTO kv(k, mark, v) VALUES ({key}, {mark}, ?)");
        client.send_with(&sql, &Values::from_iter([Value::Blob(&blob)]))?;
    }
    Ok(())
}

impl World {
    /// A new session, which has no commits of its own to wait for.
    fn connect(&self, random: &mut Rng) -> Option<(&'static str, Client)> {
        let name = NAMES[random.usize(..NAMES.len())];
        let mut ledger = self.ledger.lock();
        ledger.durable(name).and(ledger.tip(name))?;
        Some((name, self.server().connect(name, random.usize(..2))))
    }

    /// A statement may fail only if the disk has, and must then say that nothing was committed.
    fn excuse<T>(&self, outcome: Result<T>) -> Checked<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error) if self.is_ailing() && error.advice() == Advice::Retry => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn record_commit(&self, name: &'static str, client: &Client, contents: Contents) {
        let receipt = client.session.database().tip_receipt();
        (self.ledger.lock()).add(name, contents, receipt.expect("it is not synced yet"));
    }

    /// With `meanwhile`, the log and the base files are written while the transaction is open.
    pub fn transaction(&self, random: &mut Rng, meanwhile: bool) -> Checked {
        let Some((name, mut client)) = self.connect(random) else {
            return Ok(());
        };
        let tip = self.ledger.lock().tip(name);
        let is_large = self.has_large_commits && random.u32(..12) == 0;
        let mut work = || -> Result<(Contents, Contents)> {
            if random.u32(..8) == 0 {
                client.send("PRAGMA secure_delete = on")?;
            }
            client.send("BEGIN IMMEDIATE")?;
            let before = digest(|sql| client.send(sql))?;
            if meanwhile {
                self.server().shard.flush();
                let _ = self.server().shard.checkpoint();
            }
            change_rows(&mut client, random, is_large)?;
            let after = digest(|sql| client.send(sql))?;
            client.send("COMMIT").map(|_| (before, after))
        };
        if let Some((before, after)) = self.excuse(work())? {
            expect("the tip", before, &[tip])?;
            self.record_commit(name, &client, after);
        }
        Ok(())
    }

    /// Setting a new layout can be a commit of its own, which the session then waits for.
    pub fn vacuum(&self, random: &mut Rng, may_wait: bool) -> Checked {
        let Some((name, mut client)) = self.connect(random) else {
            return Ok(());
        };
        let prepared = match may_wait {
            true => set_layout(&mut client, random),
            false => Ok(()),
        };
        let vacuumed = prepared.and_then(|()| client.send("VACUUM"));
        if self.excuse(vacuumed)?.is_some() {
            let tip = self.ledger.lock().tip(name);
            self.record_commit(name, &client, tip);
        }
        Ok(())
    }

    /// Creates a database that is missing, or now and then drops one.
    pub fn create_or_drop(&self, random: &mut Rng) -> Checked {
        let (name, server) = (NAMES[random.usize(..NAMES.len())], self.server());
        let (durable, tip) = {
            let mut ledger = self.ledger.lock();
            (ledger.durable(name), ledger.tip(name))
        };
        match server.shard.database(name) {
            _ if durable.is_some() != tip.is_some() => Ok(()),
            Some(_) if random.u32(..3) > 0 => Ok(()),
            Some(database) => self.record(name, None, server.shard.drop_database(&database)),
            None => self.create(name),
        }
    }

    pub fn create(&self, name: &'static str) -> Checked {
        let empty = digest(|_| Result::Ok(Vec::new()))?;
        self.record(name, empty, self.server().shard.create_database(name, None))
    }

    fn record(
        &self,
        name: &'static str,
        contents: Contents,
        receipt: dolerite_store::Result<dolerite_store::Receipt>,
    ) -> Checked {
        if let Some(receipt) = self.excuse(receipt.map_err(Into::into))? {
            self.ledger.lock().add(name, contents, receipt);
        }
        Ok(())
    }

    /// Only a disk that fails to open the file can stop a read. A full one cannot.
    pub fn read(&self, random: &mut Rng) -> Checked<Option<Snapshot>> {
        let Some((name, mut client)) = self.connect(random) else {
            return Ok(None);
        };
        let found = (client.send("BEGIN")).and_then(|_| digest(|sql| client.send(sql)));
        if found
            .as_ref()
            .is_err_and(|error| error.message().starts_with("cannot open"))
        {
            return self.excuse(found).map(|_| None);
        }
        let durable = self.ledger.lock().durable(name);
        expect("a read", found?, &[durable])?;
        Ok(Some(Snapshot(client, durable)))
    }

    pub fn export(&self, random: &mut Rng) -> Checked {
        let Some((name, client)) = self.connect(random) else {
            return Ok(());
        };
        // The copy may be of any commit that is durable at some time while it is made.
        self.ledger.lock().watch(name);
        let export = self.during(Phase::Export, || Export::new(client.session.database()));
        let allowed = self.ledger.lock().watched(name);
        let Some(export) = self.excuse(export.map_err(Into::into))? else {
            return Ok(());
        };
        let folder = tempfile::tempdir()?;
        let copy = Stock::of_export(&export, &folder.path().join("export.db"));
        expect("an export", file_contents(&copy)?, &allowed)
    }
}
