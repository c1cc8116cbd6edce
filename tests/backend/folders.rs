//! Each module of the backend and of the supervisor uses only those on lower lines of the picture in its `lib.rs`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::harness::repository;

/// Each module's line in the picture, counted from the top.
fn depths(lib: &str) -> BTreeMap<&str, usize> {
    let picture = lib.split("```").nth(1).expect("lib.rs has a picture").lines().skip(1);
    let words = picture
        .enumerate()
        .flat_map(|(depth, line)| line.split_whitespace().skip(1).map(move |name| (name, depth)));
    words.collect()
}

/// The names that source reaches at the crate's root. `nesting` is how many `super`s lead there.
fn root_names(source: TokenStream, nesting: usize, names: &mut BTreeSet<String>) {
    let tokens: Vec<_> = source.into_iter().filter(|token| token.to_string() != ":").collect();
    let is = |index: Option<usize>, word: &str| index.is_some_and(|index| tokens[index].to_string() == word);
    let mut supers = 0;
    for (index, token) in tokens.iter().enumerate() {
        let is_at_root = is(index.checked_sub(1), "crate") || supers >= nesting;
        supers = if is(Some(index), "super") { supers + 1 } else { 0 };
        match token {
            TokenTree::Group(list) if is_at_root => {
                let items: Vec<_> = list.stream().into_iter().map(|item| item.to_string()).collect();
                names.extend(items.split(|item| item == ",").filter_map(|path| path.first().cloned()));
            }
            TokenTree::Group(group) => {
                let is_module = group.delimiter() == Delimiter::Brace && is(index.checked_sub(2), "mod");
                root_names(group.stream(), nesting + usize::from(is_module), names);
            }
            other if is_at_root => {
                names.insert(other.to_string());
            }
            _ => {}
        }
    }
}

/// What `file`, a path from the crate's source folder, uses that is not below it.
fn forbidden(file: &Path, source: &str, depths: &BTreeMap<&str, usize>) -> Vec<String> {
    let module = file.with_extension("");
    let own = module.iter().next().unwrap().to_str().unwrap();
    let own_depth = *depths.get(own).unwrap_or_else(|| panic!("`{own}` is not in the picture in lib.rs"));
    let mut names = BTreeSet::new();
    root_names(source.parse().unwrap(), module.iter().filter(|step| *step != "mod").count(), &mut names);
    let is_below = |name: &String| depths.get(name.as_str()).is_some_and(|&depth| depth > own_depth);
    names.into_iter().filter(|name| name != own && !is_below(name)).collect()
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

#[test]
fn no_folder_imports_one_above_or_beside_it() {
    for source in ["backend/src", "supervisor/src"] {
        assert_layered(&repository().join(source));
    }
}

fn assert_layered(root: &Path) {
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let depths = depths(&lib);
    let files = rust_files(root);
    assert!(files.len() > depths.len());
    for path in files.iter().filter(|path| !path.ends_with("src/lib.rs")) {
        let file = path.strip_prefix(root).unwrap();
        let wrong = forbidden(file, &fs::read_to_string(path).unwrap(), &depths);
        assert!(wrong.is_empty(), "{} uses {wrong:?}, which is not below it", file.display());
    }
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let depths = BTreeMap::from([("engine", 0), ("ops", 1), ("layout", 1), ("row", 2)]);
    for (file, source, expected) in [
        ("ops/mod.rs", "use crate::engine::Engine;", "engine"),
        ("ops/mod.rs", "use crate::{row::Row, engine::{Engine, Part}};", "engine"),
        ("ops/mod.rs", "fn f() { super::layout::average(); }", "layout"),
        ("ops/cpu/delta.rs", "use super::super::super::engine;", "engine"),
        ("row.rs", "use crate::*;", "*"),
        (
            "ops/cpu/delta.rs",
            "use super::super::Pass; pub(crate) fn f() { crate::row::g(); } // crate::engine",
            "",
        ),
        ("row.rs", "mod tests { use super::*; }", ""),
    ] {
        assert_eq!(forbidden(Path::new(file), source, &depths).join(" "), expected, "{source}");
    }
}
