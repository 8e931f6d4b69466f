//! Reads and writes paths in git's two unambiguous forms: NUL-separated fields, and C-style quotes.

use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::{Captures, Regex};

/// Splits output that was asked for with `-z`.
pub fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split_inclusive(|byte| *byte == 0).map(|field| field.strip_suffix(&[0]).unwrap_or(field))
}

/// Builds the input for a command that was given `-z`.
pub fn join_fields(fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    fields.into_iter().flat_map(|field| [field.as_ref(), &[0]].concat()).collect()
}

/// Quotes a path as a C-style string, which git accepts wherever a path could be misread.
pub fn quote(path: &[u8]) -> String {
    let escape = |byte: &u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(byte) => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", path.iter().map(escape).collect::<String>())
}

/// Decodes a path that git has printed, whether or not it is quoted.
pub fn unquote(written: &[u8]) -> Vec<u8> {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\([0-3][0-7]{2}|.)").expect("valid"));
    let Some(inner) = written.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")) else {
        return written.to_vec();
    };
    let byte = |escape: &Captures| match escape[1] {
        [one] => [b"abtnvfr".find_byte(one).map_or(one, |index| 7 + index as u8)],
        ref octal => [octal.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7)],
    };
    ESCAPE.replace_all(inner, byte).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_path_reads_back() {
        let every: Vec<u8> = (1..=255).collect();
        assert_eq!(unquote(quote(&every).as_bytes()), every);
        assert_eq!(unquote(r#""é\t\"\\n\r\a""#.as_bytes()), "é\t\"\\n\r\x07".as_bytes());
        assert_eq!(unquote(br"plain\n"), br"plain\n");
    }
}
