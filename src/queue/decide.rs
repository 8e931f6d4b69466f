//! What a task needs next. A pure function of what the tracker, the forge and the trail say.

use std::time::Duration;

use super::forge::Pull;
use super::marker::Marker;
use super::task::{Comment, Status, Task};

/// A tracker may date a task's last change a little after the comment that was that change.
const SAME_MOMENT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub task: Task,
    pub comments: Vec<Comment>,
    /// Of the queue's last comment.
    pub marker: Option<Marker>,
    pub memory: Memory,
    pub branch: String,
    pub standing: Standing,
}

/// What the trail knows of the marker's round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Memory {
    #[default]
    Nothing,
    Claimed,
    Settled,
}

/// What has become of the task's branch.
#[derive(Clone, Debug, Default)]
pub enum Standing {
    /// It has no pull request.
    #[default]
    Unproposed,
    Open {
        pull: Box<Pull>,
        review: Vec<Comment>,
        /// Whether it adds nothing to the marker's commit. Asked only if the task may be merged.
        is_checked: bool,
    },
    Closed,
    Merged,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Nothing,
    /// A new round.
    Begin {
        merges_only: bool,
    },
    /// The round that the marker opened.
    Continue,
    /// The round's last comment is there, and its status is not.
    Conclude(Status),
    /// Someone moved the task during its round.
    Leave,
    Complete,
    Merge,
    /// The task gets this status, for this reason.
    Hold(Status, &'static str),
}

impl Step {
    pub fn needs_sandbox(&self) -> bool {
        matches!(self, Self::Begin { .. } | Self::Continue)
    }
}

pub fn next(facts: &Facts, may_merge: bool) -> Step {
    let (status, is_claimed) = (facts.task.status, facts.memory == Memory::Claimed);
    let begin = Step::Begin { merges_only: false };
    match (status, &facts.marker) {
        (Status::InProgress | Status::ToDo, Some(marker)) if marker.is_open() => Step::Continue,
        // The claim's comment comes before its status.
        (Status::InReview | Status::Approved, Some(marker)) if marker.is_open() && !is_claimed => {
            Step::Continue
        }
        (_, Some(marker)) if marker.is_open() => Step::Leave,
        (Status::InProgress, Some(marker)) if is_cut_short(facts, marker) => {
            Step::Conclude(marker.status)
        }
        (Status::InProgress, None) if is_claimed => begin,
        // A task in progress that the queue did not claim is some person's.
        (Status::InProgress | Status::Complete | Status::Elsewhere, _) => Step::Nothing,
        (Status::ToDo, _) => begin,
        _ => after_delivery(facts, may_merge),
    }
}

fn is_cut_short(facts: &Facts, marker: &Marker) -> bool {
    let posted = facts.comments.iter().rfind(|comment| comment.marker().is_some());
    let touched_since = |posted: &Comment| facts.task.updated > Some(posted.at + SAME_MOMENT);
    marker.status != Status::Elsewhere
        && match facts.memory {
            Memory::Claimed => true,
            Memory::Settled => false,
            Memory::Nothing => !posted.is_some_and(touched_since),
        }
}

fn after_delivery(facts: &Facts, may_merge: bool) -> Step {
    let marker = facts.marker.clone().unwrap_or_default();
    match (facts.task.status, &facts.standing) {
        (_, Standing::Merged) => Step::Complete,
        (Status::InReview | Status::Approved, Standing::Closed) => {
            Step::Hold(Status::Blocked, "Its pull request was closed, and not merged.")
        }
        (Status::InReview | Status::Approved, Standing::Open { review, .. })
            if marker.is_outdated || marker.read.is_behind(review) =>
        {
            Step::Begin { merges_only: false }
        }
        (Status::Approved, Standing::Open { pull, is_checked, .. }) if may_merge => {
            if !is_checked {
                let why = "Not merged: the branch is not at the commit that ralphbox checked.";
                return Step::Hold(Status::InReview, why);
            }
            // GitHub lets an administrator's token merge past protection, so its verdict comes first.
            match pull.mergeable_state.as_deref() {
                Some("clean" | "has_hooks") => Step::Merge,
                Some("behind" | "dirty") => Step::Begin { merges_only: true },
                Some("unknown") | None => Step::Nothing,
                Some(_) => Step::Hold(
                    Status::Approved,
                    "Not merged yet: it waits for the reviews or checks that GitHub expects.",
                ),
            }
        }
        _ => Step::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::Status::*;
    use super::*;
    use crate::queue::marker::Read;

    const BEGIN: Step = Step::Begin { merges_only: false };

    fn facts(status: Status, said: Option<Status>, memory: Memory) -> Facts {
        let commit = "a".repeat(40).try_into().ok();
        let marker = said.map(|status| Marker { status, commit, ..Marker::default() });
        let comments = marker.iter().map(|marker| comment(&format!("Words.\n{marker}"))).collect();
        Facts {
            task: Task { status, ..Task::default() },
            comments,
            marker,
            memory,
            ..Facts::default()
        }
    }

    fn comment(text: &str) -> Comment {
        Comment { author: "a".into(), text: text.into(), at: SystemTime::UNIX_EPOCH }
    }

    fn open(is_checked: bool, state: &str, review: Vec<Comment>) -> Standing {
        let pull = Pull { mergeable_state: Some(state.into()), ..Pull::default() };
        Standing::Open { pull: pull.into(), review, is_checked }
    }

    #[test]
    fn a_round_is_taken_up_wherever_a_kill_left_it() {
        for (status, said, memory, step) in [
            (ToDo, None, Memory::Nothing, BEGIN),
            (ToDo, Some(InProgress), Memory::Nothing, Step::Continue),
            (InReview, Some(InProgress), Memory::Nothing, Step::Continue),
            (InProgress, Some(InProgress), Memory::Nothing, Step::Continue),
            (InProgress, Some(InReview), Memory::Claimed, Step::Conclude(InReview)),
            (InProgress, Some(Blocked), Memory::Nothing, Step::Conclude(Blocked)),
            (InProgress, None, Memory::Claimed, BEGIN),
            (ToDo, Some(InReview), Memory::Settled, BEGIN),
        ] {
            assert_eq!(next(&facts(status, said, memory), true), step, "{status} {said:?}");
        }
    }

    #[test]
    fn a_task_that_a_person_took_is_left_to_them() {
        for (status, said, memory, step) in [
            (InProgress, None, Memory::Nothing, Step::Nothing),
            (InProgress, Some(Blocked), Memory::Settled, Step::Nothing),
            (InProgress, Some(Elsewhere), Memory::Nothing, Step::Nothing),
            (Elsewhere, Some(InProgress), Memory::Claimed, Step::Leave),
            (InReview, Some(InProgress), Memory::Claimed, Step::Leave),
        ] {
            assert_eq!(next(&facts(status, said, memory), true), step, "{status} {said:?}");
        }
        let mut later = facts(InProgress, Some(Blocked), Memory::Nothing);
        later.task.updated = Some(SystemTime::now());
        assert_eq!(next(&later, true), Step::Nothing);
    }

    #[test]
    fn a_review_comment_begins_one_round() {
        let review = vec![comment("Rename it.")];
        let mut facts = facts(InReview, Some(InReview), Memory::Settled);
        facts.standing = open(true, "clean", review.clone());
        assert_eq!(next(&facts, true), BEGIN);
        let approved = Task { status: Approved, ..Task::default() };
        assert_eq!(next(&Facts { task: approved, ..facts.clone() }, true), BEGIN);
        facts.marker.as_mut().unwrap().read = Read::all_of(&review);
        assert_eq!(next(&facts, true), Step::Nothing);
    }

    #[test]
    fn only_the_checked_commit_is_merged_and_only_if_nothing_protects_the_base() {
        let step = |is_checked, state, may_merge| {
            let standing = open(is_checked, state, Vec::new());
            next(&Facts { standing, ..facts(Approved, Some(InReview), Memory::Settled) }, may_merge)
        };
        assert_eq!(step(true, "clean", true), Step::Merge);
        assert_eq!(step(true, "clean", false), Step::Nothing);
        assert_eq!(step(true, "unknown", true), Step::Nothing);
        assert_eq!(step(true, "dirty", true), Step::Begin { merges_only: true });
        assert!(matches!(step(false, "clean", true), Step::Hold(InReview, _)));
        for state in ["blocked", "unstable", "draft", "new_kind"] {
            assert!(matches!(step(true, state, true), Step::Hold(Approved, _)), "{state}");
        }
    }
}
