#![no_main]

dolerite_fuzz::target!(
    dolerite_cluster::fuzz::PEER,
    dolerite_node::checks::PEER,
    dolerite_store::checks::PEER
);
