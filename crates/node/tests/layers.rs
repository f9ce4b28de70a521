//! The crate's modules form layers: no chain of imports leads from a top-level module back to itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Maps each top-level module to the names that it takes from `crate::`.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// Concatenates the Rust files at or under `path`, without their comments.
fn code_under(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.map(|it| code_under(&it.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let is_code = |line: &&str| !line.trim_start().starts_with("//");
    text.split_inclusive('\n').filter(is_code).collect()
}

/// Finds the first segment of each path from `crate::`. A group, as in `crate::{a, b}`, gives an empty name.
fn imported_by(code: &str) -> BTreeSet<String> {
    let first_segment = |rest: &str| {
        let is_in_name = |character: &char| character.is_alphanumeric() || *character == '_';
        rest.chars().take_while(is_in_name).collect()
    };
    code.split("crate::").skip(1).map(first_segment).collect()
}

fn imports_of_node() -> Imports {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut imports = Imports::new();
    for entry in fs::read_dir(sources).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        let mut imported = imported_by(&code_under(&path));
        imported.remove(module);
        imports.entry(module.into()).or_default().extend(imported);
    }
    imports
}

/// Takes away modules from the bottom and the top until only those in or between circles are left.
fn modules_in_circles(mut imports: Imports) -> Vec<String> {
    loop {
        let before = imports.clone();
        imports.retain(|module, imported| {
            imported.iter().any(|other| before.contains_key(other))
                && before.values().any(|others| others.contains(module))
        });
        if imports.len() == before.len() {
            return imports.into_keys().collect();
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let circles = modules_in_circles(imports_of_node());
    assert!(circles.is_empty(), "in a circle: {circles:?}");
}

#[test]
fn modules_import_by_path_and_not_through_the_reexports_of_the_root() {
    let imports = imports_of_node();
    for (module, imported) in &imports {
        for name in imported {
            let is_module = imports.contains_key(name);
            assert!(is_module, "{module} imports crate::{name}");
        }
    }
}

#[test]
fn a_circle_is_found() {
    let modules = [
        ("top", "use crate::a::A;"),
        ("a", "use crate::b::B; use crate::bottom;"),
        ("b", "fn f() { crate::a::g() }"),
        ("bottom", ""),
    ];
    let imports = modules.map(|(name, code)| (name.to_owned(), imported_by(code)));
    assert_eq!(modules_in_circles(imports.into()), ["a", "b"]);
}
