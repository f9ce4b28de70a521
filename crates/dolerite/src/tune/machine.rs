//! What `/sys` and `/proc` say about the machine. Only the CPUs must be there: virtual machines and
//! containers leave out much of the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use anyhow::{Context, Result, ensure};
use dolerite_platform::topology::{Core, Cpus};

/// Words that drivers use in the names of interrupts that carry no packets.
const NOT_QUEUES: [&str; 6] = ["async", "config", "ctrl", "mbx", "mgmnt", "misc"];

pub struct Machine {
    pub cores: Vec<Core>,
    pub cards: Vec<Card>,
    pub governors: Vec<Choice>,
    pub clock: Option<Choice>,
    pub numa_balancing: Option<Setting>,
    pub runs_irqbalance: bool,
}

/// A file that holds one value.
#[derive(Clone)]
pub struct Setting {
    pub path: PathBuf,
    pub value: String,
}

pub struct Choice {
    pub setting: Setting,
    offered: String,
}

/// A network interface that has hardware behind it and is not down.
pub struct Card {
    pub name: String,
    pub numa_node: Option<usize>,
    /// For each queue its interrupts, which are two if it has one for each direction.
    pub queues: Vec<Vec<Interrupt>>,
    /// For each receiving queue, the mask of the CPUs to which it passes packets on.
    pub steering: Vec<Setting>,
}

pub struct Interrupt {
    pub number: u32,
    pub name: String,
    pub cpus: Setting,
}

impl Machine {
    pub fn read(root: &Path) -> Result<Self> {
        let cores = Core::read_all(root)?;
        ensure!(!cores.is_empty(), "{} lists no CPU", root.display());
        let system = root.join("sys/devices/system");
        let mut governors = Vec::new();
        for policy in entries(&system.join("cpu/cpufreq"))? {
            let files = ["scaling_governor", "scaling_available_governors"];
            governors.extend(Choice::read(&policy, files));
        }
        let is_irqbalance = |process: &PathBuf| {
            Setting::read(process.join("comm")).is_some_and(|name| name.value == "irqbalance")
        };
        Ok(Self {
            cores,
            cards: read_cards(root)?,
            governors,
            clock: Choice::read(
                &system.join("clocksource/clocksource0"),
                ["current_clocksource", "available_clocksource"],
            ),
            numa_balancing: Setting::read(root.join("proc/sys/kernel/numa_balancing")),
            runs_irqbalance: entries(&root.join("proc"))?.iter().any(is_irqbalance),
        })
    }

    pub fn numa_nodes(&self) -> BTreeSet<usize> {
        self.cores.iter().map(|core| core.numa_node).collect()
    }
}

impl Setting {
    fn read(path: PathBuf) -> Option<Self> {
        let value = fs::read_to_string(&path).ok()?.trim().to_owned();
        Some(Self { path, value })
    }
}

impl Choice {
    fn read(folder: &Path, [current, offered]: [&str; 2]) -> Option<Self> {
        Some(Self {
            setting: Setting::read(folder.join(current))?,
            offered: Setting::read(folder.join(offered))?.value,
        })
    }

    pub fn offers(&self, value: &str) -> bool {
        self.offered.split_whitespace().any(|one| one == value)
    }
}

fn read_cards(root: &Path) -> Result<Vec<Card>> {
    // An interrupt is taken out when a card claims it, since the ports of one card may share theirs.
    let mut names = read_interrupt_names(root);
    let mut cards = Vec::new();
    for interface in entries(&root.join("sys/class/net"))? {
        let state = Setting::read(interface.join("operstate"));
        let Ok(device) = interface.join("device").canonicalize() else {
            continue;
        };
        if state.is_some_and(|state| state.value == "down") {
            continue;
        }
        // A virtio device is the child of the PCI function that has its interrupts.
        let mut candidates = device.ancestors().take(2);
        let function = candidates.find(|folder| folder.join("irq").exists());
        let function = function.unwrap_or(&device);
        let mut numbers: Vec<u32> = (entries(&function.join("msi_irqs"))?.iter())
            .filter_map(|path| file_name(path).parse().ok())
            .collect();
        if numbers.is_empty() {
            numbers.extend(read_number::<u32>(function.join("irq")).filter(|&line| line != 0));
        }
        let interrupt = |number| {
            let cpus = Setting::read(root.join(format!("proc/irq/{number}/smp_affinity_list")))?;
            let name = names.remove(&number)?;
            Some(Interrupt { number, name, cpus })
        };
        let name = file_name(&interface);
        let queues = entries(&interface.join("queues"))?.into_iter();
        cards.push(Card {
            numa_node: read_number(function.join("numa_node")),
            queues: into_queues(&name, numbers.into_iter().filter_map(interrupt).collect()),
            steering: (queues.filter_map(|queue| Setting::read(queue.join("rps_cpus")))).collect(),
            name,
        });
    }
    Ok(cards)
}

fn read_interrupt_names(root: &Path) -> BTreeMap<u32, String> {
    let table = fs::read_to_string(root.join("proc/interrupts")).unwrap_or_default();
    let named = |line: &str| {
        let (number, rest) = line.split_once(':')?;
        let name = rest.split_whitespace().last()?;
        Some((number.trim().parse().ok()?, name.to_owned()))
    };
    table.lines().filter_map(named).collect()
}

/// Drivers end a queue's name with its number: `eth0-TxRx-3`, `virtio2-input.3`, `mlx5_comp3@pci:…`. Where
/// none is named so, each interrupt counts as a queue.
fn into_queues(card: &str, interrupts: Vec<Interrupt>) -> Vec<Vec<Interrupt>> {
    let queue_of = |interrupt: &Interrupt| {
        let name = interrupt.name.split('@').next()?;
        let digits = name
            .rsplit(|letter: char| !letter.is_ascii_digit())
            .next()?;
        let is_queue = name != card && !NOT_QUEUES.iter().any(|word| name.contains(word));
        digits.parse::<u32>().ok().filter(|_| is_queue)
    };
    let are_numbered = interrupts.iter().any(|one| queue_of(one).is_some());
    let mut queues = BTreeMap::<u32, Vec<Interrupt>>::new();
    for interrupt in interrupts {
        if let Some(queue) = queue_of(&interrupt).or((!are_numbered).then_some(interrupt.number)) {
            queues.entry(queue).or_default().push(interrupt);
        }
    }
    queues.into_values().collect()
}

/// Also returns `None` for -1, which is how the kernel says that it does not know.
fn read_number<T: std::str::FromStr>(path: PathBuf) -> Option<T> {
    Setting::read(path)?.value.parse().ok()
}

/// Lists a folder in numeric order, with `2` before `10`. A missing folder counts as empty.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|all| all.map(|one| Ok(one?.path())).collect());
    let mut paths: Vec<PathBuf> = match listed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        listed => listed.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
    Ok(paths)
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Formats a count with its noun, as in "1 core" and "2 cores".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Machine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sockets: BTreeSet<i64> = self.cores.iter().map(|core| core.socket).collect();
        writeln!(
            formatter,
            "{}, {}, {}, {}",
            counted(sockets.len(), "socket"),
            counted(self.numa_nodes().len(), "NUMA node"),
            counted(self.cores.len(), "core"),
            counted(Cpus::of(&self.cores).0.len(), "CPU"),
        )?;
        for card in &self.cards {
            let queues = counted(card.queues.len(), "queue");
            let place = (card.numa_node).map(|node| format!(", on NUMA node {node}"));
            let (name, place) = (&card.name, place.unwrap_or_default());
            writeln!(formatter, "{name}: {queues} with interrupts{place}")?;
        }
        let values = |choices: &[Choice]| {
            let values = BTreeSet::from_iter(choices.iter().map(|one| one.setting.value.as_str()));
            match values.is_empty() {
                true => "not shown by this machine".to_owned(),
                false => Vec::from_iter(values).join(", "),
            }
        };
        writeln!(formatter, "CPU governor: {}", values(&self.governors))?;
        writeln!(formatter, "Clock source: {}", values(self.clock.as_slice()))
    }
}
