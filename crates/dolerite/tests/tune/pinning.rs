//! Where the server's threads and connections are, as `/proc` shows it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dolerite_node::Cpus;

use crate::common::{Server, rows, serve_command};

const ENDLESS: &str =
    "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x FROM c) SELECT count(*) FROM c";

fn entries(server: &Server, folder: &str) -> impl Iterator<Item = PathBuf> {
    let folder = format!("/proc/{}/{folder}", server.pid().as_raw_pid());
    fs::read_dir(folder)
        .unwrap()
        .flatten()
        .map(|one| one.path())
}

/// `None` if the thread has ended.
fn name_and_cpus(thread: &Path) -> Option<(String, Cpus)> {
    let status = fs::read_to_string(thread.join("status")).ok()?;
    let field = |name| {
        Some(
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))?
                .trim(),
        )
    };
    Some((
        field("Name:")?.to_owned(),
        field("Cpus_allowed_list:")?.parse().unwrap(),
    ))
}

/// The CPUs of the threads that are named like a loop, and of the others.
fn threads(server: &Server) -> (Vec<Cpus>, Vec<Cpus>) {
    let all = entries(server, "task").filter_map(|thread| name_and_cpus(&thread));
    let (loops, others) = all.partition(|(name, _)| name.starts_with("loop-"));
    let cpus = |threads: Vec<(String, Cpus)>| threads.into_iter().map(|(_, cpus)| cpus).collect();
    (cpus(loops), cpus(others))
}

fn allowed() -> Cpus {
    name_and_cpus(Path::new("/proc/thread-self")).unwrap().1
}

fn core_of(cpu: &usize) -> String {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    fs::read_to_string(path).unwrap()
}

#[track_caller]
fn eventually<T: std::fmt::Debug>(look: impl Fn() -> T, is_right: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = look();
        if is_right(&seen) {
            return seen;
        }
        assert!(began.elapsed() < Duration::from_secs(20), "{seen:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn each_loop_has_a_core_of_its_own() {
    let server = Server::with(&["--pin"]);
    assert_eq!(rows(&mut server.connect(), "SELECT 1"), ["1"]);
    let cores = BTreeSet::from_iter(allowed().0.iter().map(core_of));
    let count = (cores.len()).min(std::thread::available_parallelism().unwrap().get());
    eventually(
        || threads(&server).0,
        |loops| {
            let taken = BTreeSet::from_iter(loops.iter().flat_map(|cpus| &cpus.0).map(core_of));
            loops.iter().all(|cpus| cpus.0.len() == 1)
                && loops.len() == count
                && taken.len() == count
        },
    );
}

/// The thread of the timers is among them, which a loop starts.
#[test]
fn other_threads_keep_off_the_core_and_a_slow_statement_leaves_it() {
    let server = Server::with(&["--pin", "--threads", "1"]);
    let has_to_itself = |own: &Cpus, others: &[Cpus]| {
        *own == allowed() || others.iter().all(|cpus| cpus.0.is_disjoint(&own.0))
    };
    // A new loop has the background's CPUs until it moves, and they may be one as well.
    let (mut loops, _) = eventually(
        || threads(&server),
        |(loops, others)| matches!(&loops[..], [own] if own.0.len() == 1 && has_to_itself(own, others)),
    );
    let own = loops.remove(0);

    let mut client = server.connect();
    std::thread::spawn(move || client.batch_execute(ENDLESS));
    eventually(
        || threads(&server),
        |(loops, others)| {
            loops.len() == 2
                && loops.contains(&own)
                && loops.contains(&allowed())
                && has_to_itself(&own, others)
        },
    );
    assert_eq!(rows(&mut server.connect(), "SELECT 1"), ["1"]);
}

#[test]
fn more_loops_than_cores_are_refused() {
    let (folder, count) = (tempfile::tempdir().unwrap(), allowed().0.len() + 1);
    let mut command = serve_command(&folder.path().join("data"));
    let output = command
        .args(["--pin", "--threads", &count.to_string()])
        .output()
        .unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    let expected = format!("a physical core for each of {count} event loops");
    assert!(
        !output.status.success() && complaint.contains(&expected),
        "{complaint}"
    );
}

#[test]
fn brief_connections_do_not_push_the_lasting_ones_onto_one_loop() {
    let server = Server::with(&["--threads", "2"]);
    let watched = || -> Vec<usize> {
        let described = entries(&server, "fdinfo").filter_map(|path| fs::read_to_string(path).ok());
        let counts = described.map(|text| text.matches("tfd:").count());
        counts.filter(|&count| count > 0).collect()
    };
    let before = watched();
    let mut lasting = Vec::new();
    for _ in 0..8 {
        lasting.push(server.connect());
        let settled = watched();
        drop(server.connect());
        eventually(watched, |now| *now == settled);
    }
    let added = watched()
        .into_iter()
        .zip(before)
        .map(|(now, before)| now - before);
    assert_eq!(BTreeSet::from_iter(added), BTreeSet::from([4]));
}
