//! Reads whether the agent is done or blocked. Only its final message and the files can say so.

use crate::config::Settings;
use crate::config::until::Until;
use crate::domain::Claim;
use crate::text::{self, prose_lines};

const DEFAULT_PROMISE: &str = "COMPLETE";
/// The line that the agent adds to the prompt file, with `--until marker`.
pub const MARKER: &str = "- [x] TASK_COMPLETE";

/// The line that the agent is asked to end with.
pub fn promise_tag(settings: &Settings) -> String {
    match settings.completion_promise.as_deref().unwrap_or(DEFAULT_PROMISE) {
        tagged if tagged.starts_with("<promise>") => tagged.to_owned(),
        text => format!("<promise>{text}</promise>"),
    }
}

/// What the files say about completion.
#[derive(Clone, Copy, Default)]
pub struct FileSignals {
    /// The prompt file has gained a marker.
    pub has_marker: bool,
    pub is_list_finished: bool,
}

/// What the agent claims, by its final message, the files and the `--until` conditions.
pub fn read(message: &str, files: FileSignals, settings: &Settings) -> Claim {
    let last =
        prose_lines(message).filter(|line| *line != Some("")).last().flatten().unwrap_or_default();
    if last.ends_with("</blocked>")
        && let Some(reason) = blocked_reason(message)
    {
        return Claim::Blocked(reason);
    }
    let is_promised =
        last == promise_tag(settings) || Some(last) == settings.completion_promise.as_deref();
    let holds = |condition: &Until| match condition {
        Until::Promise => is_promised,
        Until::Marker => files.has_marker,
        Until::Plan(_) | Until::Prd(_) | Until::Bdd(_) => files.is_list_finished,
        Until::Checks => true,
    };
    let is_done = if settings.until.is_empty() {
        is_promised || files.has_marker
    } else {
        settings.until.iter().all(holds)
    };
    if is_done { Claim::Done } else { Claim::Unfinished }
}

/// The text in the `<blocked>` element that ends the message, if that begins on a line of its own.
fn blocked_reason(message: &str) -> Option<String> {
    let (before, reason) =
        message.trim_end().strip_suffix("</blocked>")?.rsplit_once("<blocked>")?;
    if !before.rsplit('\n').next()?.trim().is_empty() {
        return None;
    }
    Some(text::clip(&reason.split_whitespace().collect::<Vec<_>>().join(" "), 1000))
}

/// Counts the ticked completion markers outside code blocks.
pub fn count_markers(prompt_file: &str) -> usize {
    let is_marker = |line: &&str| {
        let item = line.strip_prefix(['-', '*', '+']).unwrap_or(line).trim_start();
        ["[x]", "[X]"].iter().any(|ticked| {
            item.strip_prefix(ticked).is_some_and(|rest| rest.trim() == "TASK_COMPLETE")
        })
    };
    prose_lines(prompt_file).flatten().filter(is_marker).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TAG: &str = "<promise>COMPLETE</promise>";

    const MARKED: FileSignals = FileSignals { has_marker: true, is_list_finished: false };

    fn claim(message: &str) -> Claim {
        read(&message.replace("TAG", TAG), FileSignals::default(), &Settings::default())
    }

    #[test]
    fn the_promise_counts_only_as_the_whole_last_line() {
        for message in [
            "TAG",
            "Done.\nTAG\r\n",
            "Done.\n  TAG  \n\n\n",
            "```\ncode\n```\nTAG",
            "```a``` b\nTAG",
        ] {
            assert_eq!(claim(message), Claim::Done, "{message:?}");
        }
        for message in [
            "I can't say TAG yet",
            "TAG\nbut one test fails",
            "```\nTAG\n```",
            "~~~md\nTAG",
            "````\n```\nTAG",
            "`TAG`",
            "all done, setup complete",
            "COMPLETE",
            "",
        ] {
            assert_eq!(claim(message), Claim::Unfinished, "{message:?}");
        }
    }

    #[test]
    fn a_promise_that_the_user_chose_also_counts_bare() {
        let settings =
            Settings { completion_promise: "SHIP IT".parse().ok(), ..Settings::default() };
        assert_eq!(read("SHIP IT", FileSignals::default(), &settings), Claim::Done);
        assert_eq!(
            read("<promise>SHIP IT</promise>", FileSignals::default(), &settings),
            Claim::Done
        );
        assert_eq!(read(TAG, FileSignals::default(), &settings), Claim::Unfinished);
    }

    #[test]
    fn every_named_condition_must_hold() {
        let settings =
            Settings { until: vec![Until::Promise, Until::Marker], ..Settings::default() };
        assert_eq!(
            [read(TAG, FileSignals::default(), &settings), read("", MARKED, &settings)],
            [Claim::Unfinished, Claim::Unfinished]
        );
        assert_eq!(read(TAG, MARKED, &settings), Claim::Done);
    }

    #[test]
    fn blocked_carries_its_reason() {
        assert_eq!(
            claim("Stuck.\n<blocked> Which\ndatabase? </blocked>"),
            Claim::Blocked("Which database?".into())
        );
        assert_eq!(claim("I will not say <blocked>x</blocked>"), Claim::Unfinished);
    }

    #[test]
    fn only_a_ticked_marker_on_its_own_line_counts() {
        assert_eq!(
            count_markers("- [x] TASK_COMPLETE\r\n[x] TASK_COMPLETE\n* [X] TASK_COMPLETE "),
            3
        );
        assert_eq!(
            count_markers(
                "- [ ] TASK_COMPLETE\nAdd - [x] TASK_COMPLETE\n```\n- [x] TASK_COMPLETE\n```"
            ),
            0
        );
    }
}
