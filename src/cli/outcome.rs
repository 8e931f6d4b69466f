//! Prints how a run ended, and chooses the exit code.

use std::process::ExitCode;

use anyhow::Result;

use super::apply;
use crate::domain::{Outcome, RunSummary, Tokens};
use crate::error::{UserError, UserErrorKind};
use crate::git::Store;
use crate::journal::RunState;
use crate::ops::{Finished, is_apply_due};
use crate::view::{self, Line, Terminal};

/// Whether the error is a mistake of the user's, for which the exit code is 2.
pub fn is_bad_input(error: &anyhow::Error) -> bool {
    UserError::of(error).is_some_and(|problem| problem.kind == UserErrorKind::Input)
}

/// Carries out `--apply`, and prints how the run ended, or that it never began.
pub(super) fn report(
    finished: Result<Option<Finished>>,
    json: bool,
    terminal: &Terminal,
) -> Result<ExitCode> {
    terminal.clear_status();
    let Finished { folder, journal, stop, .. } = match &finished {
        Ok(Some(finished)) => finished,
        Ok(None) => {
            return never_began(
                Outcome::Interrupted,
                "it was stopped before it began".into(),
                json,
            );
        }
        Err(error) => {
            if !is_bad_input(error) {
                never_began(Outcome::Error, format!("{error:#}"), json)?;
            }
            return finished.map(|_| ExitCode::FAILURE);
        }
    };
    let applied = if journal.read(|state| is_apply_due(state, stop)) {
        apply::to_checkout(folder, journal)
    } else {
        Ok(Vec::new())
    };
    let state = journal.read(RunState::clone);
    let stop = stop.clone();
    let store = Store::open(folder);
    // The run's lock goes first: a pager may take the summary much later.
    drop(finished);
    let mut lines = view::summarize(&state, &stop, &store)?;
    if let Ok(applied) = &applied {
        lines.extend_from_slice(applied);
    }
    terminal.print(&[Line::default()]);
    // The exit code tells the outcome, whether or not anyone reads this.
    if json || stop.outcome == Outcome::Error {
        terminal.print(&lines);
    } else {
        let _ = view::print(&lines);
    }
    if json {
        let _ = view::print_json(&state.summary(&stop));
    }
    applied?;
    Ok(stop.outcome.exit_code().into())
}

fn never_began(outcome: Outcome, reason: String, json: bool) -> Result<ExitCode> {
    if json {
        let tokens = Tokens::default();
        view::print_json(&RunSummary {
            run: None,
            outcome,
            reason,
            iterations: 0,
            branch: None,
            commit: None,
            checked: false,
            cost_usd: None,
            tokens,
        })?;
    }
    Ok(outcome.exit_code().into())
}
