//! The text that the queue writes: the agent's prompt and the pull request's description.

use std::fmt::Write;

use super::task::{Comment, Task};
use super::{Status, TaskHistory};
use crate::domain::{Charge, Oid};
use crate::text::{self, sanitize_for_forge, secrets};

/// The file in which the agent proposes follow-up tasks. The name is clawdup's.
pub const PROPOSALS_FILE: &str = ".clawdup.todo.json";
const MAX_COMMENT_BYTES: usize = 256 << 10;
const MAX_FLAGS: usize = 60;
/// GitHub's limit is 65,536.
const MAX_DESCRIPTION_CHARS: usize = 60_000;

/// Quotes untrusted text as an indented code block. No content can end one, and in one nothing is a
/// mention, a keyword, a link or an image. It is sanitized too, for where Markdown is not read.
pub fn quote(text: &str) -> String {
    let lines =
        sanitize(text.trim()).lines().map(|line| format!("    {line}\n")).collect::<String>();
    format!("\n\n{lines}\n")
}

/// Joins a comment's paragraphs into one line, and ends each as a sentence.
pub fn one_line(comment: &str) -> String {
    let paragraphs =
        comment.split("\n\n").map(|one| one.split_whitespace().collect::<Vec<_>>().join(" "));
    let join = |text: String, next: String| {
        let stop = if text.ends_with(['.', ':', '?', '!']) { "" } else { "." };
        format!("{text}{stop} {next}")
    };
    paragraphs.filter(|one| !one.is_empty()).reduce(join).unwrap_or_default()
}

/// Makes a short, safe title of untrusted text.
pub fn title(text: &str) -> String {
    text::clip(&sanitize(&text.split_whitespace().collect::<Vec<_>>().join(" ")), 200)
}

/// Breaks mentions, keywords, links and images, and withholds text that looks to hold a secret.
fn sanitize(text: &str) -> String {
    if secrets::find(text.as_bytes()).next().is_some() {
        return "(withheld, since it holds what looks like a secret)".into();
    }
    let text = sanitize_for_forge(text).replace("![", "! [").replace("/pull/", "/pull/ ");
    text.replace("<img", "< img")
}

/// The agent's prompt for a task. It may propose up to `follow_ups` new tasks.
pub fn prompt(task: &Task, comments: &[Comment], review: &[Comment], follow_ups: usize) -> String {
    let mut text = format!("# {}\n\n{}\n", task.title, task.description.trim());
    // An answer needs its question. The queue's other comments tell the agent nothing.
    let matters = |comment: &&Comment| {
        comment.marker().is_none_or(|marker| marker.status == Status::RequireInput)
    };
    let comments: Vec<&Comment> = comments.iter().filter(matters).collect();
    let review: Vec<&Comment> = review.iter().collect();
    text += &comment_section("Comments on the task", &comments);
    text += &comment_section("Review of the work so far, which is in the files already", &review);
    if follow_ups > 0 {
        text += &format!(
            "\n## Follow-up tasks\n\nYou may propose up to {follow_ups} for work that does not belong \
             in this task. List them in {PROPOSALS_FILE}, as [{{\"title\": \"...\", \"description\": \"...\"}}].\n"
        );
    }
    text
}

/// A section of the prompt with as many of the newest comments as fit. Empty if there are none.
fn comment_section(heading: &str, comments: &[&Comment]) -> String {
    if comments.is_empty() {
        return String::new();
    }
    let mut left_out = comments.len();
    let mut bytes = 0;
    for comment in comments.iter().rev() {
        bytes += comment.text.len();
        if bytes > MAX_COMMENT_BYTES {
            break;
        }
        left_out -= 1;
    }
    let mut text = format!("\n## {heading}, oldest first\n");
    if left_out > 0 {
        text += &format!("\n({left_out} earlier ones are left out.)\n");
    }
    for comment in &comments[left_out..] {
        let author = if comment.marker().is_some() { "ralphbox" } else { &comment.author };
        text += &format!("\n### {author}\n\n{}\n", comment.body());
    }
    text
}

/// What the agent said at the end of the round's work.
pub fn final_message(history: &TaskHistory) -> Option<&str> {
    let report = history.last_work()?.report.as_ref()?;
    if report.message.is_empty() { None } else { Some(&report.message) }
}

/// One round's part of the pull request's description.
pub fn round_section(history: &TaskHistory, commit: &Oid, ci_notice: &str) -> String {
    let runs = || history.runs_to_describe();
    let reports = || runs().filter_map(|run| run.report.as_ref());
    let mut text = format!(
        "{}### Round {}\n\nCommit {commit}. {ci_notice}\n\n",
        round_tag(history.round),
        history.round
    );
    let Some(last) = reports().last() else {
        return text
            + "This machine has no record of a run for it, so its cost and flags are unknown.\n";
    };
    let mut spent = Charge::default();
    runs().for_each(|run| spent += run.spent);
    let cost = if last.metered {
        format!("${:.2}, {} tokens", spent.cost_usd, spent.tokens.total())
    } else {
        "not metered".into()
    };
    let iterations: u32 = reports().map(|report| report.iterations).sum();
    let ids: Vec<String> = runs().map(|run| format!("`{}`", run.run)).collect();
    let table = "| Iterations | Cost | Runs |\n|---|---|---|";
    let _ = write!(text, "{table}\n| {iterations} | {cost} | {} |\n\n", ids.join(" "));
    text += &match &last.checks[..] {
        [] => "**Nothing was checked.**\n\n".to_owned(),
        checks => format!("These checks pass on a clean copy of it:{}", quote(&checks.join("\n"))),
    };
    text += &flag_list(reports().flat_map(|report| &report.flags));
    if let Some(message) = final_message(history) {
        text += &format!("The agent says:{}", quote(message));
    }
    text
}

/// Lists each flag once, up to a limit.
fn flag_list<'a>(all: impl Iterator<Item = &'a String>) -> String {
    let mut flags: Vec<String> = Vec::new();
    for flag in all.map(|flag| sanitize(flag)) {
        if !flags.contains(&flag) {
            flags.push(flag);
        }
    }
    if flags.is_empty() {
        return "The guards flagged nothing.\n\n".to_owned();
    }
    if flags.len() > MAX_FLAGS {
        let more = flags.len() - MAX_FLAGS;
        flags.truncate(MAX_FLAGS);
        flags.push(format!("and {more} more, which `ralphbox queue status --json` lists"));
    }
    format!("**Flagged:**{}", quote(&flags.join("\n")))
}

/// The hidden line that starts a round's section.
fn round_tag(round: u32) -> String {
    format!("\n<!-- ralphbox round {round} -->\n")
}

/// Whether a pull request's description has a section for this round and commit.
pub fn describes(description: &str, round: u32, commit: &Oid) -> bool {
    let description = description.replace("\r\n", "\n");
    description
        .split_once(&round_tag(round))
        .is_some_and(|(_, rest)| rest.contains(commit.as_str()))
}

/// Adds or replaces a round's section. Earlier rounds stay, and so does what people have added to
/// them.
pub fn with_section(description: &str, round: u32, section: &str) -> String {
    let description = description.replace("\r\n", "\n");
    let earlier = description.split(&round_tag(round)).next().unwrap_or_default().trim_end();
    let room = MAX_DESCRIPTION_CHARS.saturating_sub(section.chars().count());
    format!("{}\n{section}", text::clip(earlier, room))
}

#[cfg(test)]
mod tests {
    use pulldown_cmark::{Event, Parser, Tag, TagEnd};

    use super::*;

    #[test]
    fn nothing_that_an_agent_writes_gets_out_of_its_block() {
        let hostile =
            "@team Fixes #1\n```\n\n![x](http://a.test/x)\r<img src=y>\n</pre>\n\n# H\n[a]: b";
        let text = format!("It says:{}The end.", quote(hostile));
        let is_plain = |event: &Event| {
            matches!(
                event,
                Event::Text(_)
                    | Event::Start(Tag::Paragraph | Tag::CodeBlock(_))
                    | Event::End(TagEnd::Paragraph | TagEnd::CodeBlock)
            )
        };
        assert!(Parser::new(&text).all(|event| is_plain(&event)), "{text}");
        let starts = Parser::new(&text).filter(|event| matches!(event, Event::Start(_)));
        assert_eq!(starts.count(), 3);
        assert!(!["@team", "#1", "![", "<img"].iter().any(|live| text.contains(live)), "{text}");
    }

    #[test]
    fn a_round_replaces_only_its_own_section() {
        let section = |round, text: &str| round_tag(round) + text;
        let one =
            with_section("Task: x", 1, &section(1, &quote(&round_tag(2)))) + "A person's note.";
        let two = with_section(&with_section(&one, 2, &section(2, "old")), 2, &section(2, "new"));
        assert_eq!(two, format!("{one}\n{}", section(2, "new")));
    }

    #[test]
    fn the_newest_comments_are_kept_when_there_are_too_many() {
        let comment = |number: usize| Comment {
            author: format!("n{number}"),
            text: "x".repeat(100 << 10),
            at: std::time::SystemTime::UNIX_EPOCH,
        };
        let text = prompt(&Task::default(), &(0..50).map(comment).collect::<Vec<_>>(), &[], 0);
        assert!(text.contains("(48 earlier") && text.contains("### n49") && text.len() < 300 << 10);
    }
}
