//! Prints a patch: exact for a program, sanitized and coloured for a person.

use std::io::{self, IsTerminal};

use anyhow::Result;
use bstr::ByteSlice;
use bstr::io::BufReadExt;

use super::stdout::map_broken_pipe;
use super::{Line, Tone, print};
use crate::domain::Oid;
use crate::git::Store;

pub fn print_patch(store: &Store, from: &Oid, to: &Oid) -> Result<()> {
    if !io::stdout().is_terminal() {
        return store.patch(from, to, true, |patch| {
            map_broken_pipe(io::copy(patch, &mut io::stdout().lock()))
        });
    }
    store.patch(from, to, false, |patch| {
        patch.byte_lines().try_for_each(|line| print(&[patch_line(&line?.to_str_lossy())]))
    })
}

/// Colours a line of a patch by its first character.
pub fn patch_line(line: &str) -> Line {
    let tone = match line.as_bytes().first() {
        Some(b'd') => Tone::Strong,
        Some(b'+') => Tone::Good,
        Some(b'-') => Tone::Bad,
        Some(b' ') => Tone::Plain,
        _ => Tone::Quiet,
    };
    Line::new(tone, line)
}
