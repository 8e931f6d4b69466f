//! Reads the text files that people write.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::error::UserError;

/// Reads a file with `read_text`.
pub fn read_file(path: &Path, max_bytes: u64) -> Result<String> {
    let name = path.display().to_string();
    let unreadable =
        || UserError::input(format!("cannot read {name}"), "check the path and its permissions");
    read_text(std::fs::File::open(path).with_context(unreadable)?, &name, max_bytes)
}

/// Reads UTF-8, or UTF-16 with a byte-order mark, and turns every kind of line end into LF. Fails
/// on more than `max_bytes`. `name` is for error messages.
pub fn read_text(from: impl Read, name: &str, max_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    from.take(max_bytes + 1)
        .read_to_end(&mut bytes)
        .with_context(|| UserError::input(format!("cannot read {name}"), "name a text file"))?;
    if bytes.len() as u64 > max_bytes {
        let message = format!("{name} is larger than the limit of {} MiB", max_bytes >> 20);
        bail!(UserError::input(message, "shorten it, or check that it is the file that you meant"));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        bail!(UserError::input(format!("{name} is not UTF-8 text"), "save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_from_windows_read_as_the_plain_one() {
        let text = "\u{feff}Größe\r\nzwei\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16, "Größe\rzwei\r".as_bytes()] {
            assert_eq!(read_text(bytes, "x", 1 << 20).unwrap(), "Größe\nzwei\n");
        }
    }

    #[test]
    fn endless_input_is_refused() {
        let error = read_text(std::io::repeat(b'a'), "x", 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "x is larger than the limit of 1 MiB");
    }

    #[test]
    fn another_encoding_is_refused_and_not_guessed() {
        let error = read_text(&b"caf\xe9"[..], "x", 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "x is not UTF-8 text");
    }
}
