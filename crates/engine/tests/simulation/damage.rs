//! A leader and a follower on disks that rot, lose and misdirect writes, and fail reads, in base files and in
//! their page hashes. Stock SQLite, given the acknowledged statements, says what every answer must be.
//!
//! In most seeds one disk is bad at a time, so a good copy exists, and both must end whole. In the others both are
//! bad, and an answer must still be right or be an error.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use dolerite_engine::ErrorKind;
use dolerite_simdisk::{Action, Image, SimDisk, Verdict};
use dolerite_store::log::{BatchMetadata, Entry};
use dolerite_store::{
    Database, Export, Options, RepairReply, RepairRequest, RepairSource, Scrub, Term, repair,
    verify,
};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::common::{Rows, Server, Stock};
use crate::inspection::Checked;

const EVENTS: usize = 250;
const LEADER: usize = 0;
const FOLLOWER: usize = 1;
const ROWS: u32 = 300;
const EVERYTHING: &str = "SELECT * FROM t ORDER BY id";

#[test]
fn damage_gives_no_wrong_value_and_heals_from_a_good_copy() {
    let mut total = Counts::default();
    for seed in dolerite_seeds::seeds(24) {
        simulate(seed, &mut total).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
    println!("{total:?}");
    assert!(total.refusals > 0 && total.repairs > 0);
}

#[derive(Debug, Default)]
struct Counts {
    faults: u64,
    refusals: u64,
    repairs: u64,
}

fn simulate(seed: u64, counts: &mut Counts) -> Checked {
    let mut random = Rng::with_seed(seed);
    let folder = tempfile::tempdir()?;
    let mut run = Run {
        nodes: [Node::new(&mut random)?, Node::new(&mut random)?],
        oracle: Stock::open(&folder.path().join("oracle.db")),
        are_both_bad: seed % 4 == 3,
        bad: LEADER,
        random,
        counts,
    };
    let receipt = run.nodes[LEADER]
        .server()
        .shard
        .create_database("app", None)?;
    crate::common::wait(&run.nodes[LEADER].server().shard, receipt.durable())?;
    run.write("CREATE TABLE t (id INTEGER PRIMARY KEY, balance, bulk)")?;
    run.write("CREATE INDEX by_balance ON t (balance)")?;
    run.write(&format!(
        "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n LIMIT {ROWS})
         INSERT INTO t SELECT id, 1000, printf('%.*c', id * 7 % 900, 'x') FROM n"
    ))?;
    run.catch_up()?;
    for event in 0..EVENTS {
        run.event()
            .map_err(|error| format!("event {event}: {error}"))?;
    }
    match run.are_both_bad {
        true => Ok(()),
        false => run.heal(),
    }
}

struct Node {
    disk: SimDisk,
    server: Option<Server>,
}

impl Node {
    fn new(random: &mut Rng) -> Checked<Self> {
        let disk = SimDisk::new(&Image::default(), random.u64(..))?;
        let mut node = Self { disk, server: None };
        node.start(random).map(|()| node)
    }

    fn start(&mut self, random: &mut Rng) -> Checked {
        let options = Options {
            page_memory: [16 << 10, 16 << 20][random.usize(..2)],
            // Small enough for damaged versions to reach the base file at times.
            checkpoint_log_size: [4 << 10, 1 << 20][random.usize(..2)],
            segment_size: 64 << 10,
            seed: Some(random.u64(..)),
        };
        self.server = None;
        let server = Server::open(Arc::new(self.disk.clone()), self.disk.root(), options)?;
        server.shard.backup().log_whole_files();
        self.server = Some(server);
        Ok(())
    }

    fn server(&self) -> &Server {
        self.server.as_ref().expect("it is running")
    }

    fn database(&self) -> Arc<Database> {
        self.server()
            .shard
            .database("app")
            .expect("it is never dropped")
    }

    /// The base file and the files of hashes, with their sizes.
    fn files(&self) -> Checked<Vec<(PathBuf, u64)>> {
        let mut files = Vec::new();
        for folder in ["databases", "shards/0/hashes"] {
            for entry in fs::read_dir(self.disk.root().join(folder))? {
                let entry = entry?;
                files.push((entry.path(), entry.metadata()?.len()));
            }
        }
        files.retain(|(_, size)| *size > 0);
        files.sort();
        Ok(files)
    }
}

/// The other node, from which the follower has commits to apply by the time it gets an answer.
struct Other<'a> {
    nodes: &'a [Node; 2],
    asker: usize,
}

impl RepairSource for Other<'_> {
    fn name(&self) -> String {
        "the other node".to_owned()
    }

    fn fetch(&mut self, _: &Arc<Database>, request: &RepairRequest) -> Result<RepairReply, String> {
        apply_all(self.nodes).unwrap();
        let reply = request.answer(&self.nodes[1 - self.asker].database());
        reply.map_err(|error| error.to_string())
    }
}

fn apply_all(nodes: &[Node; 2]) -> Checked {
    let (committed, follower) = (
        nodes[LEADER].server().shard.applied_index(),
        &nodes[FOLLOWER].server().shard,
    );
    while follower.applied_index() < committed {
        assert!(follower.state_machine().apply(committed)?);
    }
    Ok(())
}

struct Run<'a> {
    nodes: [Node; 2],
    oracle: Stock,
    are_both_bad: bool,
    bad: usize,
    random: Rng,
    counts: &'a mut Counts,
}

impl Run<'_> {
    fn event(&mut self) -> Checked {
        let node = self.random.usize(..2);
        let bad = if self.are_both_bad { node } else { self.bad };
        match self.random.u32(..100) {
            0..=29 => {
                let sql = self.random_write();
                self.write(&sql)?;
            }
            30..=49 => self.read(node)?,
            50..=59 => self.nodes[node].server().shard.checkpoint()?,
            60..=71 => self.damage(bad)?,
            72..=76 => self.write_badly(bad)?,
            77..=84 => self.repair(node),
            85..=87 => {
                let mut scrub = Scrub::new(self.nodes[node].database());
                while scrub.step()?.is_some() {}
            }
            88..=90 => self.export(node)?,
            91..=96 => {
                if self.random.bool() {
                    let image = self.nodes[node].disk.after_power_cut();
                    self.nodes[node].server = None;
                    self.nodes[node].disk = SimDisk::new(&image, self.random.u64(..))?;
                }
                self.nodes[node].start(&mut self.random)?;
                self.catch_up()?;
            }
            _ if self.are_both_bad => {}
            _ => {
                self.heal()?;
                self.bad = node;
            }
        }
        Ok(())
    }

    fn random_write(&mut self) -> String {
        let (id, amount) = (self.random.u32(1..=ROWS), self.random.u32(1..100));
        match self.random.u32(..20) {
            0 => "VACUUM".to_owned(),
            1..=2 => format!("DELETE FROM t WHERE id BETWEEN {id} AND {id} + 5"),
            3..=6 => format!(
                "REPLACE INTO t VALUES ({id}, {amount}, printf('%.*c', {amount} * 70, 'y'))"
            ),
            // This statement builds on pages that it only reads.
            7..=10 => format!(
                "UPDATE t SET balance = (SELECT sum(balance + unicode(bulk)) % 9973 FROM t) WHERE id = {id}"
            ),
            _ => format!(
                "UPDATE t SET balance = balance + {amount} WHERE id BETWEEN {id} AND {id} + 9"
            ),
        }
    }

    /// Gives `None` if the statement is refused because of damage.
    fn ask(&mut self, node: usize, sql: &str) -> Checked<Option<Rows>> {
        let mut client = self.nodes[node].server().client();
        let answer = client.send(sql);
        client.wait_durable()?;
        match answer {
            Err(error)
                if error.kind() == ErrorKind::DamagedPage
                    && (self.are_both_bad || node == self.bad) =>
            {
                self.counts.refusals += 1;
                Ok(None)
            }
            answer => {
                Ok(Some(answer.map_err(|error| {
                    format!("{sql} on node {node}: {error}")
                })?))
            }
        }
    }

    /// The follower has the commit in its log at once, and applies it later.
    fn write(&mut self, sql: &str) -> Checked {
        if self.ask(LEADER, sql)?.is_some() {
            self.oracle.query_with(sql, None)?;
        }
        let [from, to] = self.nodes.each_ref().map(|node| node.server().shard.log());
        for index in to.indexes().end.up_to(from.indexes().end) {
            // With a term, a restart leaves the entry to the applier, as in a cluster.
            to.append(
                &[Entry {
                    term: Term::MIN + 1,
                    ..from.read(index)?
                }],
                BatchMetadata::default(),
            )?;
        }
        Ok(())
    }

    fn catch_up(&self) -> Checked {
        apply_all(&self.nodes)
    }

    fn read(&mut self, node: usize) -> Checked {
        self.catch_up()?;
        let id = self.random.u32(1..=ROWS);
        let sql = match self.random.u32(..3) {
            0 => EVERYTHING.to_owned(),
            1 => "SELECT id, balance FROM t ORDER BY balance, id".to_owned(),
            _ => format!("SELECT * FROM t WHERE id BETWEEN {id} AND {id} + 20"),
        };
        match self.ask(node, &sql)? {
            Some(rows) if rows != self.oracle.query_with(&sql, None)?.rows => {
                Err(format!("node {node} gave a wrong value for {sql}").into())
            }
            _ => Ok(()),
        }
    }

    fn export(&mut self, node: usize) -> Checked {
        match Export::new(&self.nodes[node].database()) {
            Ok(_) => Ok(()),
            Err(dolerite_store::Error::DamagedPages(_))
                if self.are_both_bad || node == self.bad =>
            {
                Ok(())
            }
            Err(error) => Err(format!("export on node {node}: {error}").into()),
        }
    }

    fn damage(&mut self, node: usize) -> Checked {
        let (files, disk) = (self.nodes[node].files()?, &self.nodes[node].disk);
        // The base file, which comes first, gets the most.
        let Some((path, size)) = files.get(self.random.usize(..5).saturating_sub(3)) else {
            return Ok(());
        };
        let offset = self.random.u64(..*size);
        self.counts.faults += 1;
        Ok(match self.random.u32(..4) {
            0 => disk.make_unreadable(path, offset),
            _ => disk.rot(path, offset),
        }?)
    }

    /// A checkpoint of which some writes are lost or land in the wrong place.
    fn write_badly(&mut self, node: usize) -> Checked {
        let (random, node) = (Mutex::new(self.random.fork()), &self.nodes[node]);
        node.disk.set_hook(move |step| {
            let is_target =
                step.path.starts_with("databases") || step.path.starts_with("shards/0/hashes");
            match random.lock().u32(..4) {
                0 if is_target && step.action == Action::Write => Verdict::Lose,
                1 if is_target && step.action == Action::Write => Verdict::Misdirect,
                _ => Verdict::Proceed,
            }
        });
        node.server().shard.checkpoint()?;
        node.disk.set_hook(|_| Verdict::Proceed);
        self.counts.faults += 1;
        Ok(node.disk.drop_cache()?)
    }

    fn repair(&mut self, asker: usize) {
        let (nodes, shard) = (&self.nodes, &self.nodes[asker].server().shard);
        let before = shard.repairs().report().pages_repaired;
        repair(shard, false, || vec![Box::new(Other { nodes, asker })]);
        self.counts.repairs += shard.repairs().report().pages_repaired - before;
    }

    /// One scrub and one repair must be enough, and must last through a power cut.
    fn heal(&mut self) -> Checked {
        let bad = self.bad;
        self.catch_up()?;
        let _ = verify(&self.nodes[bad].database());
        self.repair(bad);
        self.nodes[bad].server().shard.checkpoint()?;
        let image = self.nodes[bad].disk.after_power_cut();
        self.nodes[bad].server = None;
        self.nodes[bad].disk = SimDisk::new(&image, self.random.u64(..))?;
        self.nodes[bad].start(&mut self.random)?;
        self.catch_up()?;
        let [leader, follower] = self.nodes.each_ref().map(|node| verify(&node.database()));
        if leader? != follower?
            || self
                .nodes
                .iter()
                .any(|node| node.server().shard.repairs().has_damage())
        {
            return Err("the copies are not whole and equal".into());
        }
        match self.ask(bad, EVERYTHING)? == Some(self.oracle.query_with(EVERYTHING, None)?.rows) {
            true => Ok(()),
            false => Err("the repaired copy gave a wrong value".into()),
        }
    }
}
