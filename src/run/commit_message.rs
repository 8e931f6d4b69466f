//! The commit message of a passing iteration.

use crate::domain::{Check, RunHeader};
use crate::git::FileStat;
use crate::modes::checklist::Item;
use crate::text::{self, sanitize_for_forge, sanitize_line, secrets};

/// The names of the trailers.
pub mod trailer {
    pub const RUN: &str = "Ralphbox-Run";
    pub const ITERATION: &str = "Ralphbox-Iteration";
    pub const IMAGE: &str = "Ralphbox-Image";
    pub const STEP: &str = "Ralphbox-Step";
    /// The exact command of a check, which `verify` runs again.
    pub const CHECK: &str = "Ralphbox-Check";
    /// The title of a check that `verify` cannot run from its trailer.
    pub const ALSO_CHECKED: &str = "Ralphbox-Also-Checked";
    pub const UNCHECKED: &str = "Ralphbox-Unchecked";
}

/// The title of `--check-files` in a trailer.
pub const HIDDEN_FILES: &str = "hidden files";
const MAX_SUBJECT_CHARS: usize = 72;
const MAX_QUOTED_LINES: usize = 30;
const MAX_LISTED_FILES: usize = 40;

/// What a commit message is made from.
pub struct CommitMessage<'a> {
    pub header: &'a RunHeader,
    pub iteration: u32,
    pub step: usize,
    /// The index of the agent that did the work.
    pub agent: usize,
    /// From the diff, and not from the agent's words.
    pub files: &'a [FileStat],
    pub ticked: &'a [Item],
    pub final_message: &'a str,
}

impl CommitMessage<'_> {
    pub fn render(&self) -> String {
        format!("{}\n{}\n", sanitize_for_forge(&self.body()), self.trailers().join("\n"))
    }

    /// The subject, the ticked items, the files, and the agent's words. Those are quoted, so that
    /// they cannot pass for trailers.
    fn body(&self) -> String {
        let words = self.agent_words();
        let mut lines = words.trim().lines().peekable();
        let mut subject = None;
        if self.ticked.is_empty()
            && let Some(first) = lines.peek()
            && let Some(sentence) = as_subject(first)
        {
            // A line that says no more than the subject is not repeated.
            if first.len() <= sentence.len() + 6 {
                lines.next();
            }
            subject = Some(sentence);
        }
        let quoted: String = lines
            .skip_while(|line| line.trim().is_empty())
            .take(MAX_QUOTED_LINES)
            .map(|line| format!("> {}", text::clip(line, 500)).trim_end().to_owned() + "\n")
            .collect();

        let names: Vec<String> = self.ticked.iter().map(|item| sanitize_line(&item.name)).collect();
        let subject = subject
            .or_else(|| subject_from_items(&names))
            .unwrap_or_else(|| subject_from_files(self.files));
        let items = if names.iter().all(|name| subject.contains(name)) {
            String::new()
        } else {
            names.iter().take(MAX_LISTED_FILES).map(|name| format!("- [x] {name}\n")).collect()
        };
        let mut paragraphs = vec![subject + "\n", items, list_files(self.files), quoted];
        paragraphs.retain(|paragraph| !paragraph.is_empty());
        paragraphs.join("\n")
    }

    /// The final message without its completion signals. Empty if it holds a secret.
    fn agent_words(&self) -> String {
        if secrets::find(self.final_message.as_bytes()).next().is_some() {
            return String::new();
        }
        let is_signal = |line: &str| {
            line.contains("<promise>")
                || line.contains("<blocked>")
                || line.contains("COMPLETION_STATUS")
                || Some(line.trim()) == self.header.settings.completion_promise.as_deref()
        };
        let lines = self.final_message.lines().filter(|line| !is_signal(line));
        lines.flat_map(|line| [line, "\n"]).collect()
    }

    fn trailers(&self) -> Vec<String> {
        let header = self.header;
        let image = &header.agents[self.agent];
        let mut trailers = vec![
            format!("{}: {}", trailer::RUN, header.run),
            format!("{}: {}", trailer::ITERATION, self.iteration),
            format!("{}: {} ({})", trailer::IMAGE, sanitize_line(&image.image), image.image_id),
        ];
        if let Some(step) = header.purpose.steps().get(self.step) {
            trailers.push(format!("{}: {}", trailer::STEP, sanitize_line(&step.name)));
        }
        let checks = header.checks_at(self.step);
        trailers.extend(checks.iter().map(|check| match check {
            Check::Shell(command) if sanitize_line(command) == *command => {
                format!("{}: {command}", trailer::CHECK)
            }
            other => format!("{}: {}", trailer::ALSO_CHECKED, sanitize_line(&other.title())),
        }));
        if header.origin.check_files.is_some() {
            trailers.push(format!("{}: {HIDDEN_FILES}", trailer::ALSO_CHECKED));
        }
        if checks.is_empty() {
            trailers.push(format!("{}: true", trailer::UNCHECKED));
        }
        trailers
    }
}

fn list_files(files: &[FileStat]) -> String {
    let listed = files.iter().take(MAX_LISTED_FILES);
    let mut listing: String =
        listed.map(|file| format!("  {}\n", sanitize_line(&file.to_string()))).collect();
    if files.len() > MAX_LISTED_FILES {
        listing += &format!("  and {} more\n", files.len() - MAX_LISTED_FILES);
    }
    listing
}

fn subject_from_items(names: &[String]) -> Option<String> {
    let first = names.first()?;
    let all = names.join("; ");
    let more = match names.len() - 1 {
        0 => String::new(),
        more => format!(" (and {})", text::count(more, "more item")),
    };
    let subject = if all.chars().count() <= MAX_SUBJECT_CHARS {
        all
    } else {
        text::clip(first, MAX_SUBJECT_CHARS - more.len()) + &more
    };
    // Git takes `#` for a comment and `fixup!` for a command.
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
        // `fixup!` and its kin are commands to `git rebase`.
        && !sentence.split(' ').next()?.ends_with('!');
    is_fit.then(|| sentence.to_owned())
}

fn subject_from_files(files: &[FileStat]) -> String {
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
        .map(|file| sanitize_line(file.renamed_from.as_ref().unwrap_or(&file.path)))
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
