#![no_main]

dolerite_fuzz::target!(
    dolerite_sql::fuzz::SQL,
    dolerite_wire::fuzz::SQL,
    dolerite_node::fuzz::SQL
);
