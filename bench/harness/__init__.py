"""The program behind `bench/run`.

cli        options, and the loop over the chosen workloads
suites     what is measured, a module for each suite
bench      what a workload is given: options, servers, scratch space and the report
datasets   the states that runs start from
compare    alternates contenders and reports their medians
load       one timed run of a client against a server
in_process one timed run of a library, with no server
servers    Dolerite and PostgreSQL, started from a saved state
clusters   several of either on one machine
cgroups    limits on a process's CPU time or memory
usage      CPU time and memory, from /proc
process    pinned child processes that never outlive the benchmark
tools      builds and installs the programs
report     Markdown and JSON
charts     SVG, from the JSON
"""
