//! Everything that is shown to people. Text reaches a terminal through [`Line`] and a page through
//! `html`, and both sanitize it.

mod diff;
mod format;
mod github;
mod html;
mod line;
mod patch;
mod progress;
mod queue;
mod report;
mod stdout;
mod summary;
mod terminal;
#[cfg(test)]
mod tests;
mod timeline;
mod watch;

pub use format::{diff_stat, money};
pub use line::{Line, Tone};
pub use patch::{patch_line, print_patch};
pub use progress::{check_result, describe, findings, last_verdict};
pub use queue::{queue_event_line, task_history};
pub use report::{is_report, report};
pub use stdout::{
    ignore_closed_stdout, is_stdout_closed, print, print_bytes, print_json, print_table,
};
pub use summary::summarize;
pub use terminal::Terminal;
pub use watch::runs::Scope;
pub use watch::watch;
