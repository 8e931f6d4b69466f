//! Decides what a task needs next, as a pure function of the tracker, the forge and the audit log.

use std::time::Duration;

use super::Status;
use super::forge::PullRequest;
use super::marker::Marker;
use super::task::{Comment, Task};

/// A tracker may date a task's last change a little after the comment that was that change.
const SAME_MOMENT: Duration = Duration::from_secs(5);

/// Everything that the decision depends on.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub task: Task,
    pub comments: Vec<Comment>,
    /// The marker of the queue's last comment.
    pub marker: Option<Marker>,
    pub round_record: RoundRecord,
    pub branch: String,
    pub branch_state: BranchState,
}

impl Facts {
    /// The last comment that the queue posted.
    pub fn last_own_comment(&self) -> Option<&Comment> {
        self.comments.iter().rfind(|comment| comment.marker().is_some())
    }
}

/// What the audit log knows of the marker's round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RoundRecord {
    #[default]
    Unknown,
    Open,
    Ended,
}

/// What has become of the task's branch.
#[derive(Clone, Debug, Default)]
pub enum BranchState {
    /// It has no pull request.
    #[default]
    NoPullRequest,
    Open {
        pull: Box<PullRequest>,
        review: Vec<Comment>,
        /// Whether it adds nothing to the marker's commit. Asked only if the task may be merged.
        is_checked: bool,
    },
    Closed,
    Merged,
}

/// What the queue does next for a task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    /// Begin a new round.
    Begin {
        merges_only: bool,
    },
    /// Continue the round that the marker opened.
    Continue,
    /// Set the status that the round's last comment announced.
    FinishRound(Status),
    /// End the round, since someone moved the task during it.
    Leave,
    /// Mark the task complete, since its branch was merged.
    Complete,
    /// Merge its pull request.
    Merge,
    /// Give the task this status, with this reason.
    SetStatus(Status, &'static str),
}

impl Action {
    pub fn needs_sandbox(&self) -> bool {
        matches!(self, Self::Begin { .. } | Self::Continue)
    }
}

/// Decides what the task needs next. `may_merge` is whether `--auto-merge` is on.
pub fn next_action(facts: &Facts, may_merge: bool) -> Action {
    let status = facts.task.status;
    let is_claimed = facts.round_record == RoundRecord::Open;
    let begin = Action::Begin { merges_only: false };
    match (status, &facts.marker) {
        (Status::InProgress | Status::ToDo, Some(marker)) if marker.is_open() => Action::Continue,
        // The claim's comment comes before its status.
        (Status::InReview | Status::Approved, Some(marker)) if marker.is_open() && !is_claimed => {
            Action::Continue
        }
        (_, Some(marker)) if marker.is_open() => Action::Leave,
        (Status::InProgress, Some(marker)) if lacks_final_status(facts, marker) => {
            Action::FinishRound(marker.status)
        }
        (Status::InProgress, None) if is_claimed => begin,
        // A task in progress that the queue did not claim is some person's.
        (Status::InProgress | Status::Complete | Status::Elsewhere, _) => Action::Nothing,
        (Status::ToDo, _) => begin,
        _ => after_delivery(facts, may_merge),
    }
}

/// Whether the queue was killed between a round's last comment and setting its status.
fn lacks_final_status(facts: &Facts, marker: &Marker) -> bool {
    if marker.status == Status::Elsewhere {
        return false;
    }
    match facts.round_record {
        RoundRecord::Open => true,
        RoundRecord::Ended => false,
        // If the task changed after the comment, a person put it in progress.
        RoundRecord::Unknown => facts
            .last_own_comment()
            .is_none_or(|posted| facts.task.updated <= Some(posted.at + SAME_MOMENT)),
    }
}

/// Decides for a task that has no open round, from the state of its branch.
fn after_delivery(facts: &Facts, may_merge: bool) -> Action {
    let marker = facts.marker.clone().unwrap_or_default();
    match (facts.task.status, &facts.branch_state) {
        (_, BranchState::Merged) => Action::Complete,
        (Status::InReview | Status::Approved, BranchState::Closed) => {
            Action::SetStatus(Status::Blocked, "Its pull request was closed, and not merged.")
        }
        (Status::InReview | Status::Approved, BranchState::Open { review, .. })
            if marker.is_outdated || marker.read.is_behind(review) =>
        {
            Action::Begin { merges_only: false }
        }
        (Status::Approved, BranchState::Open { pull, is_checked, .. }) if may_merge => {
            if !is_checked {
                let why = "Not merged: the branch is not at the commit that ralphbox checked.";
                return Action::SetStatus(Status::InReview, why);
            }
            // GitHub lets an administrator's token merge past protection, so its verdict comes
            // first.
            match pull.mergeable_state.as_deref() {
                Some("clean" | "has_hooks") => Action::Merge,
                Some("behind" | "dirty") => Action::Begin { merges_only: true },
                Some("unknown") | None => Action::Nothing,
                Some(_) => Action::SetStatus(
                    Status::Approved,
                    "Not merged yet: it waits for the reviews or checks that GitHub expects.",
                ),
            }
        }
        _ => Action::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::queue::Status::*;
    use crate::queue::marker::ReviewCursor;

    const BEGIN: Action = Action::Begin { merges_only: false };

    fn facts(status: Status, marked: Option<Status>, round_record: RoundRecord) -> Facts {
        let commit = "a".repeat(40).try_into().ok();
        let marker = marked.map(|status| Marker { status, commit, ..Marker::default() });
        let comments = marker.iter().map(|marker| comment(&format!("Words.\n{marker}"))).collect();
        Facts {
            task: Task { status, ..Task::default() },
            comments,
            marker,
            round_record,
            ..Facts::default()
        }
    }

    fn comment(text: &str) -> Comment {
        Comment { author: "a".into(), text: text.into(), at: SystemTime::UNIX_EPOCH }
    }

    fn open(is_checked: bool, state: &str, review: Vec<Comment>) -> BranchState {
        let pull = PullRequest { mergeable_state: Some(state.into()), ..PullRequest::default() };
        BranchState::Open { pull: pull.into(), review, is_checked }
    }

    #[test]
    fn a_round_is_taken_up_wherever_a_kill_left_it() {
        for (status, marked, round_record, action) in [
            (ToDo, None, RoundRecord::Unknown, BEGIN),
            (ToDo, Some(InProgress), RoundRecord::Unknown, Action::Continue),
            (InReview, Some(InProgress), RoundRecord::Unknown, Action::Continue),
            (InProgress, Some(InProgress), RoundRecord::Unknown, Action::Continue),
            (InProgress, Some(InReview), RoundRecord::Open, Action::FinishRound(InReview)),
            (InProgress, Some(Blocked), RoundRecord::Unknown, Action::FinishRound(Blocked)),
            (InProgress, None, RoundRecord::Open, BEGIN),
            (ToDo, Some(InReview), RoundRecord::Ended, BEGIN),
        ] {
            assert_eq!(
                next_action(&facts(status, marked, round_record), true),
                action,
                "{status} {marked:?}"
            );
        }
    }

    #[test]
    fn a_task_that_a_person_took_is_left_to_them() {
        for (status, marked, round_record, action) in [
            (InProgress, None, RoundRecord::Unknown, Action::Nothing),
            (InProgress, Some(Blocked), RoundRecord::Ended, Action::Nothing),
            (InProgress, Some(Elsewhere), RoundRecord::Unknown, Action::Nothing),
            (Elsewhere, Some(InProgress), RoundRecord::Open, Action::Leave),
            (InReview, Some(InProgress), RoundRecord::Open, Action::Leave),
        ] {
            assert_eq!(
                next_action(&facts(status, marked, round_record), true),
                action,
                "{status} {marked:?}"
            );
        }
        let mut later = facts(InProgress, Some(Blocked), RoundRecord::Unknown);
        later.task.updated = Some(SystemTime::now());
        assert_eq!(next_action(&later, true), Action::Nothing);
    }

    #[test]
    fn a_review_comment_begins_one_round() {
        let review = vec![comment("Rename it.")];
        let mut facts = facts(InReview, Some(InReview), RoundRecord::Ended);
        facts.branch_state = open(true, "clean", review.clone());
        assert_eq!(next_action(&facts, true), BEGIN);
        let approved = Task { status: Approved, ..Task::default() };
        assert_eq!(next_action(&Facts { task: approved, ..facts.clone() }, true), BEGIN);
        facts.marker.as_mut().unwrap().read = ReviewCursor::at_end_of(&review);
        assert_eq!(next_action(&facts, true), Action::Nothing);
    }

    #[test]
    fn only_the_checked_commit_is_merged_and_only_if_nothing_protects_the_base() {
        let action = |is_checked, state, may_merge| {
            let branch_state = open(is_checked, state, Vec::new());
            next_action(
                &Facts { branch_state, ..facts(Approved, Some(InReview), RoundRecord::Ended) },
                may_merge,
            )
        };
        assert_eq!(action(true, "clean", true), Action::Merge);
        assert_eq!(action(true, "clean", false), Action::Nothing);
        assert_eq!(action(true, "unknown", true), Action::Nothing);
        assert_eq!(action(true, "dirty", true), Action::Begin { merges_only: true });
        assert!(matches!(action(false, "clean", true), Action::SetStatus(InReview, _)));
        for state in ["blocked", "unstable", "draft", "new_kind"] {
            assert!(matches!(action(true, state, true), Action::SetStatus(Approved, _)), "{state}");
        }
    }
}
