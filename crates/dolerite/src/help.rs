//! What `--help` says after the flags.

pub const MAIN: &str = "\
Getting started:
  dolerite serve                        serve ./dolerite-data, and print how to connect
  psql postgres://127.0.0.1:5433/app    run SQL, or open http://127.0.0.1:8433 in a browser
  dolerite import shop shop.db          bring in a SQLite file
  dolerite help serve                   the flags of a command, with examples

Exit status:
  0  done; a server also ends so on SIGTERM
  1  failed, or found something wrong
  2  a mistake in the flags, the environment or the --config file; nothing was done
  3  no reply from the server
  4  the server refused the login, or the user lacks the right";

pub const SERVE: &str = "\
A flag overrides its environment variable, which overrides --config.
A SIZE is like 512MiB or 2GB, and a TIME like 250ms, 30s or 1h.

Examples:
  # For this machine only, with no login
  dolerite serve

  # For other machines too, with a login, TLS and a continuous backup
  DOLERITE_ADMIN_PASSWORD=… dolerite serve --data /var/lib/dolerite \\
      --pg 0.0.0.0:5433 --http 0.0.0.0:8433 --tls-cert cert.pem --tls-key key.pem \\
      --backup s3://bucket/dolerite

  # One of the three nodes of a new cluster
  DOLERITE_CLUSTER_SECRET=… dolerite serve --node a --peer 10.0.0.1:7433 \\
      --join 10.0.0.1:7433,10.0.0.2:7433,10.0.0.3:7433

  # On a restored folder, going on with the backup of a server that is gone for good
  dolerite serve --data ./restored --backup s3://bucket/dolerite --backup-take-over

  # With the flags in a file, in lines such as: page-memory = \"2GiB\"
  dolerite serve --config /etc/dolerite.toml";

pub const IMPORT: &str = "\
Examples:
  dolerite import shop shop.db
  DOLERITE_PASSWORD=… dolerite import shop shop.db --replace --server https://db.example.com:8433";

pub const EXPORT: &str = "\
Examples:
  dolerite export shop shop.db
  dolerite export shop shop.db --force    # over a file that is there";

pub const STATUS: &str = "\
It exits with 1 if a shard has no leader or has a fault, and with 3 if there is no reply.

Examples:
  dolerite status
  dolerite status --json | jq .database_count";

pub const VERIFY: &str = "\
Examples:
  dolerite verify                                  # the running server
  dolerite verify --repair                         # and repair damaged pages from a replica or the backup
  dolerite verify --backup s3://bucket/dolerite    # that a backup can be restored";

pub const CLUSTER: &str = "\
Examples:
  dolerite cluster list
  dolerite cluster handover b    # before work on the leader's machine
  dolerite cluster remove c";

pub const BACKUPS: &str = "\
Any moment from FROM to TO can be given to `dolerite restore --time`. It exits with 1 if there is none.

Examples:
  dolerite backups --from s3://bucket/dolerite
  dolerite backups --from file:///mnt/backup --backup-key-file backup.key --json";

pub const RESTORE: &str = "\
Examples:
  dolerite restore --from s3://bucket/dolerite --data ./restored
  dolerite restore --from file:///mnt/backup --data ./restored --time '2026-03-01 14:30:00'
  dolerite serve --data ./restored";

pub const RECOVER: &str = "\
Restoring a backup may lose less. Copy the data folder first if its log may still be of use.

Examples:
  dolerite recover --data ./dolerite-data                  # say what would be lost
  dolerite recover --data ./dolerite-data --accept-loss";

pub const TUNE: &str = "\
Examples:
  dolerite tune                 # print a plan with reasons, and change nothing
  sudo dolerite tune --apply";

pub const COMPLETIONS: &str = "\
Examples:
  dolerite completions bash > ~/.local/share/bash-completion/completions/dolerite
  dolerite completions zsh > ~/.zfunc/_dolerite    # a folder in $fpath
  dolerite completions fish > ~/.config/fish/completions/dolerite.fish";
