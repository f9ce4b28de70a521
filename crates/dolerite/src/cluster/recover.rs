//! `dolerite cluster recover`, which works on a stopped node's folder.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::output::print;

pub fn run(data: &Path, shards: &[u32], accept_loss: bool) -> Result<()> {
    let (survivor, _lock) = dolerite_node::open_survivor(data)?;
    for log in survivor.log_summaries() {
        let whose = if survivor.is_sharded {
            format!("shard {}'s", log.shard)
        } else {
            "the".to_owned()
        };
        print(&format!(
            "Node {} has {whose} log up to term {}, entry {}, of which {} are known to be committed.",
            survivor.name, log.last_term, log.last_index, log.committed
        ));
    }
    print(
        "Acknowledged writes that had not reached it are lost if the cluster goes on from here, and writes that \
         were never acknowledged may appear.",
    );
    if !accept_loss {
        bail!(
            "nothing was changed; choose the survivor with the highest term, and then the highest \
             entry, and run this there with --accept-loss"
        );
    }
    ensure!(
        !survivor.is_sharded || !shards.is_empty(),
        "nothing was changed; name the shards that have lost their majority with --shard"
    );
    let shards = BTreeSet::from_iter(
        shards
            .iter()
            .copied()
            .chain((!survivor.is_sharded).then_some(0)),
    );
    let logs = survivor.log_summaries();
    if let Some(lacking) = shards
        .iter()
        .find(|&&shard| logs.iter().all(|one| one.shard != shard))
    {
        bail!("nothing was changed; this node has no copy of shard {lacking}");
    }
    shards
        .into_iter()
        .try_for_each(|shard| survivor.recover(shard))?;
    print(match survivor.is_sharded {
        true => {
            "It is now their only voter. Start the survivors, and remove the lost nodes with `dolerite cluster remove`."
        }
        false => {
            "It is now a cluster of its own. Start it, then let the others join with empty data folders."
        }
    });
    Ok(())
}
