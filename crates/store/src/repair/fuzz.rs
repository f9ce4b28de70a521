//! What must hold whatever a file of page hashes, or another node's answer, says.

use std::fs;
use std::sync::Arc;

use dolerite_fuzzkit::{Check, items, list};

use super::{RepairReply, RepairRequest, RepairSource, repair};
use crate::disk::OsDisk;
use crate::folder::Folder;
use crate::fuzz::{PAGE, SCRATCH, state_of};
use crate::page_hashes::{PageHashes, hashes_name};
use crate::state::page_hash;
use crate::{Database, Shard};

static PAGES: [[u8; 512]; 70] = [PAGE; _];
const FILE: u64 = 5;

pub(crate) const HASHES: Check = Check {
    holds: hashes,
    seeds: || {
        SCRATCH.with(|(_, scratch)| {
            let folder = Folder::new(Arc::new(OsDisk), scratch.path());
            load(&folder).save(&folder).unwrap();
            vec![fs::read(folder.path_of(&hashes_name(FILE.into()))).unwrap()]
        })
    },
};

fn load(folder: &Folder) -> PageHashes {
    let (base, hashes) = (folder.create("base").unwrap(), PageHashes::new(FILE.into()));
    base.write_at(PAGES.as_flattened(), 0).unwrap();
    hashes.load(folder, &base, &state_of(1, &PAGES), |_| None);
    hashes
}

/// Over a good base file, the right hashes are loaded.
fn hashes(input: &[u8]) -> bool {
    SCRATCH.with(|(_, scratch)| {
        let folder = Folder::new(Arc::new(OsDisk), scratch.path());
        fs::write(folder.path_of(&hashes_name(FILE.into())), input).unwrap();
        let hashes = load(&folder);
        assert!(hashes.are_known());
        assert!((1..=PAGES.len() as u32).all(|page| hashes.get(page) == page_hash(page, &PAGE)));
        !hashes.has_unsaved()
    })
}

pub(crate) const REPLIES: Check = Check {
    holds: replies,
    seeds: || vec![list([[&[2][..], &PAGE].concat(), vec![1, 9]])],
};

/// Answers with pages that each follow their number.
struct Forger<'a>(&'a [u8]);

impl RepairSource for Forger<'_> {
    fn name(&self) -> String {
        String::new()
    }

    fn fetch(&mut self, _: &Arc<Database>, _: &RepairRequest) -> Result<RepairReply, String> {
        let pages = items(self.0).filter_map(<[u8]>::split_first);
        Ok(RepairReply {
            pages: pages
                .map(|(&number, page)| (number.into(), page.to_vec().into()))
                .collect(),
            ..RepairReply::default()
        })
    }
}

/// Nothing but the true page takes a damaged one's place.
fn replies(input: &[u8]) -> bool {
    SCRATCH.with(|(shard, _)| {
        let database = shard.database("repaired").unwrap_or_else(|| create(shard));
        let file = database.progress().file;
        let handle = file.open().unwrap();
        handle.write_at(b"rot", 600).unwrap();
        file.mark_damaged([2]);
        repair(shard, false, || vec![Box::new(Forger(input))]);

        let (bytes, is_repaired) = (handle.read_all().unwrap(), !shard.repairs().has_damage());
        assert_eq!(bytes == PAGES[..3].as_flattened(), is_repaired);
        assert!(bytes.len() == 3 * 512 && bytes[..512] == PAGE && bytes[1024..] == PAGE);
        is_repaired
    })
}

fn create(shard: &Shard) -> Arc<Database> {
    let staged = shard.stage().unwrap();
    staged
        .file()
        .write_at(PAGES[..3].as_flattened(), 0)
        .unwrap();
    shard
        .create_database("repaired", Some(staged.seal(512).unwrap()))
        .unwrap();
    shard.flush();
    shard.database("repaired").unwrap()
}
