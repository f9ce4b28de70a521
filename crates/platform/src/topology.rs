//! The machine's physical cores, as Linux describes them under `/sys`.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs, io};

/// The most CPUs that Linux supports.
const MAX_CPUS: usize = 8192;

/// A set of CPU numbers. It is parsed and printed in the notation of the kernel and `taskset`: `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cpus(pub BTreeSet<usize>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Core {
    /// The core's hardware threads, of which there is at least one.
    pub cpus: Cpus,
    pub socket: i64,
    pub numa_node: usize,
}

impl Core {
    /// Reads the cores that are online, in the order of their NUMA nodes. `root` is the folder that holds `sys`.
    pub fn read_all(root: &Path) -> io::Result<Vec<Self>> {
        let system = root.join("sys/devices/system");
        let online: Cpus = read(&system.join("cpu/online"))?;
        let numa_nodes = read_numa_nodes(&system.join("node"))?;
        let mut cores = Vec::<Self>::new();
        for &cpu in &online.0 {
            if cores.iter().any(|core| core.cpus.0.contains(&cpu)) {
                continue;
            }
            let folder = system.join(format!("cpu/cpu{cpu}/topology"));
            let siblings: Cpus = read(&folder.join("thread_siblings_list"))?;
            let numa_node = numa_nodes.iter().find(|(_, cpus)| cpus.0.contains(&cpu));
            cores.push(Self {
                cpus: (&siblings.0 & &online.0).into_iter().chain([cpu]).collect(),
                socket: read(&folder.join("physical_package_id"))?,
                numa_node: numa_node.map_or(0, |(number, _)| *number),
            });
        }
        cores.sort_by_key(|core| core.numa_node);
        Ok(cores)
    }

    pub fn first_cpu(&self) -> usize {
        *self.cpus.0.first().expect("a core has a CPU")
    }
}

/// A kernel that was built without NUMA support lists no nodes.
fn read_numa_nodes(folder: &Path) -> io::Result<Vec<(usize, Cpus)>> {
    let numbers: Cpus = match read(&folder.join("online")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Cpus::default(),
        listed => listed?,
    };
    let cpus_of = |number| Ok((number, read(&folder.join(format!("node{number}/cpulist")))?));
    numbers.0.into_iter().map(cpus_of).collect()
}

fn read<T: FromStr<Err: fmt::Display>>(path: &Path) -> io::Result<T> {
    let failed = |kind, error: &dyn fmt::Display| {
        io::Error::new(kind, format!("cannot read {}: {error}", path.display()))
    };
    let text = fs::read_to_string(path).map_err(|error| failed(error.kind(), &error))?;
    let parsed = text.trim().parse();
    parsed.map_err(|error| failed(io::ErrorKind::InvalidData, &error))
}

impl Cpus {
    pub fn of<'a>(cores: impl IntoIterator<Item = &'a Core>) -> Self {
        let cpus = cores.into_iter().flat_map(|core| &core.cpus.0);
        cpus.copied().collect()
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cpu = |word: &str| word.parse().ok().filter(|&cpu: &usize| cpu < MAX_CPUS);
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(cpu(first)?..=cpu(last)?).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.split_terminator(',').map(range).collect();
        let ranges = ranges.ok_or_else(|| format!("{text:?} is not a list such as 0-3,8"))?;
        Ok(ranges.into_iter().flatten().collect())
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus = Vec::from_iter(self.0.iter().copied());
        let runs = cpus.chunk_by(|one, next| one + 1 == *next);
        let items = runs.map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        formatter.write_str(&items.collect::<Vec<_>>().join(","))
    }
}
