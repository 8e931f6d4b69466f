//! Checks that imports point down the table of modules in `docs/architecture.md`, and that no folder
//! of `src` has an import cycle. Test code is exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemUse, UseTree, Visibility};

/// A module's or an item's path from the crate's root, or a path as it is written.
type Names = Vec<String>;

/// What one source file imports and names.
#[derive(Default)]
struct Module {
    /// The path of each imported name.
    imports: BTreeMap<String, Names>,
    /// Each path in its code, and in its imports but for `pub use`.
    paths: Vec<Names>,
}

impl Module {
    fn add_imports(&mut self, tree: &UseTree, mut path: Names, is_used: bool) {
        let (name, alias) = match tree {
            UseTree::Path(part) => {
                path.push(part.ident.to_string());
                return self.add_imports(&part.tree, path, is_used);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_imports(tree, path.clone(), is_used);
                }
                return;
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(item) => (&item.ident, None),
            UseTree::Rename(item) => (&item.ident, Some(item.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        self.imports.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path.clone());
        if is_used {
            self.paths.push(path);
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        if !matches!(item, Item::Mod(module) if is_for_tests(&module.attrs)) {
            visit::visit_item(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_imports(&item.tree, Vec::new(), matches!(item.vis, Visibility::Inherited));
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|part| part.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg")
            && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
    })
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Names, Module>,
}

impl Crate {
    fn read(source: &Path) -> Self {
        let mut library = Self::default();
        library.add(Vec::new(), &source.join("lib.rs"));
        library
    }

    /// Parses a file, and the files of the modules that it declares.
    fn add(&mut self, name: Names, file: &Path) {
        let syntax = syn::parse_file(&fs_err::read_to_string(file).unwrap()).unwrap();
        for item in &syntax.items {
            if let Item::Mod(child) = item
                && child.content.is_none()
                && !is_for_tests(&child.attrs)
            {
                let place = file.with_file_name(child.ident.to_string());
                let file =
                    if place.is_dir() { place.join("mod.rs") } else { place.with_extension("rs") };
                self.add([&name[..], &[child.ident.to_string()]].concat(), &file);
            }
        }
        let mut module = Module::default();
        module.visit_file(&syntax);
        self.modules.insert(name, module);
    }

    /// The module that defines the item which `path` names in the module `from`. `None` for a
    /// module, for another crate's item, and for an item of `from` itself.
    fn defining_module(&self, from: &Names, path: &[String]) -> Option<Names> {
        let (first, rest) = path.split_first()?;
        let child = [&from[..], std::slice::from_ref(first)].concat();
        let next = match first.as_str() {
            "crate" => Vec::new(),
            "self" => from.clone(),
            "super" => from[..from.len() - 1].to_vec(),
            _ if self.modules.contains_key(&child) => child,
            _ => {
                let import = self.modules[from].imports.get(first)?;
                if import[0] == *first {
                    return None;
                }
                return self.defining_module(from, &[import, rest].concat());
            }
        };
        if let Some(further) = self.defining_module(&next, rest) {
            return Some(further);
        }
        let name = rest.first()?;
        let is_module = self.modules.contains_key(&[&next[..], &rest[..1]].concat());
        if is_module || name == "super" { None } else { Some(next) }
    }

    /// Each module, with each other module whose items it uses.
    fn dependencies(&self) -> BTreeSet<(Names, Names)> {
        let mut found = BTreeSet::new();
        for (name, module) in &self.modules {
            for path in &module.paths {
                if let Some(used) = self.defining_module(name, path)
                    && used != *name
                {
                    found.insert((name.clone(), used));
                }
            }
        }
        found
    }

    /// Each dependency that is part of a cycle among the files and subfolders of one folder.
    fn cycles(&self) -> Vec<String> {
        let dependencies = self.dependencies();
        let edges: BTreeSet<_> = dependencies.iter().map(|(from, to)| siblings(from, to)).collect();
        let mut found = Vec::new();
        for (from, to) in &dependencies {
            let (user, used) = siblings(from, to);
            if reaches(&edges, &used, &user) {
                found.push(format!("{} uses {}", from.join("/"), to.join("/")));
            }
        }
        found
    }
}

/// The two entries of one folder that hold these modules.
fn siblings(one: &Names, other: &Names) -> (String, String) {
    let depth = one.iter().zip(other).take_while(|(one, other)| one == other).count();
    let entry = |module: &Names| {
        format!("{}/{}", module[..depth].join("/"), module.get(depth).map_or("mod", String::as_str))
    };
    (entry(one), entry(other))
}

fn reaches(edges: &BTreeSet<(String, String)>, start: &str, goal: &str) -> bool {
    let mut seen = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(next) = pending.pop() {
        if seen.insert(next) {
            pending.extend(edges.iter().filter(|(from, _)| from == next).map(|(_, to)| &**to));
        }
    }
    seen.contains(goal)
}

/// The modules in the first column of the table, from the top.
fn documented_layers() -> Vec<String> {
    let manual = fs_err::read_to_string("docs/architecture.md").unwrap();
    let (_, section) = manual.split_once("## Modules").unwrap();
    let rows = section.lines().skip_while(|line| !line.starts_with("| `"));
    let cells = rows.map_while(|row| row.split('|').nth(1));
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(String::from).collect()
}

#[test]
fn a_module_imports_only_from_those_below_it() {
    let library = Crate::read(Path::new("src"));
    let layers = documented_layers();
    let top_level: BTreeSet<&String> = library.modules.keys().filter_map(|it| it.first()).collect();
    assert_eq!(top_level, layers.iter().collect(), "docs/architecture.md lists other modules");

    let depth = |module: &Names| layers.iter().position(|layer| Some(layer) == module.first());
    let mut upward = Vec::new();
    for (from, to) in library.dependencies() {
        if depth(&to) < depth(&from) {
            upward.push(format!("{} uses {}", from.join("/"), to.join("/")));
        }
    }
    assert!(upward.is_empty(), "these imports point up:\n{}", upward.join("\n"));
}

#[test]
fn no_folder_has_an_import_cycle() {
    let cycles = Crate::read(Path::new("src")).cycles();
    assert!(cycles.is_empty(), "these imports are in a cycle:\n{}", cycles.join("\n"));
}

#[test]
fn a_cycle_is_found_through_a_re_export_and_through_an_imported_module() {
    let source = tempfile::tempdir().unwrap();
    fs_err::create_dir(source.path().join("top")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod top;"),
        ("top/mod.rs", "mod a; mod b; mod c; pub use a::A;"),
        ("top/a.rs", "use super::b; pub struct A(b::B);"),
        ("top/b.rs", "use crate::top::A; pub struct B(Box<A>);"),
        ("top/c.rs", "use super::A; use std::fmt;"),
    ] {
        fs_err::write(source.path().join(file), text).unwrap();
    }
    assert_eq!(Crate::read(source.path()).cycles(), ["top/a uses top/b", "top/b uses top/a"]);
}
