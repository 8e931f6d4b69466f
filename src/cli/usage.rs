//! Reports mistakes on the command line.

use std::process::ExitCode;

use crate::view::{Line, Terminal, Tone};

/// Prints one of clap's errors in the shape of all others: a cause and a hint.
pub fn report(error: &clap::Error, terminal: &Terminal) -> ExitCode {
    let text = error.render().to_string();
    let Some(text) = text.strip_prefix("error: ") else { error.exit() };
    let paragraphs = || {
        text.split("\n\n")
            .map(|paragraph| paragraph.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let after = |label: &str| {
        paragraphs().find_map(|paragraph| {
            Some(paragraph.strip_prefix(label)?.split(" tip: ").next()?.to_owned())
        })
    };
    // A flag that the command lacks is no name of a run or a file.
    let tip = after("tip: ").filter(|tip| !tip.starts_with("to pass"));
    let usage = after("Usage: ").map(|usage| format!("it is `{usage}`; --help has the rest"));
    let cause = (paragraphs().next().unwrap_or_default())
        .replace("number would be zero for non-zero type", "it must be 1 or more")
        .replace("invalid digit found in string", "it must be a whole number");
    let hint = tip.or(usage).unwrap_or("add --help to see what the command takes".into());
    terminal.print(&[
        Line::labelled(Tone::Bad, "error", cause),
        Line::labelled(Tone::Strong, "hint", hint),
    ]);
    ExitCode::from(2)
}
