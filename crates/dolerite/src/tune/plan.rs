//! Decides what to change on a machine, and why, without doing any I/O.

use std::collections::BTreeMap;
use std::fmt;

use dolerite_platform::topology::{Core, Cpus};

use super::machine::{Card, Machine, Setting, counted};

/// A machine with more cores can spare some for interrupts alone.
const SMALL_MACHINE_CORES: usize = 8;
/// Of the cores beside a network card, at most one in this many is reserved for interrupts.
const CORES_PER_RESERVED: usize = 4;
/// On a large machine, one core in this many is left to the log, checkpoints and replication.
const CORES_PER_BACKGROUND: usize = 12;
/// Reading these takes a device access or a system call.
const SLOW_CLOCKS: [&str; 3] = ["acpi_pm", "hpet", "xen"];

pub struct Plan {
    steps: Vec<Step>,
}

pub struct Change {
    pub setting: Setting,
    pub new: String,
}

struct Step {
    action: String,
    reason: &'static str,
    details: Vec<String>,
    /// The list is empty if the step is left to the operator.
    changes: Vec<Change>,
}

impl Plan {
    pub fn new(machine: &Machine) -> Self {
        let is_large = machine.cores.len() > SMALL_MACHINE_CORES;
        let (mut steps, mut reserved) = (Vec::new(), Vec::new());
        for (numa_node, cards) in cards_by_numa_node(machine) {
            let is_near = |core: &&Core| core.numa_node == numa_node;
            let mut cores: Vec<&Core> = machine.cores.iter().filter(is_near).collect();
            if is_large {
                let queues = cards.iter().map(|card| card.queues.len()).sum();
                cores.truncate((cores.len() / CORES_PER_RESERVED).clamp(1, queues));
                reserved.extend(&cores);
            }
            // The next card goes on where the last one stopped.
            let mut next_cpus = cores.iter().map(|core| core.first_cpu()).cycle();
            for card in cards {
                steps.extend(place_interrupts(machine, card, &mut next_cpus, is_large));
                if !is_large {
                    steps.extend(steer_packets(card, &cores));
                }
            }
        }
        steps.extend(stop_irqbalance(machine));
        steps.extend(set_governors(machine));
        steps.extend(set_clock(machine));
        steps.extend(stop_numa_balancing(machine));
        steps.push(start_server(machine, &reserved, is_large));
        Self { steps }
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().flat_map(|step| &step.changes)
    }
}

impl Step {
    fn new(action: impl Into<String>, reason: &'static str) -> Self {
        Self {
            action: action.into(),
            reason,
            details: Vec::new(),
            changes: Vec::new(),
        }
    }

    fn set(&mut self, setting: &Setting, new: &str) {
        let (setting, new) = (setting.clone(), new.to_owned());
        self.changes.push(Change { setting, new });
    }

    fn if_it_changes_anything(self) -> Option<Self> {
        (!self.changes.is_empty()).then_some(self)
    }
}

/// Groups the cards that have interrupts by NUMA node. A card whose node is unknown, or has no cores, counts as on the
/// first.
fn cards_by_numa_node(machine: &Machine) -> BTreeMap<usize, Vec<&Card>> {
    let (known, mut cards) = (machine.numa_nodes(), BTreeMap::<_, Vec<_>>::new());
    for card in machine.cards.iter().filter(|card| !card.queues.is_empty()) {
        let node = card.numa_node.filter(|node| known.contains(node));
        let node = node.unwrap_or(machine.cores[0].numa_node);
        cards.entry(node).or_default().push(card);
    }
    cards
}

fn place_interrupts(
    machine: &Machine,
    card: &Card,
    next_cpus: &mut impl Iterator<Item = usize>,
    is_large: bool,
) -> Option<Step> {
    let placed: Vec<_> = card.queues.iter().zip(next_cpus).collect();
    let cpus: Cpus = placed.iter().map(|(_, cpu)| *cpu).collect();
    let name = &card.name;
    let mut step = match is_large {
        true => Step::new(
            format!("Reserve CPUs {cpus} for the interrupts of {name}"),
            "With cores to spare, packets then never interrupt a query or empty its caches.",
        ),
        false => Step::new(
            format!("Spread the interrupts of {name} over CPUs {cpus}"),
            "No core can be spared for them, and one that took them all would be the limit.",
        ),
    };
    let known = machine.numa_nodes();
    if let Some(node) = (card.numa_node).filter(|node| known.len() > 1 && known.contains(node)) {
        step.details.push(format!(
            "They are on NUMA node {node}, as the card is, so its packets are handled on its own socket."
        ));
    }
    for (interrupts, cpu) in placed {
        let new = cpu.to_string();
        for one in interrupts.iter().filter(|one| one.cpus.value != new) {
            let (number, name, old) = (one.number, &one.name, &one.cpus.value);
            (step.details).push(format!("IRQ {number} ({name}): {old} -> {new}"));
            step.set(&one.cpus, &new);
        }
    }
    step.if_it_changes_anything()
}

fn steer_packets(card: &Card, cores: &[&Core]) -> Option<Step> {
    if card.queues.len() >= cores.len() {
        return None;
    }
    let cpus = Cpus::of(cores.iter().copied());
    let mut step = Step::new(
        format!("Steer the packets of {} to CPUs {cpus}", card.name),
        "The card has fewer queues than there are cores, so the kernel has to share out the work (RPS).",
    );
    let new = mask(&cpus);
    let digits = |mask: &str| mask.trim_start_matches(['0', ',']).to_owned();
    for queue in &card.steering {
        if digits(&queue.value) != digits(&new) {
            step.set(queue, &new);
        }
    }
    step.if_it_changes_anything()
}

/// Formats a CPU mask as the kernel does: in hexadecimal, with a comma after each 32 CPUs.
fn mask(cpus: &Cpus) -> String {
    let mut words = vec![0_u32; cpus.0.last().map_or(0, |last| last / 32) + 1];
    for cpu in &cpus.0 {
        words[cpu / 32] |= 1 << (cpu % 32);
    }
    let words: Vec<_> = words.iter().rev().map(|one| format!("{one:08x}")).collect();
    words.join(",").trim_start_matches('0').to_owned()
}

fn stop_irqbalance(machine: &Machine) -> Option<Step> {
    let has_interrupts = machine.cards.iter().any(|card| !card.queues.is_empty());
    (machine.runs_irqbalance && has_interrupts).then(|| {
        Step::new(
            "Stop irqbalance yourself: systemctl stop irqbalance",
            "It is running, and would move the interrupts again within seconds.",
        )
    })
}

fn set_governors(machine: &Machine) -> Option<Step> {
    const FASTEST: &str = "performance";
    let mut step = Step::new(
        format!("Set the CPU governor to {FASTEST}"),
        "Others slow a core down between requests, and the next ones wait for it. This uses more power.",
    );
    for governor in &machine.governors {
        if governor.setting.value != FASTEST && governor.offers(FASTEST) {
            step.set(&governor.setting, FASTEST);
        }
    }
    step.details
        .push(counted(step.changes.len(), "group") + " of CPUs");
    step.if_it_changes_anything()
}

/// The kernel offers the TSC only while it trusts it.
fn set_clock(machine: &Machine) -> Option<Step> {
    let clock = machine.clock.as_ref()?;
    let old = clock.setting.value.as_str();
    let mut step = Step::new(
        format!("Change the clock source from {old} to tsc"),
        "Commits, timeouts and the scheduler read the clock, and the TSC is read in one instruction.",
    );
    step.set(&clock.setting, "tsc");
    (SLOW_CLOCKS.contains(&old) && clock.offers("tsc")).then_some(step)
}

fn stop_numa_balancing(machine: &Machine) -> Option<Step> {
    let setting = machine.numa_balancing.as_ref()?;
    let mut step = Step::new(
        "Turn automatic NUMA balancing off",
        "It makes threads fault to learn where their memory belongs. Pinned loops have theirs close already.",
    );
    step.set(setting, "0");
    (machine.numa_nodes().len() > 1 && setting.value != "0").then_some(step)
}

fn start_server(machine: &Machine, reserved: &[&Core], is_large: bool) -> Step {
    let free = machine.cores.iter().filter(|core| !reserved.contains(core));
    let free: Vec<&Core> = free.collect();
    let background = (free.len() / CORES_PER_BACKGROUND).max(1);
    if !is_large || free.len() <= background {
        return Step::new(
            "Start the server with: dolerite serve --pin",
            "Each event loop then keeps one physical core and its caches.",
        );
    }
    let threads = free.len() - background;
    let confined = match reserved.is_empty() {
        true => String::new(),
        false => format!("taskset -c {} ", Cpus::of(free)),
    };
    let mut step = Step::new(
        format!("Start the server with: {confined}dolerite serve --pin --threads {threads}"),
        "Each event loop then keeps one physical core and its caches, and memory on its own NUMA node.",
    );
    let left = counted(background, "core");
    (step.details).push(format!(
        "That leaves {left} to the log, checkpoints and replication."
    ));
    step
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, step) in (1..).zip(&self.steps) {
            writeln!(formatter, "{number}. {}\n   {}", step.action, step.reason)?;
            for detail in &step.details {
                writeln!(formatter, "   {detail}")?;
            }
        }
        Ok(())
    }
}
