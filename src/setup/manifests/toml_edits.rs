//! Reads and edits TOML manifests by dotted keys.

use toml::{Table, Value};

use super::Reduced;

/// Copies only these dotted keys into a new table. White space separates the keys.
pub fn select(table: &Table, keys: &str) -> Table {
    let mut selected = Table::new();
    for key in keys.split_whitespace() {
        if let Some(value) = lookup(table, key) {
            set(&mut selected, key, value.clone());
        }
    }
    selected
}

pub fn lookup<'a>(table: &'a Table, dotted_key: &str) -> Option<&'a Value> {
    match dotted_key.split_once('.') {
        Some((first, rest)) => lookup(table.get(first)?.as_table()?, rest),
        None => table.get(dotted_key),
    }
}

/// Sets a dotted key, and creates the tables on the way to it.
pub fn set(table: &mut Table, dotted_key: &str, value: impl Into<Value>) {
    let Some((first, rest)) = dotted_key.split_once('.') else {
        table.insert(dotted_key.to_owned(), value.into());
        return;
    };
    if let Value::Table(inner) = table.entry(first).or_insert_with(|| Table::new().into()) {
        set(inner, rest, value);
    }
}

/// Sets the version of the project's own packages in a lockfile to 0.0.0.
pub fn mask_versions(lockfile: &str, is_own: impl Fn(&Table) -> bool) -> Option<Reduced> {
    let mut table: Table = lockfile.parse().ok()?;
    let packages = table.get_mut("package")?.as_array_mut()?.iter_mut();
    for package in packages.filter_map(Value::as_table_mut).filter(|package| is_own(package)) {
        set(package, "version", "0.0.0");
    }
    Some(table.to_string().into())
}
