//! Loads a commit's `.gitattributes` files, and asks git for the attributes of paths.

use anyhow::Result;
use bstr::BString;

use super::command::{Git, first_line};
use super::quoting::{fields, join_fields};
use super::{Blob, Change, Store};
use crate::domain::Oid;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One `.gitattributes` file of a commit.
pub struct AttributeFile {
    path: BString,
    blob: Blob,
    content: Vec<u8>,
}

impl AttributeFile {
    /// Its rules, as `git add` reads them.
    pub fn rules(&self) -> &[u8] {
        without_byte_order_mark(&self.content)
    }
}

/// Git skips the mark in a file on disk. In a blob it takes it for a part of the first pattern.
pub(super) fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

impl Store {
    /// Reads the attribute files among these files of a commit.
    pub(super) fn attribute_files(&self, files: &[Change]) -> Result<Vec<AttributeFile>> {
        let mut found = Vec::new();
        for file in files.iter().filter(|file| file.is_attributes_file()) {
            if let Some(blob) = file.after.clone().filter(|blob| !blob.is_submodule()) {
                found.push(AttributeFile { path: file.path.clone(), blob, content: Vec::new() });
            }
        }
        if !found.is_empty() {
            let ids: Vec<_> = found.iter().map(|file| file.blob.id.clone()).collect();
            self.read_objects(ids, |index, _, content| {
                content.read_to_end(&mut found[index].content)?;
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// Puts a commit's attribute files in the store's index, so that they apply from now on.
    pub fn load_attributes(&self, commit: &Oid) -> Result<()> {
        self.git.index_attributes(&self.attribute_files(&self.listing(commit)?)?)
    }
}

impl Git {
    /// Adds attribute files to the index, in the form in which `git add` would read them.
    pub(super) fn index_attributes(&self, files: &[AttributeFile]) -> Result<()> {
        let mut entries = Vec::new();
        for file in files {
            let mut id = file.blob.id.to_string();
            if file.rules() != file.content {
                id = first_line(&self.feed(&["hash-object", "-w", "--stdin"], file.rules())?);
            }
            entries.push([format!("{:o} {id}\t", file.blob.mode).as_bytes(), &file.path].concat());
        }
        self.update_index(entries)
    }

    /// Each path with its values for the attributes `names`, by the `.gitattributes` files in the
    /// index. Git's words for an attribute without a value are `set`, `unset` and `unspecified`.
    pub(super) fn attributes<const N: usize>(
        &self,
        names: [&str; N],
        paths: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<(BString, [BString; N])>> {
        let command =
            ["-c", "core.sparseCheckout=false", "check-attr", "--cached", "-z", "--stdin"];
        let output = self.feed(&[&command[..], &names].concat(), &join_fields(paths))?;
        // Git prints three fields for each attribute: the path, the name and the value.
        let fields: Vec<&[u8]> = fields(&output).collect();
        let parse = |answer: &[&[u8]]| {
            let values = std::array::from_fn(|index| answer[3 * index + 2].into());
            (answer[0].into(), values)
        };
        Ok(fields.chunks_exact(3 * N).map(parse).collect())
    }
}
