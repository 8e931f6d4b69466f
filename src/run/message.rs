//! The commit message of a passing iteration.

use super::checklist::Item;
use crate::journal::event::Start;
use crate::journal::purpose::Check;
use crate::text::{self, defuse_for_forge, defuse_line, secrets};
use crate::workspace::FileStat;

pub const HIDDEN_FILES: &str = "hidden files";
const MAX_SUBJECT_CHARS: usize = 72;
const MAX_QUOTED_LINES: usize = 30;
const MAX_LISTED_FILES: usize = 40;

/// The list of files comes from the diff. The agent's own words are quoted, so that they cannot
/// pass for trailers.
pub fn compose(
    start: &Start,
    (iteration, step): (u32, usize),
    agent: usize,
    files: &[FileStat],
    ticked: &[Item],
    agents_message: &str,
) -> String {
    let is_signal = |line: &str| {
        line.contains("<promise>")
            || line.contains("<blocked>")
            || line.contains("COMPLETION_STATUS")
            || Some(line.trim()) == start.settings.completion_promise.as_deref()
    };
    let has_secret = secrets::find(agents_message.as_bytes()).next().is_some();
    let words: String = agents_message
        .lines()
        .filter(|line| !has_secret && !is_signal(line))
        .flat_map(|line| [line, "\n"])
        .collect();
    let mut lines = words.trim().lines().peekable();
    let subject = lines.peek().filter(|_| ticked.is_empty()).and_then(|line| as_subject(line));
    if subject
        .as_ref()
        .zip(lines.peek())
        .is_some_and(|(subject, line)| line.len() <= subject.len() + 6)
    {
        lines.next();
    }

    let quoted = lines.skip_while(|line| line.trim().is_empty()).take(MAX_QUOTED_LINES);
    let quoted: String = quoted
        .map(|line| format!("> {}", text::clip(line, 500)).trim_end().to_owned() + "\n")
        .collect();
    let mut listing: String = files
        .iter()
        .take(MAX_LISTED_FILES)
        .map(|file| format!("  {}\n", defuse_line(&file.to_string())))
        .collect();
    listing.extend(
        files
            .len()
            .checked_sub(MAX_LISTED_FILES + 1)
            .map(|more| format!("  and {} more\n", more + 1)),
    );
    let names: Vec<String> = ticked.iter().map(|item| defuse_line(&item.name)).collect();
    let subject = subject.or_else(|| name_items(&names)).unwrap_or_else(|| describe(files));
    let unnamed = names
        .iter()
        .filter(|_| !names.iter().all(|name| subject.contains(name)))
        .take(MAX_LISTED_FILES);
    let paragraphs = [
        subject.clone() + "\n",
        unnamed.map(|name| format!("- [x] {name}\n")).collect(),
        listing,
        quoted,
    ];
    let body = paragraphs
        .into_iter()
        .filter(|paragraph| !paragraph.is_empty())
        .collect::<Vec<_>>()
        .join("\n");

    let image = &start.agents[agent];
    let mut trailers = vec![
        format!("Ralphbox-Run: {}", start.run),
        format!("Ralphbox-Iteration: {iteration}"),
        format!("Ralphbox-Image: {} ({})", defuse_line(&image.image), image.image_id),
    ];
    trailers.extend(
        start
            .purpose
            .steps()
            .get(step)
            .map(|step| format!("Ralphbox-Step: {}", defuse_line(&step.name))),
    );
    let checks = start.checks_at(step);
    // `verify` runs what the first kind names, so that must be the very command.
    trailers.extend(checks.iter().map(|check| match check {
        Check::Shell(command) if defuse_line(command) == *command => {
            format!("Ralphbox-Check: {command}")
        }
        other => format!("Ralphbox-Also-Checked: {}", defuse_line(&other.title())),
    }));
    trailers.extend(
        start.origin.check_files.as_ref().map(|_| format!("Ralphbox-Also-Checked: {HIDDEN_FILES}")),
    );
    trailers.extend(checks.is_empty().then(|| "Ralphbox-Unchecked: true".into()));
    format!("{}\n{}\n", defuse_for_forge(&body), trailers.join("\n"))
}

fn name_items(names: &[String]) -> Option<String> {
    let (first, all) = (names.first()?, names.join("; "));
    let more = match names.len() - 1 {
        0 => String::new(),
        more => format!(" (and {})", text::count(more, "more item")),
    };
    let subject = match all.chars().count() <= MAX_SUBJECT_CHARS {
        true => all,
        false => text::clip(first, MAX_SUBJECT_CHARS - more.len()) + &more,
    };
    // Git takes `#` for a comment and `fixup!` for an order.
    let is_plain =
        subject.starts_with(char::is_alphanumeric) && !subject.split(' ').next()?.ends_with('!');
    Some(if is_plain {
        subject
    } else {
        text::clip(format!("Finish {subject}").trim_end(), MAX_SUBJECT_CHARS)
    })
}

/// The line's first sentence, if it is fit for a subject. "Done." is not.
fn as_subject(line: &str) -> Option<String> {
    let line = line.trim_matches(['#', '*', ' ', '\t']).replace("**", "");
    let sentence = line.split(". ").next()?.trim_end_matches(['.', ':']);
    let is_fit = sentence.split_whitespace().count() >= 3
        && sentence.chars().count() <= MAX_SUBJECT_CHARS
        && sentence.starts_with(|c: char| c.is_alphabetic() || c == '`')
        && !sentence.contains(['=', '{'])
        // `fixup!` and its kin are orders to `git rebase`.
        && !sentence.split(' ').next()?.ends_with('!');
    is_fit.then(|| sentence.to_owned())
}

fn describe(files: &[FileStat]) -> String {
    let verb = match files
        .first()
        .map(|first| first.status)
        .filter(|status| files.iter().all(|file| file.status == *status))
    {
        Some('A') => "Add",
        Some('D') => "Delete",
        Some('R') => "Rename",
        _ => "Update",
    };
    let names: Vec<String> = files
        .iter()
        .map(|file| defuse_line(file.renamed_from.as_ref().unwrap_or(&file.path)))
        .collect();
    let subjects = (1..=3).rev().map(|most| format!("{verb} {}", text::list(&names, most)));
    let fitting = subjects.into_iter().find(|subject| subject.chars().count() <= MAX_SUBJECT_CHARS);
    fitting.unwrap_or_else(|| format!("{verb} {}", text::count(files.len(), "file")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_telling_line_becomes_the_subject() {
        assert_eq!(
            as_subject("**Fix the rounding in `total`.** It was off."),
            Some("Fix the rounding in `total`".into())
        );
        for line in [
            "Done.",
            "All done!",
            "fixup! Add the parser",
            "- a list item here",
            &"word ".repeat(30),
        ] {
            assert_eq!(as_subject(line), None, "{line}");
        }
    }
}
