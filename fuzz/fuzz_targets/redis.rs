#![no_main]

dolerite_fuzz::target!(dolerite_wire::fuzz::REDIS);
