//! Text from people and agents: reading it, shortening it, and keeping it harmless.

mod escape;
mod excerpt;
mod file;
mod markdown;
mod sanitize;
pub mod secrets;
mod shell;
mod similarity;
mod tail;
pub mod template;
mod words;

pub use escape::EscapeFilter;
pub use excerpt::{clip, excerpt, strip_colour};
pub use file::{read_file, read_text};
pub use markdown::{listed_lines, prose_lines};
pub use sanitize::{
    escape_invisible, is_invisible, sanitize, sanitize_for_forge, sanitize_json, sanitize_line,
};
pub use shell::{shell_quote, shell_words};
pub use similarity::{overlap, similarity};
pub use tail::Tail;
pub use words::{count, is_among, list};
