//! Text from people and agents: reading it, shortening it, and keeping it harmless.

mod defuse;
mod escape;
mod excerpt;
mod file;
mod likeness;
mod markdown;
pub mod secrets;
mod shell;
mod tail;
pub mod template;
mod words;

pub use defuse::{defuse, defuse_for_forge, defuse_json, defuse_line, is_invisible, reveal};
pub use escape::EscapeFilter;
pub use excerpt::{clip, excerpt, strip_colour};
pub use file::{read_file, read_text};
pub use likeness::{likeness, overlap};
pub use markdown::{listed_lines, prose_lines};
pub use shell::{shell_word, shell_words};
pub use tail::Tail;
pub use words::{count, is_among, list};
