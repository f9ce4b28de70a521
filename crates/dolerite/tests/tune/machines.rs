//! Made-up `/sys` and `/proc` trees. `tune` is never run on the real ones.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

use crate::common::BINARY;

pub const SYSTEM: &str = "sys/devices/system";
pub const CLOCK: &str = "sys/devices/system/clocksource/clocksource0/current_clocksource";

pub struct Machine {
    folder: TempDir,
    cpus: usize,
    interrupts: String,
}

impl Machine {
    /// Each socket is a NUMA node. A core's second thread is numbered after all first ones, as Intel's are.
    pub fn new(sockets: usize, cores_each: usize, threads: usize) -> Self {
        // The commands that undo a change must work with any path.
        let folder = TempDir::with_prefix_in("it's a $root ", env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (cores, interrupts) = (sockets * cores_each, "  CPU0 CPU1\n".to_owned());
        let cpus = cores * threads;
        let machine = Self {
            folder,
            cpus,
            interrupts,
        };
        let set = |path: &str, value: &str| machine.set(&format!("{SYSTEM}/{path}"), value);
        set("cpu/online", &format!("0-{}", cpus - 1));
        set("node/online", &format!("0-{}", sockets - 1));
        for cpu in 0..cpus {
            let (core, topology) = (cpu % cores, format!("cpu/cpu{cpu}/topology"));
            let siblings = (0..threads).map(|thread| (core + thread * cores).to_string());
            let siblings = Vec::from_iter(siblings).join(",");
            set(&format!("{topology}/thread_siblings_list"), &siblings);
            let socket = (core / cores_each).to_string();
            set(&format!("{topology}/physical_package_id"), &socket);
        }
        for socket in 0..sockets {
            let firsts = (0..threads).map(|thread| socket * cores_each + thread * cores);
            let ranges = firsts.map(|first| format!("{first}-{}", first + cores_each - 1));
            let list = Vec::from_iter(ranges).join(",");
            set(&format!("node/node{socket}/cpulist"), &list);
        }
        machine.set("sys/class/net/lo/operstate", "unknown");
        machine
    }

    pub fn set_governors(&self, current: &str, offered: &str) {
        for cpu in 0..self.cpus {
            let policy = format!("{SYSTEM}/cpu/cpufreq/policy{cpu}");
            self.set(&format!("{policy}/scaling_governor"), current);
            self.set(&format!("{policy}/scaling_available_governors"), offered);
        }
    }

    pub fn set_clock(&self, current: &str, offered: &str) {
        self.set(CLOCK, current);
        self.set(&CLOCK.replace("current", "available"), offered);
    }

    /// A card with an interrupt for each of `names`, numbered from `first`, and one receiving queue.
    pub fn add_card(&mut self, card: &str, numa_node: i32, first: usize, names: &[String]) {
        let function = format!("sys/devices/pci0000:00/0000:00:{first}.0");
        self.set(&format!("{function}/irq"), "0");
        self.set(&format!("{function}/numa_node"), &numa_node.to_string());
        for (number, name) in (first..).zip(names) {
            self.set(&format!("{function}/msi_irqs/{number}"), "msix");
            let all = format!("0-{}", self.cpus - 1);
            self.set(&format!("proc/irq/{number}/smp_affinity_list"), &all);
            self.interrupts += &format!("{number:4}: 17 0 PCI-MSIX-0000:00:03.0 1-edge {name}\n");
        }
        self.set(
            "proc/interrupts",
            &format!("{} NMI: 0 0 Non-maskable", self.interrupts),
        );
        let interface = format!("sys/class/net/{card}");
        self.set(&format!("{interface}/operstate"), "up");
        self.set(&format!("{interface}/queues/rx-0/rps_cpus"), "00");
        self.set(&format!("{interface}/queues/tx-0/xps_cpus"), "00");
        let mut device = self.path(&function);
        if names[0].starts_with("virtio") {
            device.push("virtio2");
            fs::create_dir(&device).unwrap();
        }
        symlink(device, self.path(&format!("{interface}/device"))).unwrap();
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn set(&self, path: &str, value: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{value}\n")).unwrap();
    }

    pub fn get(&self, path: &str) -> String {
        let text = fs::read_to_string(self.path(path)).unwrap();
        text.trim().to_owned()
    }

    /// The CPUs of each interrupt, with spaces between.
    pub fn affinities(&self, numbers: impl IntoIterator<Item = usize>) -> String {
        let get = |number| self.get(&format!("proc/irq/{number}/smp_affinity_list"));
        Vec::from_iter(numbers.into_iter().map(get)).join(" ")
    }

    pub fn files(&self) -> BTreeMap<PathBuf, String> {
        fn walk(folder: &Path, files: &mut BTreeMap<PathBuf, String>) {
            for path in fs::read_dir(folder).unwrap().map(|one| one.unwrap().path()) {
                match path.is_dir() {
                    true => walk(&path, files),
                    false => drop(files.insert(path.clone(), fs::read_to_string(path).unwrap())),
                }
            }
        }
        let mut files = BTreeMap::new();
        walk(self.folder.path(), &mut files);
        files
    }

    pub fn try_tune(&self, flags: &[&str]) -> Output {
        let mut command = Command::new(BINARY);
        command.args(["tune", "--root"]).arg(self.folder.path());
        command.args(flags).output().unwrap()
    }

    #[track_caller]
    pub fn tune(&self, flags: &[&str]) -> String {
        let output = self.try_tune(flags);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// The name of an interrupt that is no queue's, and then `queues` made from `pattern`.
pub fn names(other: &str, pattern: &str, queues: usize) -> Vec<String> {
    let numbered = (0..queues).map(|queue| pattern.replace('#', &queue.to_string()));
    [other.to_owned()].into_iter().chain(numbered).collect()
}
