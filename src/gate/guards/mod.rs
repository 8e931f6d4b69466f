//! Judges a candidate's difference from the last passing commit, before any of it runs.

mod definers;
mod method;
mod tests_kept;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bstr::ByteSlice;

use self::definers::Definers;
use self::method::Method;
use self::tests_kept::TestWatch;
use crate::config::paths::PathSet;
use crate::config::policy::{self, Severity};
use crate::config::units::Size;
use crate::guest::archive::{Mode, as_path};
use crate::journal::Oid;
use crate::journal::event::{Flag, Guard, Refusal, Start};
use crate::journal::purpose::Check;
use crate::text::secrets::{self, Finding};
use crate::workspace::{
    Change, Cleaned, FileStat, FilterFault, Material, Mirror, NewSecrets, Store, path,
};

/// Of each guard. Protected paths are all put back, however many are named.
const MAX_FINDINGS: usize = 20;

pub struct Guards {
    rules: policy::Guards,
    store: Store,
    material: Arc<Material>,
    /// With `--direct-auth`, one of them is within the agent's reach.
    keys: secrets::Known,
    protect: PathSet,
    unprotect: PathSet,
    allow_secrets: PathSet,
    definers: Definers,
    method: Method,
}

#[derive(Default)]
pub struct Review {
    pub files: Vec<FileStat>,
    pub refusals: Vec<Refusal>,
    pub flags: Vec<Flag>,
    /// Changes to protected paths.
    pub put_back: Vec<Change>,
}

impl Review {
    fn refuse(&mut self, guard: Guard, path: &str, reason: String) {
        let refusal = Refusal { guard, path: path.to_owned(), reason };
        if self.refusals.iter().filter(|other| other.guard == guard).count() < MAX_FINDINGS
            && !self.refusals.contains(&refusal)
        {
            self.refusals.push(refusal);
        }
    }

    fn flag(&mut self, guard: Guard, path: &str, text: String) {
        if self.flags.iter().filter(|other| other.guard == guard).count() < MAX_FINDINGS {
            self.flags.push(Flag { guard, path: path.to_owned(), text });
        }
    }
}

impl Guards {
    /// `is_attended` says that a person is at the agent's terminal.
    pub fn new(
        start: &Start,
        material: Arc<Material>,
        keys: secrets::Known,
        is_attended: bool,
    ) -> Result<Self> {
        let store = material.store.clone();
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
            definers: Definers::find(&commands, &start.folder, &read)?,
            method: Method::of(start, is_attended),
            rules,
            store,
            material,
            keys,
        })
    }

    /// The files that these checks make protected, each with its check.
    pub fn files_defining(
        checks: &[&str],
        folder: &Path,
        read: &dyn Fn(&str) -> Result<Option<String>>,
    ) -> Result<Vec<(String, String)>> {
        Ok(Definers::find(checks, folder, read)?.describe())
    }

    /// A check's command, followed by the scripts and makefiles behind it.
    pub fn definition_of(
        check: &str,
        folder: &Path,
        read: &dyn Fn(&str) -> Result<Option<String>>,
    ) -> Result<String> {
        let texts = Definers::find(&[check], folder, read)?.texts(read)?;
        Ok([vec![check.to_owned()], texts].concat().join("\n"))
    }

    /// `mirror` is the agent's, and knows the sizes of the candidate's files.
    pub fn review(&self, tip: &Oid, candidate: &Oid, mirror: &Mirror) -> Result<Review> {
        let mut review = Review::default();
        let changes = self.store.changes(tip, candidate)?;
        if changes.is_empty() {
            return Ok(review);
        }
        review.files = self.store.file_stats(tip, candidate)?;
        self.guard_paths(&changes, candidate, &mut review)?;
        self.guard_links(&changes, &mut review)?;
        if self.guard_sizes(&changes, mirror, &mut review) {
            let whole = |commit| self.store.with_lfs_contents(&self.material.origin.commit, commit);
            self.guard_lines(&whole(tip)?, &whole(candidate)?, &mut review)?;
        }
        Ok(review)
    }

    /// Adds to a review what went wrong as the work was put through git's filters.
    pub fn guard_filters(
        &self,
        tip: &Oid,
        work: &Oid,
        cleaned: &Cleaned,
        review: &mut Review,
    ) -> Result<()> {
        for (name, fault) in &cleaned.faults {
            let path = name.to_str_lossy();
            match fault {
                FilterFault::NewFilter(filter) => {
                    let text = format!(
                        "the agent put it under git's filter `{filter}`, which was not run"
                    );
                    review.flag(Guard::Filter, &path, text)
                }
                FilterFault::NotCleaned(reason) if self.is_unprotected(&path) => {
                    review.flag(Guard::Filter, &path, format!("lands as it was written: {reason}"))
                }
                FilterFault::NotCleaned(reason) => {
                    review.refuse(Guard::Filter, &path, reason.clone())
                }
                FilterFault::Forbidden(reason) => {
                    let reason = reason.clone();
                    if self.is_unprotected(&path) {
                        review.flag(Guard::Protected, &path, reason);
                        continue;
                    }
                    review.refuse(Guard::Protected, &path, reason);
                    let changes = self.store.changes(tip, work)?;
                    review
                        .put_back
                        .extend(changes.into_iter().filter(|change| change.path == *name));
                }
            }
        }
        Ok(())
    }

    fn is_unprotected(&self, path: &str) -> bool {
        self.unprotect.matching(Path::new(path)).is_some()
    }

    /// The protected pattern that would lead elsewhere if this link were made, changed or removed.
    fn redirected_by(&self, change: &Change) -> Option<String> {
        let mut sides = change.before.iter().chain(&change.after);
        if !sides.any(|blob| blob.mode == Mode::Link as u32) {
            return None;
        }
        let link = change.path.to_str_lossy();
        let pattern = self.rules.protect.iter().find(|pattern| pattern.inside(&link).is_some());
        pattern.map(ToString::to_string)
    }

    fn guard_paths(&self, changes: &[Change], candidate: &Oid, review: &mut Review) -> Result<()> {
        for change in changes {
            let path = change.path.to_str_lossy();
            let pattern = self.protect.matching(as_path(&change.path)).map(str::to_owned);
            let reason = match pattern.or_else(|| self.redirected_by(change)) {
                Some(pattern) => Some(format!("it is protected by `{pattern}`")),
                None => self.definers.objection(&path, || self.store.text(candidate, &path))?,
            };
            if self.method.rewrites_notebook(change, &self.store)? && !self.is_unprotected(&path) {
                review.refuse(
                    Guard::Notebook,
                    &path,
                    "it is append-only, and earlier entries were changed".into(),
                );
                review.put_back.push(change.clone());
                continue;
            }
            match reason.or_else(|| self.method.objection(&path)) {
                Some(reason) if self.is_unprotected(&path) => {
                    review.flag(
                        Guard::Protected,
                        &path,
                        format!("changed, though by default {reason}"),
                    );
                }
                Some(reason) => {
                    review.refuse(Guard::Protected, &path, reason);
                    review.put_back.push(change.clone());
                }
                None => {}
            }
        }
        Ok(())
    }

    fn guard_links(&self, changes: &[Change], review: &mut Review) -> Result<()> {
        for (name, target) in self.store.links(changes)? {
            if path::link_leaves_tree(name, &target) {
                let text = format!("is a link that leaves the tree, to {target}");
                review.flag(Guard::Path, &name.to_str_lossy(), text);
            }
        }
        Ok(())
    }

    /// Returns whether the change is small enough to read.
    fn guard_sizes(&self, changes: &[Change], mirror: &Mirror, review: &mut Review) -> bool {
        let sizes = changes
            .iter()
            .map(|change| (Size(mirror.size_of(&change.path)), change.path.to_str_lossy()));
        let (total, largest) =
            (Size(sizes.clone().map(|(size, _)| size.0).sum()), sizes.max().unwrap_or_default());
        let (size, limit, subject) = match largest.0 > self.rules.max_file_size {
            true => (largest.0, self.rules.max_file_size, "it"),
            false => (total, self.rules.max_diff_size, "the change that it is the largest file of"),
        };
        if size > limit {
            review.refuse(
                Guard::Size,
                &largest.1,
                format!("at {} {subject} is over the limit of {limit}", size.rounded()),
            );
        }
        size <= limit
    }

    fn guard_lines(&self, tip: &Oid, candidate: &Oid, review: &mut Review) -> Result<()> {
        let (mut watch, mut new_secrets) = (TestWatch::default(), NewSecrets::default());
        let is_allowed = |name: &str| self.allow_secrets.matching(Path::new(name)).is_some();
        self.store.patch_lines(tip, candidate, |line| {
            watch.see_line(&line);
            if line.added && self.keys.appear_in(line.text) {
                review.refuse(Guard::Secret, line.path, "it gains your own credential".into());
            }
            new_secrets.see(&line);
        })?;
        for (path, Finding { kind, fingerprint }) in
            self.store.new_secrets(new_secrets, tip, candidate)?
        {
            if !is_allowed(&fingerprint) && !is_allowed(&path) {
                let reason = format!("it gains a secret: {kind}, fingerprint {fingerprint}");
                review.refuse(Guard::Secret, &path, reason);
            }
        }
        for (path, what) in watch.finish(&review.files) {
            if self.rules.weakened_tests == Severity::Refuse && !self.is_unprotected(&path) {
                review.refuse(Guard::WeakenedTests, &path, what);
            } else {
                review.flag(Guard::WeakenedTests, &path, what);
            }
        }
        Ok(())
    }
}
