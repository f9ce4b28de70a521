#![no_main]

dolerite_fuzz::target!(dolerite_store::fuzz::LOG);
