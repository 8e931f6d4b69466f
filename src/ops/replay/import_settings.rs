//! Makes a run's specification from a record. An exported file is untrusted: it says what the work
//! is, and may loosen nothing.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::Import;
use crate::config::Settings;
use crate::config::keys::{FromRecord, Key};
use crate::config::layers::{Layer, SettingsStack, as_map};
use crate::config::paths::resolve;
use crate::config::trust::is_harmless;
use crate::domain::Outcome;
use crate::domain::step::RunKind;
use crate::error::UserError;
use crate::journal::Event;
use crate::ops::{ImportMode, NewRun, Recording};
use crate::spec::images::is_pinned;
use crate::spec::task::{self, marker_file};
use crate::spec::{RunBuilder, RunSpec, TaskText};
use crate::{agent, text};

impl Recording {
    /// Makes the run that replays this record, or goes on from it.
    pub fn into_run(self, mode: ImportMode, here: &Path, arguments: &[Layer]) -> Result<NewRun> {
        self.validate(mode)?;
        let mut builder = RunBuilder::new(here, arguments)?;
        let run = &self.state.header;
        let is_flag = |key: &str| arguments.iter().any(|layer| layer.values.contains_key(key));
        let layer = self.settings_layer(mode, &builder, &is_flag)?;
        builder.stack.push(&layer)?;
        ensure!(
            mode == ImportMode::Replay
                || run.origin.check_files.is_none()
                || builder.stack.settings.check_files.is_some(),
            UserError::input(
                "the recorded run was checked with files that its agent could not see",
                "name them again with --check-files"
            )
        );
        self.choose_start(mode, &mut builder, &is_flag)?;

        let task = self.task(mode, &builder)?;
        let mut spec = builder.finish(task, run.purpose.clone())?;
        spec.folder =
            resolve(Path::new(""), &run.folder.to_string_lossy()).unwrap_or_default().into();
        spec.detected.toolchain.clone_from(&run.toolchain);
        spec.detected.summary = None;
        if !["image", "base", "dockerfile", "agent", "agent-command"].into_iter().any(is_flag) {
            spec.known_images =
                run.agents.iter().filter(|image| is_pinned(&image.image_id)).cloned().collect();
        }
        self.choose_policy(mode, &mut spec, arguments, is_flag("policy"))?;
        Ok(NewRun { spec, import: Some(Import { mode, recording: Arc::new(self) }) })
    }

    /// The record's settings that apply here, with a note on those that were dropped.
    fn settings_layer(
        &self,
        mode: ImportMode,
        builder: &RunBuilder,
        is_flag: &dyn Fn(&str) -> bool,
    ) -> Result<Layer> {
        let run = &self.state.header;
        let is_foreign = self.unpacked.is_some();
        // A replay begins with the checks that its original began with, and follows their changes.
        let first = match &self.steps[0].event {
            Event::Started(start) if mode == ImportMode::Replay => Some(&start.settings),
            _ => None,
        };
        let theirs = Settings {
            check: first.unwrap_or(&run.settings).check.clone(),
            ..run.settings.clone()
        };
        let FilteredSettings { mut values, dropped } =
            filter_settings(&theirs, &builder.stack.settings, is_foreign)?;
        let is_ours = |key: &str| {
            is_flag(key) || mode == ImportMode::Resume && builder.stack.origins.contains_key(key)
        };
        values.retain(|key, _| {
            !is_ours(key) && !(key.ends_with("check") && (is_ours("check") || is_ours("no-check")))
        });
        let dropped: Vec<String> = dropped.into_iter().filter(|key| !is_flag(key)).collect();
        if !is_flag("agent") && !is_flag("agent-command") && run.agents[0].agent != agent::COMMAND {
            values.insert("agent".into(), run.agents.iter().map(|image| &*image.agent).collect());
        }
        let note = (!dropped.is_empty()).then(|| {
            format!("a record may not set {}, so your own settings apply", dropped.join(", "))
        });
        Ok(Layer { origin: "the record".into(), values, note })
    }

    /// The new run's task. A resumed run takes a flag or its prompt file, like any other.
    fn task(&self, mode: ImportMode, builder: &RunBuilder) -> Result<TaskText> {
        let run = &self.state.header;
        let settings = &builder.stack.settings;
        let top = &builder.repository.top;
        let text = task::read(&self.folder.task())?;
        let file = marker_file(run.task.file.as_deref(), &run.repository)
            .and_then(|file| resolve(Path::new(""), &file));
        let file = file.map(|file| top.join(file));
        if mode == ImportMode::Replay {
            return Ok(TaskText { text, file });
        }
        let is_given = settings.prompt.is_some() || settings.prompt_file.is_some();
        let is_usual =
            file.is_some() && file == task::in_any_case(&builder.here.join(task::DEFAULT_FILE));
        if matches!(run.purpose, RunKind::Task) && (is_given || is_usual) {
            return TaskText::load(settings, &builder.here, top, task::DEFAULT_FILE, None);
        }
        // The record must not pick just any file here for the agent to be shown.
        Ok(TaskText {
            file: file.filter(|file| task::read(file).is_ok_and(|ours| ours == text)),
            text,
        })
    }

    /// Refuses a record that cannot be used in this way.
    fn validate(&self, mode: ImportMode) -> Result<()> {
        let run = &self.state.header;
        let refuse =
            |why: &str, hint: &str| UserError::input(format!("run {} {why}", run.run), hint);
        ensure!(!run.agents.is_empty(), refuse("names no agent", "export it again"));
        if mode == ImportMode::Resume {
            let is_complete =
                self.state.ended.as_ref().is_some_and(|stop| stop.outcome == Outcome::Complete);
            ensure!(!run.is_replay(), refuse("is a replay", "resume the record that it replays"));
            ensure!(
                !is_complete,
                refuse("is complete", "get its result with `ralphbox replay FILE --branch NAME`")
            );
            return Ok(());
        }
        ensure!(
            !self.state.history.is_empty(),
            refuse("has no finished iteration to compare with", "replay another run")
        );
        let hint = "`ralphbox verify BRANCH` repeats its checks";
        ensure!(
            !self.steps.iter().any(|record| matches!(record.event, Event::Attended)),
            refuse("was interactive, and keystrokes are not recorded", hint)
        );
        ensure!(
            run.settings.direct_auth.is_none(),
            refuse("used --direct-auth, so the gateway saw none of its exchanges", hint)
        );
        Ok(())
    }

    /// Sets what the run starts from, and whether a replay lands.
    fn choose_start(
        &self,
        mode: ImportMode,
        builder: &mut RunBuilder,
        is_flag: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        let origin = &self.state.header.origin;
        let settings = &mut builder.stack.settings;
        let head = if builder.repository.has_branches() { origin.head.as_ref() } else { None };
        let require_commit = |head| {
            let problem = || {
                UserError::input(
                    format!("this repository lacks the commit {head}, which the run started from"),
                    "fetch it first",
                )
            };
            builder.repository.commit_named(&format!("{head}")).ok().with_context(problem)
        };
        if mode == ImportMode::Resume {
            if let Some(head) = head.filter(|head| **head == origin.commit && !is_flag("from")) {
                settings.from = require_commit(head)?.as_str().parse().ok();
            }
            return Ok(());
        }
        // Only a flag asks for a replay to land.
        settings.apply &= is_flag("apply");
        if !is_flag("branch") {
            settings.branch = None;
        }
        settings.from = None;
        settings.commit_every = None;
        settings.check_files = None;
        settings.direct_auth = None;
        if settings.branch.is_some()
            && let Some(head) = head
        {
            require_commit(head)?;
        }
        if (settings.branch.is_some() || settings.apply)
            && self.state.ended.as_ref().is_none_or(|stop| stop.outcome != Outcome::Complete)
        {
            bail!(UserError::input(
                "the recorded run is not complete, so it has no result to land",
                "drop --branch and --apply, or resume the record"
            ));
        }
        fs_err::create_dir_all(self.folder.exchanges())?;
        settings.replies = Some(self.folder.exchanges());
        Ok(())
    }

    /// Chooses between the record's policy and the user's. A file's policy is never taken if it
    /// allows more.
    fn choose_policy(
        &self,
        mode: ImportMode,
        spec: &mut RunSpec,
        arguments: &[Layer],
        is_named: bool,
    ) -> Result<()> {
        let run = &self.state.header;
        let beyond = run.policy.keys_beyond(&spec.policy).join(", ");
        if self.unpacked.is_some() && !beyond.is_empty() {
            // It may be tighter in other ways, and the default must not undo those for a live agent.
            let unclear = UserError::input(
                format!(
                    "the record's policy ({}) allows more than yours, in {beyond}",
                    text::clip(&run.settings.policy, 100)
                ),
                "give the flags that it ran with again, or choose a --policy",
            );
            ensure!(mode == ImportMode::Replay || is_named, unclear);
            spec.stack.notes.push(format!(
                "the record's policy allows more than yours in {beyond}, so `{}` applies; flags such as --policy and --allow-host widen it",
                spec.settings().policy
            ));
        } else if !is_named || self.unpacked.is_some() {
            spec.policy = run.policy.clone();
            spec.policy.apply_settings(&SettingsStack::of(arguments)?.settings);
            spec.stack.settings.policy = text::clip(&run.settings.policy, 100);
        }
        Ok(())
    }
}

struct FilteredSettings {
    values: Map<String, Value>,
    /// The keys that would have loosened ours.
    dropped: Vec<String>,
}

/// Keeps those of the record's settings that may apply here.
fn filter_settings(
    theirs: &Settings,
    ours: &Settings,
    is_foreign: bool,
) -> Result<FilteredSettings> {
    let mut values = as_map(theirs)?;
    let own = as_map(ours)?;
    let mut dropped = Vec::new();
    let defaults = as_map(&Settings::default())?;
    values.retain(|key, value| {
        if own[key] == *value {
            return false;
        }
        let is_literal = key == "env" && theirs.env.iter().all(|variable| variable.value.is_some());
        let is_allowed = match Key::named(key).from_record {
            FromRecord::Never => return false,
            FromRecord::IfOwn => return !is_foreign,
            FromRecord::Always => true,
            FromRecord::IfHarmless => !is_foreign || is_literal || is_harmless(key, theirs, ours),
        };
        if !is_allowed && defaults[key] != *value {
            dropped.push(key.clone());
        }
        is_allowed
    });
    Ok(FilteredSettings { values, dropped })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_strangers_settings_say_what_the_work_is_and_reach_nothing_on_the_host() {
        let theirs = json!({
            "check": ["make test"], "agent-command": "./agent", "max-cost": 5,
            "notify": "touch pwned", "events": "/tmp/x", "model-url": "http://a.test", "direct-auth": "KEY", "apply": true,
            "env": ["HOME_TOKEN"], "registry-auth": ["a.test=TOKEN"], "include": ["/etc/passwd"], "check-files": "/etc",
            "memory": "64g", "allow-host": ["a.test"], "dockerfile": "/tmp/Dockerfile", "image": "evil", "ca-bundle": "/tmp/ca",
            "services": {"db": {"image": "evil", "ports": [1]}},
        });
        let FilteredSettings { values, dropped } =
            filter_settings(&serde_json::from_value(theirs).unwrap(), &Settings::default(), true)
                .unwrap();
        assert_eq!(values.keys().collect::<Vec<_>>(), ["agent-command", "check", "max-cost"]);
        assert_eq!(dropped, ["include", "registry-auth", "env", "memory", "services"]);
    }
}
