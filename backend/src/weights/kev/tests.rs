//! Damaged and hostile forms of the fixture's `head.pt`.

use std::fs;
use std::io::{Cursor, Read, Write};
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::*;

fn sound() -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/kev").join(KEV_FILE)).unwrap()
}

/// A sound archive around a changed pickle, so that no checksum stands in the way.
fn with_pickle(change: impl Fn(&mut Vec<u8>)) -> Vec<u8> {
    let mut archive = ZipArchive::new(Cursor::new(sound())).unwrap();
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).unwrap();
        let name = member.name().unwrap().into_owned();
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes).unwrap();
        if name.ends_with("data.pkl") {
            change(&mut bytes);
        }
        writer
            .start_file(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored))
            .unwrap();
        writer.write_all(&bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn replacing(old: &[u8], new: &[u8]) -> Vec<u8> {
    with_pickle(|pickle| {
        let at = pickle.windows(old.len()).position(|window| window == old).unwrap();
        pickle.splice(at..at + old.len(), new.iter().copied());
    })
}

/// Reads the file, and then every value of every tensor that it claims to have.
fn read(bytes: &[u8]) -> Result<(KevFile, Vec<Vec<f32>>)> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    let kev = KevFile::of(&TorchFile::open(file.path())?)?;
    let values =
        |(name, entry): (&String, _)| kev.head.raw(name, entry).unwrap().floats(0..entry.height()).unwrap();
    let values = kev.head.tensors.iter().map(values).collect();
    Ok((kev, values))
}

#[track_caller]
fn assert_refused(bytes: &[u8], cause: &str) {
    let message = format!("{:#}", read(bytes).err().expect("it was read"));
    assert!(message.contains(cause), "{message}");
}

#[test]
fn the_settings_and_tensors_are_read_and_other_keys_are_stepped_over() {
    let (kev, values) = read(&sound()).unwrap();
    assert_eq!(
        (kev.base.unwrap().repository().as_str(), kev.head_dim, kev.temperature),
        ("acme/base", 24, 2.41)
    );
    assert_eq!(Vec::from_iter(values.iter().map(Vec::len)), [24, 24 * 40, 24, 24 * 40]);
    assert_eq!(read(&with_pickle(|_| ())).unwrap().1, values);
}

#[test]
fn another_programs_head_does_not_make_a_checkpoint_a_kev_but_a_damaged_one_does() {
    let is_kevs = |bytes: &[u8]| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(KEV_FILE), bytes).unwrap();
        HeadFile::read(&Folder::new(folder.path())).is_kevs()
    };
    let state_dict = with_pickle(|pickle| *pickle = b"\x80\x02}X\x06\0\0\0weightNs.".to_vec());
    assert_eq!([&sound()[..], &sound()[..100], &state_dict].map(is_kevs), [true, true, false]);
}

#[test]
fn a_global_that_is_not_plain_data_is_refused_by_name() {
    assert_refused(&replacing(b"collections\nOrderedDict", b"builtins\nprint"), "`builtins.print`");
}

#[test]
fn a_tensor_that_reaches_past_its_storage_is_refused() {
    // An offset of 0 follows each persistent id.
    assert_refused(&replacing(b"QK\x00K\x18", b"QK\x01K\x18"), "past the end of its storage");
    let largest = b"Q\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7fK\x18";
    assert_refused(&replacing(b"QK\x00K\x18", largest), "past the end of its storage");
}

#[test]
fn settings_that_would_change_the_answers_are_refused() {
    for name in ["option_isolation", "special_embeddings"] {
        let switched_on = with_pickle(|pickle| {
            let at = pickle.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
            // The name is followed by two bytes that remember it, and then by its value.
            pickle[at + name.len() + 2] = 0x88;
        });
        assert_refused(&switched_on, name);
    }
}

#[test]
fn deep_and_shared_values_take_neither_the_stack_nor_the_memory() {
    let nested = [b"\x80\x02N".to_vec(), vec![0x85; 1_000_000], b".".to_vec()].concat();
    // Each step makes a pair of the value before it.
    let doubling = [b"\x80\x02N".to_vec(), b"q\x00h\x00\x86".repeat(200), b".".to_vec()].concat();
    for hostile in [nested, doubling] {
        assert_refused(&with_pickle(|pickle| pickle.clone_from(&hostile)), "not a dict");
    }
}

proptest! {
    #![proptest_config(Config { cases: 600, rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_truncated_file_or_pickle_is_an_error(end: Index) {
        let sound = sound();
        prop_assert!(read(&sound[..end.index(sound.len())]).is_err());
        prop_assert!(read(&with_pickle(|pickle| pickle.truncate(end.index(pickle.len())))).is_err());
    }

    #[test]
    fn a_damaged_file_is_an_error_or_gives_the_same_values(damage in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let mut bytes = sound();
        let length = bytes.len();
        for (at, byte) in damage {
            bytes[at.index(length)] = byte;
        }
        if let Ok((_, values)) = read(&bytes) {
            prop_assert_eq!(values, read(&sound()).unwrap().1);
        }
    }

    #[test]
    fn a_malformed_pickle_gives_no_tensor_that_cannot_be_read(
        edits in prop::collection::vec((any::<Index>(), 0..3usize, prop::collection::vec(any::<u8>(), 0..3)), 1..4),
    ) {
        let malformed = with_pickle(|pickle| {
            for (at, removed, added) in &edits {
                let at = at.index(pickle.len() - removed);
                pickle.splice(at..at + removed, added.iter().copied());
            }
        });
        match read(&malformed) {
            Ok((_, values)) => prop_assert!(values.iter().all(|tensor| (1..=24 * 40).contains(&tensor.len()))),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }
}
