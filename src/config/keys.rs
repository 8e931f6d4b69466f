//! The table of what each setting is: how it merges, who may set it, and which commands take it.

use FromRecord::{Always, IfHarmless, IfOwn, Never};
use FromRepository::{Forbidden, Free, IfApproved, IfTighter};
use KeySet::{
    Image, Init, Plan, Policy, Queue, QueueResume, Replay, Resume, ShortHelp, Verify, Workflow,
};
use Merge::{Add, Replace};
use ValueKind::{Path, Plain};

/// The rules for one setting.
pub struct Key {
    name: &'static str,
    pub merge: Merge,
    pub kind: ValueKind,
    pub from_repository: FromRepository,
    pub from_record: FromRecord,
    sets: &'static [KeySet],
}

/// What a higher layer's value does to a lower one's.
#[derive(Clone, Copy, PartialEq)]
pub enum Merge {
    Replace,
    Add,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ValueKind {
    Plain,
    /// It can be a path, which is relative to the file that sets it.
    Path,
}

/// Whether a repository's own settings file may set it.
#[derive(Clone, Copy, PartialEq)]
pub enum FromRepository {
    Free,
    /// A value that is looser than the user's needs approval.
    IfTighter,
    IfApproved,
    Forbidden,
}

/// Whether a replayed or resumed record brings its value along.
#[derive(Clone, Copy, PartialEq)]
pub enum FromRecord {
    /// It acts only inside a sandbox.
    Always,
    /// From an exported file, only a value that a repository could set without approval.
    IfHarmless,
    /// Not from an exported file, whose policy and image ids stand for it.
    IfOwn,
    /// It belongs to one start of one run, on its own machine.
    Never,
}

/// Some of the settings. Unless a variant says otherwise, they are the flags of that command.
#[derive(Clone, Copy, PartialEq)]
pub enum KeySet {
    All,
    Plan,
    Workflow,
    Queue,
    Verify,
    Replay,
    Resume,
    /// Those that the queue may change when it resumes a run. Any other change starts a new run.
    QueueResume,
    Policy,
    Image,
    Init,
    /// Those that `run -h` shows.
    ShortHelp,
}

#[rustfmt::skip]
const TABLE: &[Key] = &[
    //  name                  merge    kind   repository  record      sets
    key("image",              Replace, Plain, IfTighter,  IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, ShortHelp]),
    key("base",               Replace, Plain, IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Image]),
    key("dockerfile",         Replace, Path,  IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Image]),
    key("build-context",      Replace, Path,  IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Image]),
    key("agent",              Replace, Plain, IfTighter,  Never,      &[Plan, Workflow, Queue]),
    key("agent-command",      Replace, Plain, IfApproved, Always,     &[Plan, Workflow, Queue]),
    key("model",              Replace, Plain, IfApproved, Always,     &[Plan, Workflow, Queue, Resume, QueueResume, ShortHelp]),
    key("model-url",          Replace, Plain, IfApproved, Never,      &[Plan, Workflow, Queue, Resume, QueueResume]),
    key("model-api",          Replace, Plain, IfApproved, Always,     &[Plan, Workflow, Queue]),
    key("direct-auth",        Replace, Plain, Forbidden,  Never,      &[Plan, Workflow, Queue]),
    key("replies",            Replace, Path,  IfApproved, Never,      &[Plan, Workflow, Queue]),
    key("locked",             Replace, Plain, IfTighter,  Never,      &[Plan, Workflow, Queue, Verify, Replay]),
    key("continue",           Replace, Plain, IfApproved, Always,     &[Plan, Queue]),
    key("prompt",             Replace, Plain, Free,       Never,      &[Plan, ShortHelp]),
    key("prompt-file",        Replace, Path,  Free,       Never,      &[Plan, ShortHelp]),
    key("toolchain",          Replace, Plain, Free,       IfHarmless, &[Plan, Workflow, Queue, Verify, Init]),
    key("include",            Add,     Path,  IfApproved, IfHarmless, &[Plan, Workflow, Queue, Verify, Replay]),
    key("setup",              Replace, Plain, Free,       IfHarmless, &[Plan, Workflow, Queue, Verify, Resume, Init, ShortHelp]),
    key("setup-inputs",       Replace, Plain, Free,       IfHarmless, &[Plan, Workflow, Queue, Verify, Resume]),
    key("check",              Replace, Plain, Free,       IfHarmless, &[Plan, Workflow, Queue, Verify, Resume, Policy, Init, ShortHelp]),
    key("no-check",           Replace, Plain, IfApproved, Always,     &[Plan, Workflow, Queue]),
    key("check-retries",      Replace, Plain, IfTighter,  Always,     &[Plan, Workflow, Queue, Verify, Resume]),
    key("check-files",        Replace, Path,  Free,       Never,      &[Plan, Workflow, Queue, Verify]),
    key("until",              Replace, Plain, Free,       IfHarmless, &[Plan, Queue, Verify, ShortHelp]),
    key("completion-promise", Replace, Plain, Free,       IfHarmless, &[Queue]),
    key("bdd-runner",         Replace, Plain, Free,       IfHarmless, &[Queue, Verify]),
    key("no-local-context",   Replace, Plain, Free,       IfHarmless, &[Queue]),
    key("policy",             Replace, Path,  IfTighter,  IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Policy, ShortHelp]),
    key("allow-host",         Add,     Plain, IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Resume, Policy, ShortHelp]),
    key("registry",           Add,     Plain, IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Resume, Policy]),
    key("registry-auth",      Add,     Plain, IfApproved, IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume, Policy]),
    key("private-host",       Add,     Plain, IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Resume, Policy]),
    key("tools",              Replace, Plain, IfTighter,  IfOwn,      &[Plan, Workflow, Queue, Replay, Policy]),
    key("protect",            Add,     Plain, Free,       IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Policy]),
    key("unprotect",          Add,     Plain, IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Resume, Policy]),
    key("allow-secret",       Add,     Plain, IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Resume, Policy]),
    key("env",                Add,     Plain, IfApproved, IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume]),
    key("max-iterations",     Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Resume, QueueResume, ShortHelp]),
    key("max-runtime",        Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Replay, Resume, QueueResume]),
    key("max-cost",           Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Resume, QueueResume, ShortHelp]),
    key("max-tokens",         Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Resume, QueueResume]),
    key("max-failures",       Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Resume, QueueResume]),
    key("max-wait",           Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Resume, QueueResume]),
    key("stuck-after",        Replace, Plain, IfTighter,  Always,     &[Plan, Workflow, Queue, Resume, QueueResume]),
    key("stuck-similarity",   Replace, Plain, IfApproved, Always,     &[Plan, Workflow, Queue, Resume, QueueResume]),
    key("iteration-timeout",  Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Replay, Resume, QueueResume]),
    key("check-timeout",      Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume, QueueResume]),
    key("memory",             Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume, QueueResume]),
    key("cpus",               Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume, QueueResume]),
    key("pids",               Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume, QueueResume]),
    key("disk",               Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume, QueueResume]),
    key("max-output",         Replace, Plain, IfTighter,  IfHarmless, &[Plan, Workflow, Queue, Verify, Replay, Resume, QueueResume]),
    key("from",               Replace, Plain, IfApproved, Never,      &[Plan, Workflow, Queue, Verify]),
    key("branch",             Replace, Plain, IfApproved, Never,      &[Plan, Workflow, Replay]),
    key("no-git",             Replace, Plain, IfApproved, Never,      &[Plan, Workflow]),
    key("apply",              Replace, Plain, IfApproved, Never,      &[Plan, Workflow, Replay, Resume, ShortHelp]),
    key("commit-every",       Replace, Plain, IfApproved, Never,      &[]),
    key("events",             Replace, Path,  IfApproved, Never,      &[Plan, Workflow, Queue, Replay, Resume, QueueResume]),
    key("notify",             Replace, Plain, Forbidden,  Never,      &[Plan, Workflow, Queue, Replay, Resume, QueueResume]),
    key("ca-bundle",          Replace, Path,  IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Resume, QueueResume, Image]),
    key("build-network",      Replace, Plain, IfApproved, IfOwn,      &[Plan, Workflow, Queue, Verify, Replay, Image]),
    key("services",           Add,     Plain, IfApproved, IfHarmless, &[Plan, Workflow, Queue]),
];

/// Keys that exclude each other. Setting one removes the other from lower layers.
pub const EXCLUSIVE_PAIRS: [[&str; 2]; 4] = [
    ["base", "dockerfile"],
    ["prompt", "prompt-file"],
    ["check", "no-check"],
    ["agent", "agent-command"],
];

const fn key(
    name: &'static str,
    merge: Merge,
    kind: ValueKind,
    from_repository: FromRepository,
    from_record: FromRecord,
    sets: &'static [KeySet],
) -> Key {
    Key { name, merge, kind, from_repository, from_record, sets }
}

impl Key {
    /// Looks up a setting. Any other name gets the strictest rules.
    pub fn named(name: &str) -> &'static Self {
        const UNKNOWN: Key = key("", Replace, Plain, Forbidden, Never, &[]);
        TABLE.iter().find(|key| key.name == name).unwrap_or(&UNKNOWN)
    }
}

impl KeySet {
    pub fn has(self, name: &str) -> bool {
        self == Self::All || Key::named(name).sets.contains(&self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use crate::config::layers::as_map;

    #[test]
    fn the_table_has_one_row_for_each_setting() {
        let settings = as_map(&Settings::default()).unwrap();
        let rows: Vec<&str> = TABLE.iter().map(|key| key.name).collect();
        assert_eq!(rows, settings.keys().collect::<Vec<_>>());
        assert!(EXCLUSIVE_PAIRS.as_flattened().iter().all(|name| rows.contains(name)));
    }
}
