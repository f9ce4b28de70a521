//! Shows the files of all shards in the data folder's `databases/` while the node is stopped.

use std::collections::BTreeSet;
use std::{fs, io};

use crate::base_file::home_name;
use crate::folder::{Folder, failed};
use crate::{Error, Result, Shard};

impl Shard {
    /// Gives each database that a closed shard owns a second name, in the data folder's `databases/`.
    pub fn link_databases(&self) -> Result<()> {
        let links = self.shared.data.child("databases")?;
        for database in self
            .databases()
            .iter()
            .filter(|one| one.check_ownership().is_ok())
        {
            let name = home_name(database.name());
            let link = links.path_of(&name);
            match fs::hard_link(self.shared.databases.path_of(&name), &link) {
                // Most likely a shard that lags has not heard of a move or a drop.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    let own = self.shared.databases.path_of(&name);
                    tracing::warn!(
                        "{} is another file; this database's is {}",
                        link.display(),
                        own.display()
                    );
                }
                linked => linked.map_err(failed("link", &link))?,
            }
        }
        links.sync()
    }

    /// Undoes [`Shard::link_databases`]. `first` is shard 0. Call it before any shard starts.
    pub fn unlink_databases(&self, first: &Self) -> Result<()> {
        let (own, links) = (&self.shared.databases, &first.shared.databases);
        // Copying the data folder may have made two files of one. SQLite's header counts the changes.
        let likeness = |folder: &Folder, name| {
            let (file, mut header) = (folder.open(name)?, [0; 100]);
            file.read_at(&mut header, 0)?;
            Ok::<_, Error>((file.size()?, header))
        };
        let firsts = BTreeSet::from_iter(
            first
                .databases()
                .iter()
                .map(|database| home_name(database.name())),
        );
        let (names, mut has_removed) = (own.list()?, false);
        for name in names.iter().filter(|name| !firsts.contains(*name)) {
            if links.contains(name)? && likeness(links, name)? == likeness(own, name)? {
                links.remove(name)?;
                has_removed = true;
            }
        }
        if has_removed { links.sync() } else { Ok(()) }
    }
}
