#![no_main]

dolerite_fuzz::target!(dolerite_wire::checks::SQL, dolerite_node::fuzz::SQL);
