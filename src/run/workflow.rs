//! What a workflow adds to the loop: a step's prompt, the words that end it, and the move to the next.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use globset::GlobBuilder;
use regex::Regex;

use super::session::Session;
use crate::guest::archive::as_path;
use crate::journal::event::{Brief, Claim, Outcome, Stop};
use crate::journal::purpose::{Conversation, Purpose, Step};
use crate::journal::{Event, Oid, RunState};
use crate::text::{self, shell_word, template};
use crate::workspace::Store;

impl Session {
    /// Begins the first step, or the next if this one is done. Stops at a precondition that fails.
    pub(super) fn advance_workflow(&self) -> Result<Option<Stop>> {
        let (next, work) = self.journal.read(|state| (next_step(state), state.work.clone()));
        let Some((index, step)) =
            next.and_then(|index| Some((index, self.start.purpose.steps().get(index)?)))
        else {
            return Ok(None);
        };
        if let Some(reason) = unmet_precondition(step, &self.start, &self.store, &work)? {
            let hint = format!(
                "`apply --partial` takes the work so far; add what is missing, then run with --resume-from {}",
                shell_word(&step.name)
            );
            return Ok(Some(Stop::new(Outcome::Blocked, reason).hint(hint)));
        }
        self.journal.record(Event::StepStarted { step: index }).map(|()| None)
    }
}

fn next_step(state: &RunState) -> Option<usize> {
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

pub fn unmet_precondition(
    step: &Step,
    run: &Brief,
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

pub fn keeps_conversation(state: &RunState) -> bool {
    let is_first = state.step.is_none_or(|(_, began)| began == state.history.len());
    match state.current_step().map(|step| step.conversation) {
        None => state.start.settings.keep_conversation,
        Some(Conversation::Kept) => true,
        Some(Conversation::NewAtFirst) => !is_first,
        Some(Conversation::NewEachTurn) => false,
    }
}

pub fn task(step: &Step, retry: Option<&str>) -> String {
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

pub fn retry_message(state: &RunState) -> Option<String> {
    let ((criteria, run), Purpose::Workflow(workflow)) =
        (state.failed_criteria()?, &state.start.purpose)
    else {
        return None;
    };
    let (mut parameters, is_hidden) =
        (workflow.parameters.clone(), state.start.origin.check_files.is_some());
    parameters.insert(
        "error".into(),
        if is_hidden { "The criteria are not met.".into() } else { text::defuse(&run.excerpt) }
            .into(),
    );
    // The usual feedback has the failure too, so nothing is lost with a template that this error breaks.
    template::render(&template::environment(), criteria.retry_message.as_ref()?, &parameters).ok()
}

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
        Stop::new(Outcome::Stuck, reason)
            .hint("raise its max_retries, or resume for as many tries again"),
    )
}

/// What the final message of an agent that did not crash says of its step.
pub fn claim(message: &str, step: &Step) -> Claim {
    static STATUS: LazyLock<Regex> = LazyLock::new(|| {
        let status = r"COMPLETION_STATUS\W*(COMPLETE|ERROR)\b";
        Regex::new(&format!(r"(?i)^\W*{status}|{status}\W*$")).expect("valid")
    });
    let lines: Vec<&str> = text::prose_lines(message).flatten().collect();
    let status = lines.iter().rev().find_map(|line| STATUS.find(line));
    if status.is_some_and(|status| status.as_str().to_uppercase().contains("ERROR")) {
        let words = STATUS
            .replace(lines.join(" ").trim(), "")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        return Claim::Blocked(text::clip(
            format!("the agent reports an error in {}. {words}", step.name).trim(),
            1000,
        ));
    }
    let is_done = step
        .loop_until
        .as_ref()
        .is_none_or(|until| lines.iter().any(|line| declares(line, &until.status)));
    if is_done { Claim::Done } else { Claim::Unfinished }
}

/// The word on a line of its own counts in any case. In a sentence it must be spelt as given, and
/// be neither denied, put off nor asked about.
fn declares(line: &str, status: &str) -> bool {
    static DOUBT: LazyLock<Regex> = LazyLock::new(|| {
        let words = "not|no|non|never|cannot|neither|nor|without|unable|refuse|avoid|instead|rather|premature|early|far|\
                     almost|nearly|false|yet|until|unless|before|if|when|once|whether|will|would|should|could|might|later|only";
        Regex::new(&format!(r"(?i)\b({words})\b|n['’]t\b|['’]ll\b|\?")).expect("valid")
    });
    let bare =
        |text: &str| text.trim_matches(|c: char| !c.is_alphanumeric() && c != '?').to_lowercase();
    let (label, value) =
        line.split_once(':').map_or((String::new(), line), |(label, value)| (bare(label), value));
    // The footer asks for that line after every turn.
    if label == "completion_status" && bare(value) == "complete" {
        return false;
    }
    if bare(line) == bare(status)
        || label.ends_with("status") && !DOUBT.is_match(&label) && bare(value) == bare(status)
    {
        return true;
    }
    let is_edge = |c: Option<char>| c.is_none_or(|c| !c.is_alphanumeric() && c != '_');
    line.split_inclusive(['.', '!', '?']).any(|sentence| {
        sentence.split_once(status).is_some_and(|(before, after)| {
            is_edge(before.chars().next_back())
                && is_edge(after.chars().next())
                && !before.contains("COMPLETION_STATUS")
                && !DOUBT.is_match(before)
                && !DOUBT.is_match(after)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::purpose::LoopUntil;

    fn claim_for(status: Option<&str>, message: &str) -> Claim {
        let step = Step {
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
        assert_eq!(claim_for(None, "No data.\nCOMPLETION_STATUS: ERROR"), blocked);
    }
}
