//! Asks git for the attributes of paths.

use anyhow::Result;
use bstr::BString;

use super::command::Git;
use super::quoting::{fields, join_fields};

impl Git {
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
