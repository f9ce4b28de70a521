#![no_main]

dolerite_fuzz::target!(
    dolerite_cluster::fuzz::PEER,
    dolerite_node::fuzz::PEER,
    dolerite_store::fuzz::PEER
);
