//! What `tune` says and does.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::process::Command;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::machines::{CLOCK, Machine, SYSTEM, names};

const APPLY: &[&str] = &["--apply"];
const NUMA_BALANCING: &str = "proc/sys/kernel/numa_balancing";

#[track_caller]
fn assert_says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "no {phrase:?} in:\n{output}");
    }
}

fn undo(output: &str) {
    let (_, script) = output.split_once("run as root:\n").expect(output);
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "{script}");
}

fn two_sockets() -> Machine {
    let mut machine = Machine::new(2, 6, 2);
    machine.add_card("eth0", 0, 40, &names("eth0", "eth0-TxRx-#", 4));
    machine.add_card("eth1", 1, 50, &names("eth1", "eth1-TxRx-#", 4));
    machine.set_governors("powersave", "performance powersave");
    machine.set_clock("hpet", "tsc hpet acpi_pm ");
    machine.set(NUMA_BALANCING, "1");
    machine
}

#[test]
fn four_cores_share_the_interrupts() {
    let mut machine = Machine::new(1, 4, 1);
    machine.add_card("eth0", -1, 30, &names("eth0", "eth0-TxRx-#", 6));
    machine.set(NUMA_BALANCING, "1");
    let output = machine.tune(APPLY);
    assert_says(
        &output,
        &[
            "1 socket, 1 NUMA node, 4 cores, 4 CPUs\neth0: 6 queues with interrupts\n",
            "Spread the interrupts of eth0 over CPUs 0-3",
            "IRQ 32 (eth0-TxRx-1): 0-3 -> 1",
            "with: dolerite serve --pin\n",
            "Changes made: 6 of 6",
        ],
    );
    assert_eq!(machine.affinities(30..37), "0-3 0 1 2 3 0 1");
}

#[test]
fn a_virtual_card_with_one_queue_has_its_packets_steered() {
    let mut machine = Machine::new(1, 4, 2);
    let interrupts = ["virtio2-config", "virtio2-input.0", "virtio2-output.0"];
    machine.add_card("ens3", -1, 37, &interrupts.map(str::to_owned));
    fs::remove_dir_all(machine.path(&format!("{SYSTEM}/node"))).unwrap();
    machine.set_clock("kvm-clock", "kvm-clock tsc acpi_pm");
    assert_says(
        &machine.tune(APPLY),
        &["ens3: 1 queue", "governor: not shown"],
    );
    let steering = "sys/class/net/ens3/queues/rx-0/rps_cpus";
    assert_eq!(machine.affinities(37..40), "0-7 0 0");
    assert_eq!(
        [steering, CLOCK].map(|path| machine.get(path)),
        ["ff", "kvm-clock"]
    );
    // The kernel pads a mask to the number of CPUs that there could be.
    machine.set(steering, "00000000,000000ff");
    assert_says(&machine.tune(APPLY), &["nothing to change"]);
}

#[test]
fn two_sockets_reserve_a_core_beside_each_card() {
    let machine = two_sockets();
    assert_says(
        &machine.tune(APPLY),
        &[
            "2 sockets, 2 NUMA nodes, 12 cores, 24 CPUs",
            "Reserve CPUs 6 for the interrupts of eth1",
            "They are on NUMA node 1, as the card is",
            "taskset -c 1-5,7-11,13-17,19-23 dolerite serve --pin --threads 9\n",
        ],
    );
    assert_eq!(machine.affinities(40..45), "0-23 0 0 0 0");
    assert_eq!(machine.affinities(50..55), "0-23 6 6 6 6");
    let governor = format!("{SYSTEM}/cpu/cpufreq/policy23/scaling_governor");
    let values = [&governor, CLOCK, NUMA_BALANCING].map(|path| machine.get(path));
    assert_eq!(values, ["performance", "tsc", "0"]);
}

#[test]
fn eight_sockets_pair_each_card_with_its_own() {
    let mut machine = Machine::new(8, 24, 2);
    let mellanox = names(
        "mlx5_async0@pci:0000:3b:00.0",
        "mlx5_comp#@pci:0000:3b:00.0",
        12,
    );
    machine.add_card("ens1", 2, 95, &mellanox);
    machine.add_card("ens2", 7, 200, &names("ens2", "ens2-TxRx-#", 2));
    machine.add_card("ens3", 7, 300, &names("ens3", "ens3-TxRx-#", 2));
    machine.add_card("ens4", 4, 400, &names("ens4", "ens4-TxRx-#", 2));
    machine.set("sys/class/net/ens4/operstate", "down");
    machine.set("proc/812/comm", "irqbalance");
    assert_says(
        &machine.tune(APPLY),
        &[
            "8 sockets, 8 NUMA nodes, 192 cores, 384 CPUs",
            "Stop irqbalance",
            "taskset -c 0-47,54-167,172-239,246-359,364-383 dolerite serve --pin --threads 167\n",
        ],
    );
    assert_eq!(
        machine.affinities(95..108),
        "0-383 48 49 50 51 52 53 48 49 50 51 52 53"
    );
    assert_eq!(
        machine.affinities([201, 202, 301, 302, 401]),
        "168 169 170 171 0-383"
    );
}

#[test]
fn only_apply_changes_anything_and_its_commands_undo_it() {
    let machine = two_sockets();
    let before = machine.files();
    assert_says(
        &machine.tune(&[]),
        &["from hpet to tsc", "Nothing was changed"],
    );
    assert_eq!(machine.files(), before);
    let output = machine.tune(APPLY);
    assert_ne!(machine.files(), before);
    assert_says(&machine.tune(APPLY), &["nothing to change"]);
    undo(&output);
    assert_eq!(machine.files(), before);
}

#[test]
fn what_the_kernel_does_not_offer_is_not_chosen() {
    let machine = Machine::new(1, 4, 1);
    machine.set_governors("schedutil", "schedutil powersave");
    machine.set_clock("hpet", "hpet acpi_pm");
    assert_says(
        &machine.tune(APPLY),
        &["schedutil", "hpet", "nothing to change"],
    );
}

#[test]
fn a_refused_change_is_named_and_the_rest_can_be_undone() {
    let machine = two_sockets();
    // Not even root can write to a sealed file.
    let mut sealed = File::from(memfd_create("irq", MemfdFlags::ALLOW_SEALING).unwrap());
    sealed.write_all(b"0-23").unwrap();
    fcntl_add_seals(&sealed, SealFlags::WRITE | SealFlags::SHRINK).unwrap();
    let descriptor = format!("/proc/{}/fd/{}", std::process::id(), sealed.as_raw_fd());
    let refusing = machine.path("proc/irq/42/smp_affinity_list");
    fs::remove_file(&refusing).unwrap();
    symlink(descriptor, &refusing).unwrap();
    let before = machine.files();
    let output = machine.try_tune(APPLY);
    assert!(!output.status.success());
    assert_says(
        &String::from_utf8_lossy(&output.stderr),
        &["irq/42/smp_affinity_list: "],
    );
    assert_eq!(machine.affinities([41, 43]), "0 0");
    undo(&String::from_utf8_lossy(&output.stdout));
    assert_eq!(machine.files(), before);
}

#[test]
fn a_tree_that_makes_no_sense_is_named() {
    let machine = Machine::new(1, 4, 1);
    let complaint = || {
        let output = machine.try_tune(&[]);
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    for (online, phrase) in [
        (
            "0-99999999999",
            "cpu/online: \"0-99999999999\" is not a list",
        ),
        ("3-1", "is not a list"),
        ("0-4", "cpu4/topology/thread_siblings_list: No such file"),
        ("", "lists no CPU"),
    ] {
        machine.set(&format!("{SYSTEM}/cpu/online"), online);
        assert_says(&complaint(), &[phrase]);
    }
}
