//! Properties that must hold whatever an archive's objects contain, as tests and as targets for `fuzz/`.
//!
//! Checksums would reject nearly every input, so the properties recompute them.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_fuzzkit::{Check, items, list, random_of, seeds};
use dolerite_store::disk::OsDisk;
use dolerite_store::history::{ChangedPages, FileCopy};
use dolerite_store::{Options, Shard, State};
use tempfile::TempDir;

use crate::bucket::key::{Key, PLAIN_BLOCK, STORED_BLOCK, stored_range, stored_size};
use crate::format::{
    BaseBackupName, Compressor, Frame, LOG_LEVEL, Listing, MANIFEST_MAGIC, MANIFESTS, Manifest,
    Origin, PACKS, SEGMENT_MAGIC, SegmentHeader, Timeline, Uncopied, checksum, pack_name, seal,
};
use crate::segments::{Cursor, SegmentCache, SegmentReader};
use crate::{Bucket, Location, Time, catalog, pages};

dolerite_fuzzkit::checks! {
    ARCHIVE {
        segments = SEGMENTS, 3000;
        base_backups = BASE_BACKUPS, 500;
        names_and_times = NAMES, 5000;
        key_files = KEY_FILES, 3000;
        encrypted_objects = ENCRYPTED, 500;
    }
}

const PAGES: [[u8; 512]; 2] = [[1; _], [2; _]];

struct Scratch {
    bucket: Bucket,
    shard: Shard,
    /// The frames of the only pack, which holds [`PAGES`].
    frames: [Frame; 2],
    folder: TempDir,
}

thread_local! {
    static SCRATCH: Scratch = Scratch::new();
}

impl Scratch {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        for name in [PACKS, MANIFESTS] {
            std::fs::create_dir(folder.path().join(name)).unwrap();
        }
        let mut pack = Vec::new();
        let frames = PAGES.map(|page| {
            let (offset, bytes) = (pack.len() as u32, compressed(&page));
            pack.extend(&bytes);
            Frame {
                pack: 0,
                offset,
                size: bytes.len() as u32,
                raw_size: page.len() as u32,
                checksum: checksum(&bytes),
            }
        });
        std::fs::write(folder.path().join(pack_name(0, 0)), pack).unwrap();
        let location = Location {
            url: format!("file://{}", folder.path().display()),
            ..Location::default()
        };
        Self {
            bucket: Bucket::open(&location).unwrap(),
            shard: Shard::open(Arc::new(OsDisk), folder.path(), 0, Options::default()).unwrap(),
            frames,
            folder,
        }
    }
}

fn compressed(bytes: &[u8]) -> Vec<u8> {
    Compressor::default().compress(bytes, LOG_LEVEL).to_vec()
}

fn manifest() -> Manifest {
    let listing = Listing {
        id: 1_u64.into(),
        name: "app".to_owned(),
        state: State {
            page_size: 512,
            page_count: 2,
            ..State::default()
        },
        consistent_at_commit: 0_u64.into(),
        frames: SCRATCH.with(|scratch| scratch.frames.to_vec()),
    };
    Manifest {
        name: BaseBackupName {
            timeline: 1,
            time: Time(0),
            first_segment: 0,
            id: 0,
        },
        archive: 1,
        timeline: Timeline {
            number: 1,
            first_segment: 0,
            began: Time(0),
            begun_at_index: 0_u64.into(),
            origin: Origin::New,
        },
        first_index: 1_u64.into(),
        consistent_at: 0_u64.into(),
        databases: vec![listing],
        uncopied: vec![Uncopied {
            id: 2_u64.into(),
            name: "rotten".to_owned(),
            commit: 3_u64.into(),
            problem: "it is damaged".to_owned(),
        }],
        is_checked: true,
    }
}

/// Changes one bit, or cuts the object short.
fn damage(object: &mut Vec<u8>) {
    let mut random = random_of(object);
    let at = random.usize(..object.len());
    if random.bool() {
        object[at] ^= 1 << random.u8(..8)
    } else {
        object.truncate(at)
    }
}

/// An input is a list of headers, each followed by its entries.
const SEGMENTS: Check = Check {
    holds: chain,
    seeds: || {
        let segment = |number, first_index: u64| {
            let entries = b"\x05\0\0\0first\0\0\0\0".to_vec();
            let header = SegmentHeader {
                archive: 1,
                owner: 2,
                number,
                timeline: manifest().timeline,
                first_index: first_index.into(),
                next_index: (first_index + 2).into(),
                last_change: None,
                arriving_files: vec![3_u64.into()],
                is_closing: false,
                raw_size: entries.len() as u32,
                checksum: 0,
            };
            [postcard::to_stdvec(&header).unwrap(), entries]
        };
        vec![list([segment(0, 1), segment(1, 2), segment(2, 4)].concat())]
    },
};

impl SegmentCache for Vec<Vec<u8>> {
    fn contains(&self, _: u64) -> bool {
        true
    }

    fn get(&self, number: u64) -> Option<Bytes> {
        Some(self[number as usize].clone().into())
    }

    fn insert(&self, _: u64, _: &Bytes) {}
}

/// Entries come once each and in order, and damage to a segment that is read is always noticed.
fn chain(input: &[u8]) -> bool {
    let (mut items, mut objects) = (items(input), Vec::new());
    while let Some((header, entries)) = items.next().zip(items.next()) {
        let Ok(mut header) = postcard::from_bytes::<SegmentHeader>(header) else {
            return false;
        };
        let frame = compressed(entries);
        header.checksum = checksum(&frame);
        objects.push([seal(SEGMENT_MAGIC, &header), frame].concat());
    }
    if objects.is_empty() || !is_read_to_the_end(&objects) {
        return false;
    }
    let which = random_of(input).usize(..objects.len());
    damage(&mut objects[which]);
    assert!(!is_read_to_the_end(&objects));
    true
}

fn is_read_to_the_end(objects: &Vec<Vec<u8>>) -> bool {
    let segments = SegmentReader {
        bucket: &SCRATCH.with(|scratch| scratch.bucket.clone()),
        manifest: &manifest(),
        last: Some(objects.len() as u64 - 1),
        read_ahead: 1,
        cache: objects,
    };
    let (segment, index, mut expected) = (0, 1_u64.into(), 1_u64..);
    let read = segments.read(&mut Cursor { segment, index }, |entry| {
        assert_eq!(Some(u64::from(entry.index)), expected.next());
        Ok(ControlFlow::Continue(()))
    });
    read.is_ok_and(|flow| flow.is_continue())
}

const BASE_BACKUPS: Check = Check {
    holds: base_backup,
    seeds: || vec![postcard::to_stdvec(&manifest()).unwrap()],
};

/// A manifest that is accepted names files that a shard can hold, made of nothing but the pack's pages.
fn base_backup(input: &[u8]) -> bool {
    let Some(given) = Manifest::decode(2, input).or_else(|| Manifest::decode(1, input)) else {
        return false;
    };
    SCRATCH.with(|scratch| {
        let (bucket, name) = (&scratch.bucket, manifest().name);
        let read = |object: &[u8]| {
            std::fs::write(scratch.folder.path().join(name.object()), object).unwrap();
            catalog::manifest(bucket, &name)
        };
        let mut object = seal(MANIFEST_MAGIC, &given);
        let Ok(Manifest { databases, .. }) = read(&object) else {
            return false;
        };
        damage(&mut object);
        assert!(read(&object).is_err());
        let listings = Vec::from_iter(&databases);
        let taken = pages::download(bucket, 0, &listings, 1, &|piece| {
            assert!(PAGES.iter().any(|page| page == piece.bytes));
            let Listing { id, state, .. } = listings[piece.database];
            let copy = FileCopy::sparse(&scratch.shard, state, *id, &mut ChangedPages::default())?;
            Ok(copy.fill(piece.bytes, piece.offset)?)
        });
        for Listing { name, state, .. } in &databases {
            dolerite_store::check_name(name).unwrap();
            assert!(state.page_count == 0 || (512..=65_536).contains(&state.page_size));
        }
        taken.is_ok()
    })
}

const KEY: &str = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1eff";

const KEY_FILES: Check = Check {
    holds: key_file,
    seeds: || seeds([KEY, "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHv8=\r\n"]),
};

/// A key that is text is the same key with a line's end after it.
fn key_file(input: &[u8]) -> bool {
    let Some(key) = Key::parse(input) else {
        return false;
    };
    if input.is_ascii() {
        let again = Key::parse(&[input, b"\r\n"].concat()).unwrap();
        let read = again.decrypt("name", &key.encrypt("name", input), None);
        assert_eq!(read.as_deref(), Ok(input));
    }
    true
}

const ENCRYPTED: Check = Check {
    holds: encrypted,
    seeds: || seeds([&b"DOLERENC\x02\0\0\0"[..], &[7; 64]].map(|start| [start, &[1; 64]].concat())),
};

/// Any range of an object reads back, but not under another name, nor once it is altered, cut or reordered.
fn encrypted(input: &[u8]) -> bool {
    let (key, mut random) = (Key::parse(KEY.as_bytes()).unwrap(), random_of(input));
    assert!(key.decrypt("name", input, None).is_err());
    let size = random.usize(..4) * PLAIN_BLOCK + [0, input.len()][random.usize(..2)];
    let contents = Vec::from_iter(input.iter().chain(&[0]).cycle().take(size).copied());
    let mut stored = key.encrypt("name", &contents);
    assert_eq!(stored.len() as u64, stored_size(size as u64));
    assert_ne!(stored, key.encrypt("name", &contents));
    assert!(key.decrypt("name", &stored, None).unwrap() == contents);
    assert!(key.decrypt("other", &stored, None).is_err());
    if size > 0 {
        let start = random.usize(..size);
        let range = start as u64..(start + random.usize(1..2 * PLAIN_BLOCK)) as u64;
        let blocks = stored_range(&range);
        let blocks = &stored[blocks.start as usize..stored.len().min(blocks.end as usize)];
        let read = key.decrypt("name", blocks, Some(&range)).unwrap();
        assert!(read == contents[start..size.min(range.end as usize)]);
    }
    if stored.len() > STORED_BLOCK {
        let (first, rest) = stored.split_at(STORED_BLOCK);
        for wrong in [first, rest, &[rest, first].concat()] {
            assert!(key.decrypt("name", wrong, None).is_err());
        }
    }
    damage(&mut stored);
    assert!(key.decrypt("name", &stored, None).is_err());
    true
}

const NAMES: Check = Check {
    holds: names,
    seeds: || seeds([&manifest().name.object(), "2026-03-01 14:30:00.25 -0500"]),
};

/// A name or a time that is read is written so that it is read the same again.
fn names(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let name = BaseBackupName::parse(&text);
    assert_eq!(
        name.and_then(|it| BaseBackupName::parse(&it.object())),
        name
    );
    let time = text.parse::<Time>().ok();
    assert_eq!(time.and_then(|time| time.to_string().parse().ok()), time);
    name.is_some() || time.is_some()
}

#[test]
fn a_manifest_that_no_server_would_write_is_refused() {
    let edits: [fn(&mut Listing); 4] = [
        |listing| listing.name = "../outside".to_owned(),
        |listing| listing.state.page_size = 0,
        |listing| listing.frames[0].offset = u32::MAX,
        |listing| listing.frames[0].raw_size = u32::MAX,
    ];
    for edit in edits {
        let mut manifest = manifest();
        edit(&mut manifest.databases[0]);
        assert!(!BASE_BACKUPS.run(&postcard::to_stdvec(&manifest).unwrap()));
    }
}

#[test]
fn pages_that_are_intact_in_the_store_must_still_add_up() {
    let seed = (SEGMENTS.seeds)().remove(0);
    let mut header: SegmentHeader = postcard::from_bytes(items(&seed).next().unwrap()).unwrap();
    let frame = compressed(&[]);
    (header.next_index, header.raw_size, header.checksum) = (1_u64.into(), 0, checksum(&frame));
    SCRATCH.with(|scratch| {
        let object = [seal(SEGMENT_MAGIC, &header), frame].concat().into();
        let (bucket, name) = (&scratch.bucket, crate::format::segment_name(0));
        bucket.put_unique(&name, object).wait().unwrap();
        let file = scratch.shard.stage().unwrap();
        file.file().write_at(PAGES.as_flattened(), 0).unwrap();
        let mut manifest = manifest();
        manifest.databases[0].state = file.seal(512).unwrap().state();
        let damaged = |manifest: &Manifest| {
            let found = crate::check::read_back(bucket, manifest, &scratch.shard, &|| Ok(()));
            Vec::from_iter(found.unwrap().into_iter().map(|one| one.name))
        };
        assert!(damaged(&manifest).is_empty());
        manifest.databases[0].frames.reverse();
        assert_eq!(damaged(&manifest), ["app"]);
    });
}

#[test]
fn a_manifest_without_room_to_count_is_refused() {
    let edits: [fn(&mut Manifest); 5] = [
        |manifest| manifest.first_index = 0_u64.into(),
        |manifest| manifest.first_index = u64::MAX.into(),
        |manifest| manifest.consistent_at = u64::MAX.into(),
        |manifest| manifest.timeline.number = u64::MAX,
        |manifest| manifest.databases[0].state.commit = u64::MAX.into(),
    ];
    for (at, edit) in edits.iter().enumerate() {
        let mut manifest = manifest();
        edit(&mut manifest);
        assert!(
            !BASE_BACKUPS.run(&postcard::to_stdvec(&manifest).unwrap()),
            "edit {at}"
        );
    }
}

#[test]
fn a_segment_without_room_to_count_is_refused() {
    let seed = (SEGMENTS.seeds)().remove(0);
    let opens = |edit: fn(&mut SegmentHeader)| {
        let mut header = postcard::from_bytes(items(&seed).next().unwrap()).unwrap();
        edit(&mut header);
        let object = seal(SEGMENT_MAGIC, &header);
        SCRATCH
            .with(|scratch| catalog::open_segment(&scratch.bucket, header.number, &object).is_ok())
    };
    assert!(opens(|_| {}));
    assert!(!opens(|header| header.next_index = 0_u64.into()));
    assert!(!opens(|header| header.next_index = u64::MAX.into()));
    assert!(!opens(|header| header.number = u64::MAX));
    assert!(!opens(|header| header.timeline.number = u64::MAX));
}

#[test]
fn a_timeline_that_comes_before_itself_is_refused() {
    let seed = (SEGMENTS.seeds)().remove(0);
    let header: SegmentHeader = postcard::from_bytes(items(&seed).next().unwrap()).unwrap();
    SCRATCH.with(|Scratch { bucket, folder, .. }| {
        let path = folder.path().join(crate::format::segment_name(0));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, seal(SEGMENT_MAGIC, &header)).unwrap();
        let before = |number, first_segment| {
            let timeline = Timeline {
                number,
                first_segment,
                ..header.timeline.clone()
            };
            catalog::timeline_before(bucket, &timeline)
                .ok()
                .map(|it| it.number)
        };
        assert_eq!(
            [before(2, 1), before(1, 1), before(1, 0)],
            [Some(1), None, None]
        );
    });
}
