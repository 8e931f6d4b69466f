//! What a workflow adds to the loop: a step's prompt, the words that end it, and the move to the next.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use globset::GlobBuilder;
use regex::Regex;

use crate::domain::step::{Conversation, RunKind, WorkflowStep};
use crate::domain::{Claim, Oid, RunConfig, Stop, StopCause};
use crate::git::Store;
use crate::guest::archive::as_path;
use crate::journal::RunState;
use crate::text::{self, template};

/// The index of the step to begin now: the first, or the one after a step that is done. It may be
/// past the last.
pub fn next_step(state: &RunState) -> Option<usize> {
    let Some((index, _)) = state.step else { return Some(0) };
    let verdict = state
        .last_verdict()
        .filter(|verdict| verdict.claim == Claim::Done && verdict.refusals.is_empty())?;
    // The whole run's checks hold back only the last step: an earlier one may be to write a failing test.
    let has_passed =
        |title| verdict.checks.iter().any(|run| run.command == title && run.end.is_success());
    let is_done = state.current_step()?.checks.iter().all(|check| has_passed(check.title()));
    is_done.then_some(index + 1)
}

/// Describes the first of the step's preconditions that `commit` does not meet.
pub fn unmet_precondition(
    step: &WorkflowStep,
    run: &RunConfig,
    store: &Store,
    commit: &Oid,
) -> Result<Option<String>> {
    if step.preconditions.is_empty() {
        return Ok(None);
    }
    let files = store.files(commit)?;
    let inside = files.iter().filter_map(|file| as_path(&file.path).strip_prefix(&run.folder).ok());
    let paths: BTreeSet<&Path> =
        inside.flat_map(Path::ancestors).filter(|path| !path.as_os_str().is_empty()).collect();
    for wanted in &step.preconditions {
        let glob =
            GlobBuilder::new(&wanted.pattern).literal_separator(true).build()?.compile_matcher();
        let found = paths.iter().filter(|path| glob.is_match(path)).count();
        if found < wanted.count {
            let needs = text::count(wanted.count, "file");
            return Ok(Some(format!(
                "{} needs {needs} matching `{}`, and there are {found}",
                step.name, wanted.pattern
            )));
        }
    }
    Ok(None)
}

/// Whether the next turn continues the conversation of the last one.
pub fn keeps_conversation(state: &RunState) -> bool {
    let is_first = state.step.is_none_or(|(_, began)| began == state.history.len());
    match state.current_step().map(|step| step.conversation) {
        None => state.header.settings.keep_conversation,
        Some(Conversation::Kept) => true,
        Some(Conversation::NewAtFirst) => !is_first,
        Some(Conversation::NewEachTurn) => false,
    }
}

/// A step's task text, with the message for a retry if it is one.
pub fn task(step: &WorkflowStep, retry: Option<&str>) -> String {
    let until = step.loop_until.as_ref().map(|until| &*until.message);
    let parts = [Some(&*step.system), retry, Some(&step.instructions), until];
    parts
        .into_iter()
        .flatten()
        .map(str::trim)
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}

/// The workflow's own message for success criteria that have just failed.
pub fn retry_message(state: &RunState) -> Option<String> {
    let (criteria, run) = state.failed_criteria()?;
    let RunKind::Workflow(workflow) = &state.header.purpose else { return None };
    let error: String = if state.header.origin.check_files.is_some() {
        "The criteria are not met.".into()
    } else {
        text::sanitize(&run.excerpt)
    };
    let mut parameters = workflow.parameters.clone();
    parameters.insert("error".into(), error.into());
    // The usual feedback has the failure too, so nothing is lost with a template that this error breaks.
    template::render(&template::environment(), criteria.retry_message.as_ref()?, &parameters).ok()
}

/// Stops a run whose success criteria have failed more often than they may.
pub fn out_of_retries(state: &RunState) -> Option<Stop> {
    let (criteria, run) = state
        .failed_criteria()
        .filter(|(criteria, _)| state.criteria_failures > criteria.max_retries)?;
    let last = text::clip(run.excerpt.lines().next_back().unwrap_or_default(), 200);
    let reason = format!(
        "the success criteria of {} failed {}: {last}",
        criteria.task,
        text::count(state.criteria_failures, "time")
    );
    Some(
        Stop::new(StopCause::OutOfRetries, reason)
            .hint("raise its max_retries, or resume for as many tries again"),
    )
}

/// What the final message of an agent that did not crash says of its step.
pub fn claim(message: &str, step: &WorkflowStep) -> Claim {
    static STATUS: LazyLock<Regex> = LazyLock::new(|| {
        let status = r"COMPLETION_STATUS\W*(COMPLETE|ERROR)\b";
        Regex::new(&format!(r"(?i)^\W*{status}|{status}\W*$")).expect("valid")
    });
    // Agents like to put their status in a code block.
    let all: Vec<&str> =
        message.lines().map(str::trim).filter(|line| !line.starts_with("```")).collect();
    let status = all.iter().rev().find_map(|line| STATUS.find(line));
    if status.is_some_and(|status| status.as_str().to_uppercase().contains("ERROR")) {
        let words: Vec<_> = all.iter().map(|line| STATUS.replace(line, "")).collect();
        let words =
            words.iter().flat_map(|line| line.split_whitespace()).collect::<Vec<_>>().join(" ");
        return Claim::Blocked(text::clip(
            format!("the agent reports an error in {}. {words}", step.name).trim(),
            1000,
        ));
    }
    let is_done = step.loop_until.as_ref().is_none_or(|until| declares(message, &until.status));
    if is_done { Claim::Done } else { Claim::Unfinished }
}

/// Whether the message declares this status. Only a few forms count, since there are endless ways
/// to deny a word: it stands alone, or after words such as "so I yield status", and nothing earlier
/// in its sentence casts doubt on it.
fn declares(message: &str, status: &str) -> bool {
    static DOUBT: LazyLock<Regex> = LazyLock::new(|| {
        let denial =
            r"not|never|cannot|neither|nor|without|unable|refus\w+|withh\w+|avoid\w*|instead";
        let delay = "soon|early|premature|yet|until|unless|before|if|when|once|whether|will|would|should|could|might|later|next|only";
        Regex::new(&format!(r"(?i)\b({denial}|{delay})\b|n['’]t\b|['’]ll\b")).expect("valid")
    });
    let prefix = r"(?:so|therefore|thus|i|we|am|now|yield(?:s|ing)?|declar(?:e|ing)|report(?:ing)?|return(?:ing)?|the|my|final|loop|status|completion_status|is)\b";
    let form = format!(
        r#"(?i)^(?:(?<before>.*)(?:[,;:—–]|\s-))?[\s*_`"'>#-]*(?:{prefix}[\s*_`"':=]*)*(?<word>{})[\s*_`"'.!]*(?:$|,?\s(?:as|because|since)\s)"#,
        regex::escape(status)
    );
    let Ok(form) = Regex::new(&form) else { return false };
    // A line that ends in a colon goes on in the next.
    let prose = text::prose_lines(message)
        .flatten()
        .filter(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
        .replace(":\n", ": ");
    // The footer asks for this line after every turn.
    let lines = prose.lines().filter(|line| {
        !line.to_uppercase().replace(['*', '`', ' '], "").ends_with("COMPLETION_STATUS:COMPLETE")
    });
    lines
        .flat_map(|line| line.split_inclusive(". "))
        .filter_map(|sentence| form.captures(sentence.trim()))
        .any(|found| {
            let before = found.name("before").map_or("", |before| before.as_str());
            // In another case, it may be just an ordinary word: "first part: done".
            let is_meant = found["word"] == *status
                || before.is_empty()
                || before.to_lowercase().ends_with("status");
            is_meant && !DOUBT.is_match(before)
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::step::LoopUntil;

    fn claim_for(status: Option<&str>, message: &str) -> Claim {
        let step = WorkflowStep {
            name: "dig".into(),
            system: String::new(),
            instructions: String::new(),
            loop_until: status
                .map(|status| LoopUntil { status: status.into(), message: String::new() }),
            conversation: Conversation::Kept,
            preconditions: Vec::new(),
            checks: Vec::new(),
        };
        claim(message, &step)
    }

    #[test]
    fn a_status_word_ends_a_loop_only_where_it_is_meant() {
        for message in [
            "NO_MORE",
            "**no_more**\nCOMPLETION_STATUS: COMPLETE",
            "Status: NO_MORE",
            "COMPLETION_STATUS: NO_MORE",
            "I found nothing. I yield NO_MORE.",
            "Yielding status NO_MORE as there is no more to find.",
            "No leads are left, so NO_MORE",
            "**Status:** `no_more`",
        ] {
            assert_eq!(claim_for(Some("NO_MORE"), message), Claim::Done, "{message}");
        }
        for message in [
            "This is not NO_MORE",
            "I can't say NO_MORE",
            "NO_MORE does not apply",
            "NO_MORE: false",
            "NO_MORE?",
            "NOT_NO_MORE",
            "If all is read, then yield NO_MORE",
            "I'll say NO_MORE next time",
            "```\nNO_MORE\n```",
            "Status: not NO_MORE",
            "It is too soon to say NO_MORE.",
            "Three leads remain, so I am withholding NO_MORE.",
            "Next: read two, then yield NO_MORE.",
            "I have not read sec. 3 so NO_MORE is wrong.",
            "- [ ] NO_MORE",
            "I am not yielding this status:\nNO_MORE",
            "Part one: no_more",
            "",
        ] {
            assert_eq!(claim_for(Some("NO_MORE"), message), Claim::Unfinished, "{message}");
        }
        assert_eq!(
            claim_for(Some("COMPLETE"), "Part one is complete.\nCOMPLETION_STATUS: COMPLETE"),
            Claim::Unfinished
        );
    }

    #[test]
    fn an_error_status_blocks_and_a_missing_one_does_not() {
        assert_eq!(claim_for(None, "Written."), Claim::Done);
        assert_eq!(claim_for(None, "I need not say COMPLETION_STATUS: ERROR here."), Claim::Done);
        let blocked = Claim::Blocked("the agent reports an error in dig. No data.".into());
        assert_eq!(claim_for(None, "No data.\n```\nCOMPLETION_STATUS: ERROR\n```"), blocked);
    }
}
