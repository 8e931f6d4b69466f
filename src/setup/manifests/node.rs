//! Reduces `package.json` and npm's lockfile.

use serde_json::{Map, Value};

use super::Reduced;
use crate::text::is_among;

const DEPENDENCY_KEYS: &str =
    "dependencies devDependencies optionalDependencies peerDependencies overrides resolutions pnpm";
const OTHER_KEYS: &str = "name private bin workspaces dependenciesMeta peerDependenciesMeta \
    bundleDependencies bundledDependencies allowScripts engines devEngines packageManager \
    installConfig os cpu libc";

/// Reduces `package.json` to the keys that affect an install, which drops its scripts. A workspace's
/// member keeps its version, since that decides whether the others link to it.
pub fn manifest(text: &str, is_outermost: bool) -> Option<Reduced> {
    let mut package: Map<String, Value> = serde_json::from_str(text).ok()?;
    package.retain(|key, _| {
        is_among(DEPENDENCY_KEYS, key)
            || is_among(OTHER_KEYS, key)
            || key == "version" && !is_outermost
    });
    let tables = package.iter().filter(|(key, _)| is_among(DEPENDENCY_KEYS, key));
    let needs = tables.flat_map(|(_, table)| local_paths(table)).collect();
    Some(Reduced { needs, ..Value::Object(package).to_string().into() })
}

/// The paths of the local dependencies in a table. Package managers copy those, so the dependency
/// step needs the real files.
fn local_paths(value: &Value) -> Vec<String> {
    match value {
        Value::Object(table) => table.values().flat_map(local_paths).collect(),
        Value::String(path) if path.starts_with("./") || path.starts_with("../") => {
            vec![path.clone()]
        }
        Value::String(source) => {
            let path = source.strip_prefix("file:").or(source.strip_prefix("portal:"));
            path.map(str::to_owned).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

/// Reduces npm's lockfile: the project loses its own version.
pub fn lockfile(text: &str) -> Option<Reduced> {
    let mut lockfile: Value = serde_json::from_str(text).ok()?;
    for own in ["", "/packages/"] {
        if let Some(Value::Object(package)) = lockfile.pointer_mut(own) {
            package.shift_remove("version");
        }
    }
    Some(lockfile.to_string().into())
}
