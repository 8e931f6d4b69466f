//! Inspects a candidate's difference from the last passing commit, before any of its code runs.

mod check_scripts;
mod mode_rules;
mod report;
mod weakened_tests;

pub use check_scripts::check_definition;
pub use report::GuardReport;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bstr::ByteSlice;

use crate::config::paths::PathSet;
use crate::config::policy::{self, Severity};
use crate::config::units::Size;
use crate::domain::{Check, Guard, Oid, RunHeader};
use crate::git::{Change, CleanedCommit, FilterFault, NewSecrets, Store, path};
use crate::guest::archive::{Mode, as_path};
use crate::text::secrets::{self, Finding};
use crate::workspace::{VolumeSync, WorkspaceSource};
use check_scripts::CheckScripts;
use mode_rules::ModeRules;
use weakened_tests::WeakenedTests;

/// The rules that a run's candidates must keep.
pub struct Guards {
    rules: policy::GuardRules,
    store: Store,
    source: Arc<WorkspaceSource>,
    /// The user's own secrets. With `--direct-auth`, the agent can read one of them.
    credentials: secrets::Redactor,
    protect: PathSet,
    unprotect: PathSet,
    allow_secrets: PathSet,
    check_scripts: CheckScripts,
    mode_rules: ModeRules,
}

impl Guards {
    /// Builds the guards for a run. `is_interactive` says that a person is at the agent's terminal.
    pub fn new(
        start: &RunHeader,
        source: Arc<WorkspaceSource>,
        credentials: secrets::Redactor,
        is_interactive: bool,
    ) -> Result<Self> {
        let store = source.store.clone();
        let mut rules = start.policy.guards.clone();
        rules.protect.extend_from_slice(&start.origin.also_protected);
        let checks: Vec<_> =
            (0..=start.purpose.last_step()).flat_map(|step| start.checks_at(step)).collect();
        let commands: Vec<&str> = checks.iter().filter_map(Check::command).collect();
        let read = |path: &str| store.text(&start.origin.commit, path);
        Ok(Self {
            protect: PathSet::new(&rules.protect)?,
            unprotect: PathSet::new(&rules.unprotect)?,
            allow_secrets: PathSet::new(&rules.allow_secrets)?,
            check_scripts: CheckScripts::find(&commands, &start.folder, &read)?,
            mode_rules: ModeRules::for_run(start, is_interactive),
            rules,
            store,
            source,
            credentials,
        })
    }

    /// Lists the files that are protected because they define one of these checks, each with its check.
    pub fn files_defining(
        checks: &[&str],
        folder: &Path,
        read: &dyn Fn(&str) -> Result<Option<String>>,
    ) -> Result<Vec<(String, String)>> {
        Ok(CheckScripts::find(checks, folder, read)?.describe())
    }

    /// Runs the guards on the changes from `tip` to `candidate`. `sync` is that of the agent's workspace,
    /// and knows the sizes of the candidate's files.
    pub fn inspect(&self, tip: &Oid, candidate: &Oid, sync: &VolumeSync) -> Result<GuardReport> {
        let mut report = GuardReport::default();
        let changes = self.store.changes(tip, candidate)?;
        if changes.is_empty() {
            return Ok(report);
        }
        report.files = self.store.file_stats(tip, candidate)?;
        self.inspect_paths(&changes, candidate, &mut report)?;
        self.inspect_links(&changes, &mut report)?;
        if self.inspect_sizes(&changes, sync, &mut report) {
            let with_lfs =
                |commit| self.store.with_lfs_contents(&self.source.origin.commit, commit);
            self.inspect_lines(&with_lfs(tip)?, &with_lfs(candidate)?, &mut report)?;
        }
        Ok(report)
    }

    /// Adds to `report` what went wrong when the work was put through git's filters.
    pub fn inspect_filters(
        &self,
        tip: &Oid,
        work: &Oid,
        cleaned: &CleanedCommit,
        report: &mut GuardReport,
    ) -> Result<()> {
        for (name, fault) in &cleaned.faults {
            let path = name.to_str_lossy();
            match fault {
                FilterFault::NewFilter(filter) => {
                    let text = format!(
                        "the agent put it under git's filter `{filter}`, which was not run"
                    );
                    report.warn(Guard::Filter, &path, text)
                }
                FilterFault::NotCleaned(reason) if self.is_unprotected(&path) => {
                    report.warn(Guard::Filter, &path, format!("lands as it was written: {reason}"))
                }
                FilterFault::NotCleaned(reason) => {
                    report.refuse(Guard::Filter, &path, reason.clone())
                }
                FilterFault::Forbidden(reason) => {
                    let reason = reason.clone();
                    if self.is_unprotected(&path) {
                        report.warn(Guard::Protected, &path, reason);
                        continue;
                    }
                    report.refuse(Guard::Protected, &path, reason);
                    let changes = self.store.changes(tip, work)?;
                    report
                        .to_restore
                        .extend(changes.into_iter().filter(|change| change.path == *name));
                }
            }
        }
        Ok(())
    }

    fn is_unprotected(&self, path: &str) -> bool {
        self.unprotect.matching(Path::new(path)).is_some()
    }

    /// If this change makes, changes or removes a link, the protected pattern whose path leads through it.
    fn redirected_by(&self, change: &Change) -> Option<String> {
        let mut sides = change.before.iter().chain(&change.after);
        if !sides.any(|blob| blob.mode == Mode::Link as u32) {
            return None;
        }
        let link = change.path.to_str_lossy();
        let pattern = self.rules.protect.iter().find(|pattern| pattern.inside(&link).is_some());
        pattern.map(ToString::to_string)
    }

    /// Refuses changes to protected paths, to check scripts, and to files that the run's mode forbids.
    fn inspect_paths(
        &self,
        changes: &[Change],
        candidate: &Oid,
        report: &mut GuardReport,
    ) -> Result<()> {
        for change in changes {
            let path = change.path.to_str_lossy();
            let pattern = self.protect.matching(as_path(&change.path)).map(str::to_owned);
            let reason = match pattern.or_else(|| self.redirected_by(change)) {
                Some(pattern) => Some(format!("it is protected by `{pattern}`")),
                None => {
                    self.check_scripts.violation(&path, || self.store.text(candidate, &path))?
                }
            };
            if self.mode_rules.rewrites_notebook(change, &self.store)?
                && !self.is_unprotected(&path)
            {
                report.refuse(
                    Guard::Notebook,
                    &path,
                    "it is append-only, and earlier entries were changed".into(),
                );
                report.to_restore.push(change.clone());
                continue;
            }
            match reason.or_else(|| self.mode_rules.violation(&path)) {
                Some(reason) if self.is_unprotected(&path) => {
                    report.warn(
                        Guard::Protected,
                        &path,
                        format!("changed, though by default {reason}"),
                    );
                }
                Some(reason) => {
                    report.refuse(Guard::Protected, &path, reason);
                    report.to_restore.push(change.clone());
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Warns of links that lead out of the tree.
    fn inspect_links(&self, changes: &[Change], report: &mut GuardReport) -> Result<()> {
        for (name, target) in self.store.links(changes)? {
            if path::link_leaves_tree(name, &target) {
                let text = format!("is a link that leaves the tree, to {target}");
                report.warn(Guard::Path, &name.to_str_lossy(), text);
            }
        }
        Ok(())
    }

    /// Refuses a file or a change that is too large. Returns whether the change is small enough to read.
    fn inspect_sizes(
        &self,
        changes: &[Change],
        sync: &VolumeSync,
        report: &mut GuardReport,
    ) -> bool {
        let sizes = changes
            .iter()
            .map(|change| (Size(sync.size_of(&change.path)), change.path.to_str_lossy()));
        let total = Size(sizes.clone().map(|(size, _)| size.0).sum());
        let (largest_size, largest_path) = sizes.max().unwrap_or_default();
        let mut refuse = |size: Size, limit: Size, subject: &str| {
            let reason = format!("at {} {subject} is over the limit of {limit}", size.rounded());
            report.refuse(Guard::Size, &largest_path, reason);
        };
        if largest_size > self.rules.max_file_size {
            refuse(largest_size, self.rules.max_file_size, "it");
            return false;
        }
        if total > self.rules.max_diff_size {
            refuse(total, self.rules.max_diff_size, "the change that it is the largest file of");
            return false;
        }
        true
    }

    /// Reads the changed lines, for new secrets and weakened tests.
    fn inspect_lines(&self, tip: &Oid, candidate: &Oid, report: &mut GuardReport) -> Result<()> {
        let mut weakened_tests = WeakenedTests::default();
        let mut new_secrets = NewSecrets::default();
        let is_allowed = |name: &str| self.allow_secrets.matching(Path::new(name)).is_some();
        self.store.patch_lines(tip, candidate, |line| {
            weakened_tests.scan_line(&line);
            if line.added && self.credentials.finds_secret_in(line.text) {
                report.refuse(Guard::Secret, line.path, "it gains your own credential".into());
            }
            new_secrets.add_line(&line);
        })?;
        for (path, Finding { kind, fingerprint }) in
            self.store.new_secrets(new_secrets, tip, candidate)?
        {
            if !is_allowed(&fingerprint) && !is_allowed(&path) {
                let reason = format!("it gains a secret: {kind}, fingerprint {fingerprint}");
                report.refuse(Guard::Secret, &path, reason);
            }
        }
        for (path, what) in weakened_tests.finish(&report.files) {
            if self.rules.weakened_tests == Severity::Refuse && !self.is_unprotected(&path) {
                report.refuse(Guard::WeakenedTests, &path, what);
            } else {
                report.warn(Guard::WeakenedTests, &path, what);
            }
        }
        Ok(())
    }
}
