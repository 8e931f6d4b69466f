//! What the agent is told of its last attempt.

use crate::config::policy::Phase;
use crate::domain::{Check, CheckRun, Claim, Collection, Guard, GuardRefusal, Verdict};
use crate::guest::protocol::WORKSPACE;
use crate::journal::RunState;
use crate::run::stop_rules::{StallStatus, stall_status};
use crate::text;

/// What the agent needs to know of the last iteration. Empty if all went well.
pub fn feedback(state: &RunState) -> String {
    let paragraphs = paragraphs(state);
    if paragraphs.is_empty() {
        return String::new();
    }
    format!("## The last iteration\n\n{}\n\n", paragraphs.join("\n\n"))
}

fn paragraphs(state: &RunState) -> Vec<String> {
    let mut paragraphs = Vec::new();
    let Some(last) = &state.last else { return paragraphs };
    let Some(verdict) = state.last_verdict() else { return paragraphs };
    let left_out = last.collection.iter().flat_map(left_out);

    if let Some(decision) = &last.decision {
        if decision.discard {
            paragraphs.push("The user discarded its changes. Try another way.".into());
        }
        if let Some(note) = &decision.note {
            paragraphs.push(format!("The user reviewed it, and says:\n\n{}", note.trim_end()));
        }
        if decision.discard {
            paragraphs.extend(left_out);
            return paragraphs;
        }
    }
    paragraphs.extend(verdict.remarks.iter().map(|remark| text::sanitize(remark)));
    if let Some(agent) = &last.agent
        && !agent.end.is_success()
    {
        paragraphs.push(format!(
            "The last iteration {} before it finished. Its edits are still there.",
            agent.end.describe(Phase::Agent, &state.header.settings)
        ));
    }
    if !verdict.refusals.is_empty() {
        let lines: String = verdict.refusals.iter().map(refusal_line).collect();
        paragraphs.push(format!("The work was refused before its checks:{lines}"));
    }
    paragraphs.extend(left_out);

    let failed = failures_that_count(state, verdict);
    if !failed.is_empty() && verdict.claim == Claim::Done && !state.header.settings.checks_suffice()
    {
        paragraphs.push("You said that the task was done, but the checks fail.".into());
    }
    paragraphs.extend(failed.into_iter().flat_map(|check| failure(state, check)));
    if !last.refused_hosts.is_empty() {
        let refused = last.refused_hosts.iter().take(8);
        let lines: String = refused.map(|(to, refusal)| format!("\n- {to}: {refusal}")).collect();
        paragraphs.push(format!("The network policy refused these, and will again:{lines}"));
    }
    if stall_status(state) == StallStatus::Warn {
        paragraphs.push("You are going in circles: the files have only been in states that they were in before. Try something different, or the run ends.".into());
    }
    paragraphs
}

/// A list item that says what a guard refused, and what to do about it.
fn refusal_line(refusal: &GuardRefusal) -> String {
    let remedy = match refusal.guard {
        Guard::Protected | Guard::Submodule => "It has been put back. Do not change it again.",
        Guard::WeakenedTests => "Undo that.",
        Guard::Notebook => "It has been put back. Only add to its end.",
        Guard::Method => "",
        Guard::Filter => "That is for the user to fix, so leave the file as it is.",
        Guard::Secret => "Remove the secret.",
        Guard::Size | Guard::Path => "Remove it, or add it to .gitignore.",
    };
    format!("\n- {}: {}. {remedy}", text::sanitize_line(&refusal.path), refusal.reason)
}

/// The failed checks that keep the work from going on. Before a workflow's last step, the run's own
/// checks do not.
fn failures_that_count<'a>(state: &RunState, verdict: &'a Verdict) -> Vec<&'a CheckRun> {
    let of_run = Check::of_run(&state.header.settings);
    let of_step = state.current_step().map_or(&[][..], |step| &step.checks);
    let mut failed = Vec::new();
    for run in verdict.checks.iter().filter(|run| !run.end.is_success()) {
        let is_among = |checks: &[Check]| checks.iter().any(|check| check.title() == run.command);
        if state.is_at_last_step() || is_among(of_step) || !is_among(&of_run) {
            failed.push(run);
        }
    }
    failed
}

/// Paragraphs on one failed check: its output, and how it did before the run.
fn failure(state: &RunState, check: &CheckRun) -> Vec<String> {
    if state.header.origin.check_files.is_some() {
        return vec![format!(
            "The check `{}` failed. It uses tests that you cannot see, and its output is withheld.",
            check.command
        )];
    }
    let output = format!(
        "The check `{}` {}:\n\n{}",
        check.command,
        check.end.describe(Phase::Checks, &state.header.settings),
        fenced(&check.excerpt)
    );
    let before = state.baseline.iter().flatten().find(|before| before.command == check.command);
    let Some(before) = before else { return vec![output] };
    let comparison = if before.end.is_success() {
        "It passed before the run began, so this failure is new.".into()
    } else if before.excerpt == check.excerpt {
        "It already failed like this before the run began. It must pass all the same.".into()
    } else {
        format!(
            "It already failed before the run began, and must pass all the same. It then said:\n\n{}",
            fenced(&tail(&before.excerpt))
        )
    };
    vec![output, comparison]
}

/// Paragraphs on the work that would not be in the result.
fn left_out(work: &Collection) -> Vec<String> {
    let mut paragraphs = Vec::new();
    let ignored: Vec<&String> = work.ignored_files().collect();
    if !ignored.is_empty() {
        paragraphs.push(format!(
            "These files are ignored, so they are neither checked nor kept, even if you add them to git: {}. If they \
             belong to the work, fix the rule that `git check-ignore -v` names.",
            text::sanitize_line(&text::list(&ignored, 20))
        ));
    }
    let unmerged: Vec<String> = work.side_work.unmerged().map(ToString::to_string).collect();
    if !unmerged.is_empty() {
        paragraphs.push(format!(
            "The files in {WORKSPACE} lack the changes in {}. Bring in whatever belongs to the task.",
            text::list(&unmerged, 20)
        ));
    }
    if let Some(folders) = work.side_work.list_lost_worktrees() {
        paragraphs.push(format!(
            "Your container ended suddenly. Any edits of the last iteration that you had not committed are gone from {folders}."
        ));
    }
    if work.side_work.is_outdated {
        paragraphs.push(
            "Your latest branches, stashes and worktrees could not be saved, and may be gone. Keep fewer and smaller ones.".into(),
        );
    }
    paragraphs
}

/// Puts output in a Markdown fence that it cannot close.
fn fenced(output: &str) -> String {
    let fence = "`".repeat(output.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!(
        "{fence}\n{}\n{fence}",
        if output.is_empty() { "(no output)".into() } else { text::sanitize(output) }
    )
}

fn tail(output: &str) -> String {
    let lines: Vec<&str> = output.lines().collect();
    lines[lines.len().saturating_sub(20)..].join("\n")
}
