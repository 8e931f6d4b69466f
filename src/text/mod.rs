//! Text from people and agents: reading it, shortening it, and keeping it harmless.

mod defuse;
mod escape;
mod excerpt;
mod file;
mod likeness;
mod markdown;
pub mod secrets;
pub mod template;

pub use defuse::{defuse, defuse_for_forge, defuse_json, defuse_line, is_invisible, reveal};
pub use escape::EscapeFilter;
pub use excerpt::{Tail, clip, excerpt, strip_colour};
pub use file::{read_file, read_text};
pub use likeness::{likeness, overlap};
pub use markdown::{listed_lines, prose_lines};

/// "1 file", "2 files".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a, b, c and 4 more".
pub fn list(items: &[impl AsRef<str>], most: usize) -> String {
    let shown: Vec<&str> = items.iter().take(most).map(AsRef::as_ref).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// One word of a shell command that the user may paste.
pub fn shell_word(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-:=@+,".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The words of shell text, near enough to find the files that it names.
pub fn shell_words(script: &str) -> impl Iterator<Item = &str> {
    let is_gap = |c: char| c.is_whitespace() || ";&|()`<\"'".contains(c);
    script.split(is_gap).filter(|word| !word.is_empty())
}

/// Whether a word is one of these, which white space separates.
pub fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed == word)
}
