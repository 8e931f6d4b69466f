//! The commit trailers that tie a commit to its task and round, so that the branch itself shows
//! what has been done.

use super::task::Task;
use crate::domain::Oid;

/// What the queue adds to the message of each commit of a round.
pub struct TaskTrailers {
    /// The line that names the task and its text.
    pub task: String,
    pub round: u32,
    pub skips_ci: bool,
}

impl TaskTrailers {
    /// The trailer that names a task, with a hash of its text.
    pub fn task_line(key: &str, task: &Task) -> String {
        format!("Ralphbox-Task: {key} {}", task.digest())
    }

    /// Adds the trailers, and any `[skip ci]`, to a message that ends in trailers already.
    pub fn add_to(&self, message: &str, tree: &Oid) -> String {
        let (subject, rest) = message.split_once('\n').unwrap_or((message, ""));
        let skip = if self.skips_ci { " [skip ci]" } else { "" };
        format!("{subject}{skip}\n{rest}{}\nRalphbox-Round: {} {tree}\n", self.task, self.round)
    }

    /// Whether a commit is of this task, and of this round or a later one. The tree shows that
    /// nobody has amended it since.
    pub fn are_on(&self, message: &str, tree: &Oid) -> bool {
        let mut lines = message.lines().rev();
        let round = lines.next().and_then(|line| {
            line.strip_prefix("Ralphbox-Round: ")?.strip_suffix(tree.as_str())?.trim().parse().ok()
        });
        round >= Some(self.round) && lines.next() == Some(&self.task)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trailers_hold_for_their_own_round_text_and_tree() {
        let [tree, other]: [Oid; 2] = ["a", "b"].map(|digit| digit.repeat(40).try_into().unwrap());
        let trailers =
            |task: &str, round| TaskTrailers { task: task.into(), round, skips_ci: true };
        let message = trailers("T: 1", 2).add_to("Add it\n\nRalphbox-Run: 1\n", &tree);
        assert!(message.starts_with("Add it [skip ci]\n\nRalphbox-Run: 1\nT: 1\n"));
        assert!(trailers("T: 1", 2).are_on(&message, &tree));
        assert!(!trailers("T: 1", 2).are_on(&message, &other));
        assert!(!trailers("T: 1", 3).are_on(&message, &tree));
        assert!(!trailers("T: 2", 2).are_on(&message, &tree));
    }
}
