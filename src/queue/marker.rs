//! The last line of each comment that the queue posts. With it the tracker holds all that is needed
//! to carry on, even where the state folder is gone.

use std::collections::HashMap;
use std::fmt;
use std::time::SystemTime;

use super::Status;
use super::task::Comment;
use crate::domain::Oid;

/// A task's state as of one comment. It is a stored format: add keys, and never change the meaning
/// of one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marker {
    /// A round is one claim of a task, up to the status that ends it.
    pub round: u32,
    pub status: Status,
    pub branch: String,
    /// The last commit that was checked and delivered.
    pub commit: Option<Oid>,
    pub read: ReviewCursor,
    /// US dollars, over all rounds.
    pub spent: f64,
    /// The round only brings the branch up to date with its base.
    pub merges_only: bool,
    /// The task changed too late for the round, so another is due.
    pub is_outdated: bool,
}

/// How far the pull request's review has been given to the agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReviewCursor {
    /// Tells comments of the same second apart.
    count: usize,
    latest_second: u64,
}

impl ReviewCursor {
    /// The cursor once all of `review` has been given to the agent.
    pub fn at_end_of(review: &[Comment]) -> Self {
        let latest = review.iter().map(|comment| comment.at).max();
        let latest = latest.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self { count: review.len(), latest_second: latest.unwrap_or_default().as_secs() }
    }

    /// Whether `review` has comments that the agent has not been given.
    pub fn is_behind(self, review: &[Comment]) -> bool {
        let now = Self::at_end_of(review);
        now.count > self.count || now.latest_second > self.latest_second
    }
}

impl Marker {
    /// Whether its round has begun and not ended.
    pub fn is_open(&self) -> bool {
        self.status == Status::InProgress
    }

    /// Splits a comment into its body and its marker, if it ends in one.
    pub fn split(text: &str) -> Option<(&str, Self)> {
        let (body, line) = text.trim_end().rsplit_once('\n')?;
        let fields = line.trim().trim_matches('`').strip_prefix("[ralphbox ")?.strip_suffix(']')?;
        let fields: HashMap<_, _> =
            fields.split(' ').filter_map(|field| field.split_once('=')).collect();
        let read = fields.get("read").and_then(|read| {
            let (count, second) = read.split_once('/')?;
            Some(ReviewCursor { count: count.parse().ok()?, latest_second: second.parse().ok()? })
        });
        let spent = fields.get("spent").and_then(|spent| spent.parse::<f64>().ok());
        let marker = Self {
            round: fields.get("round")?.parse::<u16>().ok()?.into(),
            status: Status::from_name(fields.get("status")?)?,
            branch: (*fields.get("branch")?).to_owned(),
            commit: fields.get("commit").and_then(|id| (*id).to_owned().try_into().ok()),
            read: read.unwrap_or_default(),
            spent: spent.filter(|spent| spent.is_finite()).unwrap_or(0.0).max(0.0),
            merges_only: fields.get("only") == Some(&"merge"),
            is_outdated: fields.get("outdated") == Some(&"yes"),
        };
        Some((body, marker))
    }
}

impl Comment {
    /// The comment's marker. Only the queue's own comments have one.
    pub fn marker(&self) -> Option<Marker> {
        Marker::split(&self.text).map(|(_, marker)| marker)
    }

    /// The comment's text, without its marker.
    pub fn body(&self) -> &str {
        match Marker::split(&self.text) {
            Some((body, _)) => body.trim(),
            None => self.text.trim(),
        }
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { round, status, branch, commit, read, spent, merges_only, is_outdated } = self;
        write!(f, "`[ralphbox round={round} status={} branch={branch}", status.name())?;
        if let Some(commit) = commit {
            write!(f, " commit={commit}")?;
        }
        if read.count > 0 {
            write!(f, " read={}/{}", read.count, read.latest_second)?;
        }
        if *spent > 0.0 {
            write!(f, " spent={spent:.4}")?;
        }
        if *merges_only {
            f.write_str(" only=merge")?;
        }
        if *is_outdated {
            f.write_str(" outdated=yes")?;
        }
        f.write_str("]`")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_stored_form_reads_back_and_unknown_keys_are_passed_over() {
        let commit = "a".repeat(40);
        let line = format!(
            "`[ralphbox round=2 status=in-review branch=q/1 commit={commit} read=3/99 spent=0.5000 only=merge outdated=yes]`"
        );
        let (_, marker) = Marker::split(&format!("Words.\r\n\r\n{line}\r\n")).unwrap();
        assert_eq!(marker.to_string(), line);
        let later = format!("Words.\n{}", line.replace(" read", " new=1 read"));
        assert_eq!(Marker::split(&later), Some(("Words.", marker)));
    }

    #[test]
    fn a_quoted_marker_is_none() {
        let line = "`[ralphbox round=1 status=blocked branch=b]`";
        assert_eq!(Marker::split(&format!("Why?\n> {line}")), None);
        assert_eq!(Marker::split(&format!("Why?\n{line}\nMy answer.")), None);
    }

    #[test]
    fn a_cursor_is_behind_when_the_review_grows_and_not_when_it_shrinks() {
        let review = |seconds: &[u64]| -> Vec<Comment> {
            let at = |second: &u64| SystemTime::UNIX_EPOCH + Duration::from_secs(*second);
            let comment = |at| Comment { author: "a".into(), text: "b".into(), at };
            seconds.iter().map(at).map(comment).collect()
        };
        let read = ReviewCursor::at_end_of(&review(&[1, 5]));
        for (seconds, is_behind) in
            [(&[1, 5][..], false), (&[1], false), (&[1, 5, 5], true), (&[1, 6], true)]
        {
            assert_eq!(read.is_behind(&review(seconds)), is_behind, "{seconds:?}");
        }
    }
}
