# Three nodes on one machine. Untested: no container engine has run this. docs/testing.md says what was checked.
#
#   export DOLERITE_ADMIN_PASSWORD='…' DOLERITE_CLUSTER_SECRET='…'
#   docker compose --file packaging/compose.yaml up --wait
name: dolerite

x-node: &node
  build: ..
  restart: unless-stopped
  # A stop hands leadership over and writes a checkpoint.
  stop_grace_period: 1m
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    DOLERITE_ADMIN_PASSWORD: ${DOLERITE_ADMIN_PASSWORD:?choose a password for the user admin}
    DOLERITE_CLUSTER_SECRET: ${DOLERITE_CLUSTER_SECRET:?make one with openssl rand -hex 32}
    DOLERITE_PEER: 0.0.0.0:7433
    DOLERITE_JOIN: a:7433,b:7433,c:7433

services:
  a:
    <<: *node
    command: serve --node a --advertise a:7433
    volumes: ["data-a:/var/lib/dolerite"]
    ports: ["127.0.0.1:5433:5433", "127.0.0.1:8433:8433", "127.0.0.1:6380:6380", "127.0.0.1:8888:8888"]
  b:
    <<: *node
    command: serve --node b --advertise b:7433
    volumes: ["data-b:/var/lib/dolerite"]
    ports: ["127.0.0.1:5434:5433", "127.0.0.1:8434:8433", "127.0.0.1:6381:6380", "127.0.0.1:8889:8888"]
  c:
    <<: *node
    command: serve --node c --advertise c:7433
    volumes: ["data-c:/var/lib/dolerite"]
    ports: ["127.0.0.1:5435:5433", "127.0.0.1:8435:8433", "127.0.0.1:6382:6380", "127.0.0.1:8890:8888"]

volumes:
  data-a:
  data-b:
  data-c:
