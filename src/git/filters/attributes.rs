//! Finds which of git's filters applies to a path, by a commit's attributes and the user's own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use anyhow::Result;
use bstr::{BStr, BString, ByteSlice};
use regex::bytes::Regex;
use tempfile::TempDir;

use crate::domain::Oid;
use crate::git::attributes::{AttributeFile, without_byte_order_mark};
use crate::git::command::Git;
use crate::git::{Change, Repository, Store};

/// Looks up filters by the attribute files of one commit.
pub struct FilterLookup {
    pub commit: Oid,
    /// The user's git, with the store's objects and an index of the commit's attribute files.
    git: Git,
    _index: TempDir,
}

impl FilterLookup {
    /// Loads a commit's attribute files. `files` are all that the commit has.
    pub fn of(
        repository: &Repository,
        store: &Store,
        commit: &Oid,
        files: &[Change],
    ) -> Result<Self> {
        let index = tempfile::tempdir_in(store.path())?;
        let file = index.path().join("index");
        let writer = store.git.clone().with("GIT_INDEX_FILE", &file);
        writer.index_attributes(&store.attribute_files(files)?)?;
        let git = (repository.git.clone())
            .with("GIT_INDEX_FILE", file)
            .with("GIT_ALTERNATE_OBJECT_DIRECTORIES", store.quoted_objects());
        Ok(Self { commit: commit.clone(), git, _index: index })
    }

    /// The filter of each of these paths that has one.
    pub fn filters(
        &self,
        paths: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<BTreeMap<BString, String>> {
        let mut filters = BTreeMap::new();
        for (path, [filter]) in self.git.attributes(["filter"], paths)? {
            if !matches!(&filter[..], b"unspecified" | b"unset" | b"set") {
                filters.insert(path, filter.to_str_lossy().into_owned());
            }
        }
        Ok(filters)
    }
}

/// The filters that are named by the attribute files among `files`, or by the user's own.
pub fn named_filters(
    repository: &Repository,
    store: &Store,
    files: &[Change],
) -> Result<BTreeSet<String>> {
    let users = repository.user_attributes()?;
    let files = store.attribute_files(files)?;
    let texts = files.iter().map(AttributeFile::rules).chain([&users[..]]);
    Ok(texts.flat_map(filter_rules).map(|(_, filter)| filter.to_string()).collect())
}

/// The pattern and the filter of each line that names one.
pub fn filter_rules(text: &[u8]) -> impl Iterator<Item = (&BStr, &BStr)> {
    static RULE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m-u)^[ \t]*([^#\s]\S*)[^\n]*?[ \t]filter=(\S+)").expect("valid")
    });
    RULE.captures_iter(without_byte_order_mark(text)).map(|found| {
        let (_, [pattern, filter]) = found.extract();
        (pattern.as_bstr(), filter.as_bstr())
    })
}
