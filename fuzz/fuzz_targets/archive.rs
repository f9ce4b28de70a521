#![no_main]

dolerite_fuzz::target!(dolerite_archive::fuzz::ARCHIVE);
