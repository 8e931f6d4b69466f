//! What the queue writes: the agent's task, commit messages and the pull request.

use std::fmt::Write;

use super::ledger::TaskHistory;
use super::task::{Comment, Status, Task};
use crate::journal::Oid;
use crate::journal::event::Charge;
use crate::text::{self, defuse_for_forge, secrets};

/// clawdup's name for it.
pub const PROPOSALS_FILE: &str = ".clawdup.todo.json";
const MAX_COMMENT_BYTES: usize = 256 << 10;
const MAX_FLAGS: usize = 60;
/// GitHub's limit is 65,536.
const MAX_DESCRIPTION_CHARS: usize = 60_000;

/// Text that the queue did not write, as an indented code block. No content can end one, and in
/// one nothing is a mention, a keyword, a link or an image. Where Markdown is not read, those are
/// broken too.
pub fn quote(text: &str) -> String {
    let lines =
        harmless(text.trim()).lines().map(|line| format!("    {line}\n")).collect::<String>();
    format!("\n\n{lines}\n")
}

/// A comment as running text, in which a quoted sentence still has its end.
pub fn one_line(comment: &str) -> String {
    let paragraphs =
        comment.split("\n\n").map(|one| one.split_whitespace().collect::<Vec<_>>().join(" "));
    let join = |text: String, next: String| {
        let stop = if text.ends_with(['.', ':', '?', '!']) { "" } else { "." };
        format!("{text}{stop} {next}")
    };
    paragraphs.filter(|one| !one.is_empty()).reduce(join).unwrap_or_default()
}

pub fn title(text: &str) -> String {
    text::clip(&harmless(&text.split_whitespace().collect::<Vec<_>>().join(" ")), 200)
}

fn harmless(text: &str) -> String {
    if secrets::find(text.as_bytes()).next().is_some() {
        return "(withheld, since it holds what looks like a secret)".into();
    }
    let text = defuse_for_forge(text).replace("![", "! [").replace("/pull/", "/pull/ ");
    text.replace("<img", "< img")
}

pub fn prompt(task: &Task, comments: &[Comment], review: &[Comment], follow_ups: usize) -> String {
    let mut text = format!("# {}\n\n{}\n", task.title, task.description.trim());
    // An answer needs its question. The queue's other comments tell the agent nothing.
    let matters = |comment: &&Comment| {
        comment.marker().is_none_or(|marker| marker.status == Status::RequireInput)
    };
    let sections = [
        ("Comments on the task", comments.iter().filter(matters).collect::<Vec<_>>()),
        ("Review of the work so far, which is in the files already", review.iter().collect()),
    ];
    for (heading, comments) in sections.iter().filter(|(_, comments)| !comments.is_empty()) {
        let mut room = MAX_COMMENT_BYTES;
        let fits = |comment: &&&Comment| {
            room.checked_sub(comment.text.len()).inspect(|left| room = *left).is_some()
        };
        let left_out = comments.len() - comments.iter().rev().take_while(fits).count();
        text += &format!("\n## {heading}, oldest first\n");
        text.extend((left_out > 0).then(|| format!("\n({left_out} earlier ones are left out.)\n")));
        for comment in &comments[left_out..] {
            let author = if comment.marker().is_some() { "ralphbox" } else { &comment.author };
            text += &format!("\n### {author}\n\n{}\n", comment.words());
        }
    }
    text.extend((follow_ups > 0).then(|| {
        format!(
            "\n## Follow-up tasks\n\nYou may propose up to {follow_ups} for work that does not belong \
             in this task. List them in {PROPOSALS_FILE}, as [{{\"title\": \"...\", \"description\": \"...\"}}].\n"
        )
    }));
    text
}

/// Ties a commit to its task and round, so that the branch itself shows what has been done.
pub struct Stamp {
    /// The line that names the task and its text.
    pub task: String,
    pub round: u32,
    pub skips_ci: bool,
}

impl Stamp {
    pub fn task_line(key: &str, task: &Task) -> String {
        format!("Ralphbox-Task: {key} {}", task.digest())
    }

    /// `message` ends in trailers.
    pub fn onto(&self, message: &str, tree: &Oid) -> String {
        let (subject, rest) = message.split_once('\n').unwrap_or((message, ""));
        let skip = if self.skips_ci { " [skip ci]" } else { "" };
        format!("{subject}{skip}\n{rest}{}\nRalphbox-Round: {} {tree}\n", self.task, self.round)
    }

    /// The tree shows that nobody has amended the commit since.
    pub fn is_on(&self, message: &str, tree: &Oid) -> bool {
        let mut lines = message.lines().rev();
        let round = lines.next().and_then(|line| {
            line.strip_prefix("Ralphbox-Round: ")?.strip_suffix(tree.as_str())?.trim().parse().ok()
        });
        round >= Some(self.round) && lines.next() == Some(&self.task)
    }
}

/// What the agent said at the end of the round's work.
pub fn last_words(history: &TaskHistory) -> Option<&str> {
    Some(&*history.last_work()?.report.as_ref()?.message).filter(|message| !message.is_empty())
}

/// One round's part of the pull request's description.
pub fn round_section(history: &TaskHistory, commit: &Oid, about_ci: &str) -> String {
    let runs = || history.runs_to_describe();
    let reports = || runs().filter_map(|run| run.report.as_ref());
    let mut text = format!(
        "{}### Round {}\n\nCommit {commit}. {about_ci}\n\n",
        tag(history.round),
        history.round
    );
    let Some(last) = reports().last() else {
        return text
            + "This machine has no record of a run for it, so its cost and flags are unknown.\n";
    };
    let mut spent = Charge::default();
    runs().for_each(|run| spent += run.spent);
    let cost = match last.metered {
        true => format!("${:.2}, {} tokens", spent.cost_usd, spent.tokens.total()),
        false => "not metered".into(),
    };
    let iterations: u32 = reports().map(|report| report.iterations).sum();
    let ids: Vec<String> = runs().map(|run| format!("`{}`", run.run)).collect();
    let table = "| Iterations | Cost | Runs |\n|---|---|---|";
    let _ = write!(text, "{table}\n| {iterations} | {cost} | {} |\n\n", ids.join(" "));
    text += &match &last.checks[..] {
        [] => "**Nothing was checked.**\n\n".to_owned(),
        checks => format!("These checks pass on a clean copy of it:{}", quote(&checks.join("\n"))),
    };
    let mut flags: Vec<String> = Vec::new();
    for flag in reports().flat_map(|report| &report.flags).map(|flag| harmless(flag)) {
        flags.extend((!flags.contains(&flag)).then_some(flag));
    }
    let more = flags.len().saturating_sub(MAX_FLAGS);
    flags.truncate(MAX_FLAGS);
    flags.extend(
        (more > 0).then(|| format!("and {more} more, which `ralphbox queue status --json` lists")),
    );
    text += &match &flags[..] {
        [] => "The guards flagged nothing.\n\n".to_owned(),
        flags => format!("**Flagged:**{}", quote(&flags.join("\n"))),
    };
    text.extend(last_words(history).map(|words| format!("The agent says:{}", quote(words))));
    text
}

fn tag(round: u32) -> String {
    format!("\n<!-- ralphbox round {round} -->\n")
}

pub fn describes(description: &str, round: u32, commit: &Oid) -> bool {
    let description = description.replace("\r\n", "\n");
    description.split_once(&tag(round)).is_some_and(|(_, rest)| rest.contains(commit.as_str()))
}

/// Earlier rounds stay, and so does what people have added to them.
pub fn with_section(description: &str, round: u32, section: &str) -> String {
    let description = description.replace("\r\n", "\n");
    let earlier = description.split(&tag(round)).next().unwrap_or_default().trim_end();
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
    fn a_stamp_holds_for_its_own_round_text_and_tree() {
        let [tree, other]: [Oid; 2] = ["a", "b"].map(|digit| digit.repeat(40).try_into().unwrap());
        let stamp = |task: &str, round| Stamp { task: task.into(), round, skips_ci: true };
        let message = stamp("T: 1", 2).onto("Add it\n\nRalphbox-Run: 1\n", &tree);
        assert!(message.starts_with("Add it [skip ci]\n\nRalphbox-Run: 1\nT: 1\n"));
        assert!(stamp("T: 1", 2).is_on(&message, &tree));
        assert!(!stamp("T: 1", 2).is_on(&message, &other));
        assert!(!stamp("T: 1", 3).is_on(&message, &tree));
        assert!(!stamp("T: 2", 2).is_on(&message, &tree));
    }

    #[test]
    fn a_round_replaces_only_its_own_section() {
        let section = |round, text: &str| tag(round) + text;
        let one = with_section("Task: x", 1, &section(1, &quote(&tag(2)))) + "A person's note.";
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
