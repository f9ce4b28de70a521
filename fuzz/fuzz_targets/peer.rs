#![no_main]

dolerite_fuzz::target!(
    dolerite_cluster::checks::PEER,
    dolerite_node::checks::PEER,
    dolerite_store::checks::PEER
);
