//! What the agent is told of its last attempt.

use std::fmt::Write;

use crate::config::policy::Phase;
use crate::domain::{Check, CheckRun, Claim, Collection, Guard};
use crate::guest::protocol::WORKSPACE;
use crate::journal::RunState;
use crate::run::stop_rules::{StallStatus, stall_status};
use crate::text;

/// What the agent needs to know of the last iteration. Empty if all went well.
pub fn feedback(state: &RunState) -> String {
    let (settings, mut text) = (&state.header.settings, String::new());
    let mut say =
        |paragraph: String| write!(text, "{paragraph}\n\n").expect("a string takes any text");
    let is_hidden = state.header.origin.check_files.is_some();
    let Some((last, verdict)) = state.last.as_ref().zip(state.last_verdict()) else {
        return String::new();
    };

    if let Some(decision) = &last.decision {
        let note = decision
            .note
            .as_ref()
            .map(|note| format!("\n\nThe user reviewed it, and says:\n\n{note}"));
        if decision.discard {
            let gone = "The user discarded its changes. Try another way.";
            say(format!("{gone}{}", note.unwrap_or_default()));
            last.collection.iter().flat_map(left_out).for_each(say);
            return format!("## The last iteration\n\n{text}");
        }
        note.into_iter().for_each(|note| say(note.trim().to_owned()));
    }
    verdict.remarks.iter().for_each(|remark| say(text::sanitize(remark)));
    if let Some(agent) = last.agent.as_ref().filter(|agent| !agent.end.is_success()) {
        say(format!(
            "The last iteration {} before it finished. Its edits are still there.",
            agent.end.describe(Phase::Agent, settings)
        ));
    }
    if !verdict.refusals.is_empty() {
        let lines = verdict.refusals.iter().map(|refusal| {
            let remedy = match refusal.guard {
                Guard::Protected | Guard::Submodule => {
                    "It has been put back. Do not change it again."
                }
                Guard::WeakenedTests => "Undo that.",
                Guard::Notebook => "It has been put back. Only add to its end.",
                Guard::Method => "",
                Guard::Filter => "That is for the user to fix, so leave the file as it is.",
                Guard::Secret => "Remove the secret.",
                Guard::Size | Guard::Path => "Remove it, or add it to .gitignore.",
            };
            format!("\n- {}: {}. {remedy}", text::sanitize_line(&refusal.path), refusal.reason)
        });
        say(format!("The work was refused before its checks:{}", lines.collect::<String>()));
    }
    last.collection.iter().flat_map(left_out).for_each(&mut say);
    let shared: Vec<String> = Check::of_run(settings).iter().map(Check::title).collect();
    let is_own = |check: &CheckRun| {
        state
            .current_step()
            .is_some_and(|step| step.checks.iter().any(|own| own.title() == check.command))
    };
    let holds_back = |check: &CheckRun| {
        state.is_at_last_step() || is_own(check) || !shared.contains(&check.command)
    };
    let failed: Vec<&CheckRun> = verdict
        .checks
        .iter()
        .filter(|check| !check.end.is_success() && holds_back(check))
        .collect();
    if !failed.is_empty() && verdict.claim == Claim::Done && !settings.checks_suffice() {
        say("You said that the task was done, but the checks fail.".into());
    }
    for check in failed {
        if is_hidden {
            say(format!(
                "The check `{}` failed. It uses tests that you cannot see, and its output is withheld.",
                check.command
            ));
            continue;
        }
        say(format!(
            "The check `{}` {}:\n\n{}",
            check.command,
            check.end.describe(Phase::Checks, settings),
            fenced(&check.excerpt)
        ));
        match state.baseline.iter().flatten().find(|before| before.command == check.command) {
            Some(before) if before.end.is_success() => {
                say("It passed before the run began, so this failure is new.".into())
            }
            Some(before) if before.excerpt == check.excerpt => {
                say("It already failed like this before the run began. It must pass all the same."
                    .into())
            }
            Some(before) => say(format!(
                "It already failed before the run began, and must pass all the same. It then said:\n\n{}",
                fenced(&tail(&before.excerpt))
            )),
            None => {}
        }
    }
    if !last.refused_hosts.is_empty() {
        let lines =
            last.refused_hosts.iter().take(8).map(|(to, refusal)| format!("\n- {to}: {refusal}"));
        say(format!(
            "The network policy refused these, and will again:{}",
            lines.collect::<String>()
        ));
    }
    if stall_status(state) == StallStatus::Warn {
        say("You are going in circles: the files have only been in states that they were in before. Try something different, or the run ends.".into());
    }
    if text.is_empty() { text } else { format!("## The last iteration\n\n{text}") }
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

/// In a fence that the output cannot close.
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
