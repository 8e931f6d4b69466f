//! Reduces `Cargo.toml` and `Cargo.lock`.

use toml::{Table, Value};

use super::Reduced;
use super::toml_edits::{lookup, mask_versions, select, set};

/// The keys that affect which dependencies are built, and how.
const KEYS: &str = "cargo-features package.name package.edition package.rust-version package.resolver \
    package.workspace lib.proc-macro features dependencies dev-dependencies build-dependencies target \
    patch replace profile workspace.members workspace.default-members workspace.exclude \
    workspace.resolver workspace.dependencies workspace.package.edition workspace.package.rust-version";
/// Stands in for a package's sources. It is gone after the step, so cargo never reuses its build.
const PLACEHOLDER: &str = "ralphbox-placeholder.rs";

/// Reduces `Cargo.toml`: the package becomes an empty library with the same dependencies.
pub fn manifest(text: &str) -> Option<Reduced> {
    let original: Table = text.parse().ok()?;
    let mut table = select(&original, KEYS);
    let mut generated = Vec::new();
    if original.contains_key("workspace") {
        table.entry("workspace").or_insert_with(|| Table::new().into());
    }
    if lookup(&table, "package.name").is_some() {
        set(&mut table, "package.version", "0.0.0");
        set(&mut table, "lib.path", PLACEHOLDER);
        if table.contains_key("build-dependencies") {
            set(&mut table, "package.build", PLACEHOLDER);
        }
        generated.push((PLACEHOLDER, "#![allow(warnings)]\nfn main() {}\n".to_owned()));
    }
    table.iter_mut().for_each(|(_, value)| drop_local_versions(value));
    Some(Reduced { generated, ..table.to_string().into() })
}

/// Removes the version requirement from path dependencies. Every local package now has the version
/// 0.0.0, which no requirement would allow.
fn drop_local_versions(value: &mut Value) {
    let Value::Table(table) = value else { return };
    if table.get("path").is_some_and(Value::is_str) {
        table.remove("version");
    }
    table.iter_mut().for_each(|(_, value)| drop_local_versions(value));
}

/// Reduces `Cargo.lock`: local packages lose their versions.
pub fn lockfile(text: &str) -> Option<Reduced> {
    mask_versions(text, |package| !package.contains_key("source"))
}
