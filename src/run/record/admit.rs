//! Makes a plan from a record. A file is a stranger's: it says what the work is, and may loosen nothing.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::Recording;
use crate::agent;
use crate::config::Keys;
use crate::config::Settings;
use crate::config::layers::{Layer, Stack, as_map};
use crate::config::paths::resolve;
use crate::config::trust::is_harmless;
use crate::journal::Event;
use crate::journal::event::{Lineage, Outcome};
use crate::journal::purpose::Purpose;
use crate::problem::Problem;
use crate::run::Draft;
use crate::run::images::is_pinned;
use crate::run::plan::{Plan, marker_file};
use crate::run::task::{self, TaskText};
use crate::text;

/// These act only inside a sandbox.
const OF_THE_WORK: Keys = Keys::Only(
    "agent-command model model-api continue no-check check-retries stuck-after stuck-similarity",
);
/// These belong to one start of one run, on its own machine.
const NEVER: Keys = Keys::Only(
    "prompt prompt-file check-files agent from branch apply commit-every no-git events notify \
     replies model-url direct-auth locked",
);
/// The policy stands for these, and the images' ids for the rest.
const ELSEWHERE: Keys = Keys::Only(
    "policy allow-host registry private-host tools unprotect allow-secret image base dockerfile \
     build-context build-network ca-bundle",
);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Replay,
    Resume,
}

impl Recording {
    pub fn plan(self, purpose: Use, here: &Path, arguments: &[Layer]) -> Result<Plan> {
        self.vet(purpose)?;
        let (mut draft, run) = (Draft::new(here, arguments)?, &self.state.start);
        let is_foreign = self.unpacked.is_some();
        let is_flag = |key: &str| arguments.iter().any(|layer| layer.values.contains_key(key));
        // A replay begins with the checks that its original began with, and follows their changes.
        let first = match &self.steps[0].event {
            Event::Started(start) if purpose == Use::Replay => Some(&start.settings),
            _ => None,
        };
        let theirs = Settings {
            check: first.unwrap_or(&run.settings).check.clone(),
            ..run.settings.clone()
        };
        let (mut values, dropped) = admit(&theirs, &draft.stack.settings, is_foreign)?;
        let is_ours = |key: &str| {
            is_flag(key) || purpose == Use::Resume && draft.stack.origins.contains_key(key)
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
        draft.stack.push(&Layer { origin: "the record".into(), values, note })?;
        ensure!(
            purpose == Use::Replay
                || run.origin.check_files.is_none()
                || draft.stack.settings.check_files.is_some(),
            Problem::input(
                "the recorded run was checked with files that its agent could not see",
                "name them again with --check-files"
            )
        );
        self.choose_start(purpose, &mut draft, &is_flag)?;

        let task = self.task(purpose, &draft)?;
        let mut plan = draft.finish(task, run.purpose.clone())?;
        plan.folder =
            resolve(Path::new(""), &run.folder.to_string_lossy()).unwrap_or_default().into();
        plan.guess.toolchain.clone_from(&run.toolchain);
        plan.guess.summary = None;
        if !["image", "base", "dockerfile", "agent", "agent-command"].into_iter().any(is_flag) {
            plan.known_images =
                run.agents.iter().filter(|image| is_pinned(&image.image_id)).cloned().collect();
        }
        self.choose_policy(purpose, &mut plan, arguments, is_flag("policy"))?;
        let lineage = if purpose == Use::Replay { Lineage::Replays } else { Lineage::Continues };
        plan.record = Some((lineage(run.run.clone()), Arc::new(self)));
        Ok(plan)
    }

    /// A resumed run is steered like any other, by a flag or by its prompt file.
    fn task(&self, purpose: Use, draft: &Draft) -> Result<TaskText> {
        let (run, settings, top) =
            (&self.state.start, &draft.stack.settings, &draft.repository.top);
        let text = task::read(&self.folder.task())?;
        let file = marker_file(run.task.file.as_deref(), &run.repository)
            .and_then(|file| resolve(Path::new(""), &file));
        let file = file.map(|file| top.join(file));
        if purpose == Use::Replay {
            return Ok(TaskText { text, file });
        }
        let is_given = settings.prompt.is_some() || settings.prompt_file.is_some();
        let is_usual =
            file.is_some() && file == task::in_any_case(&draft.here.join(task::DEFAULT_FILE));
        if matches!(run.purpose, Purpose::Task) && (is_given || is_usual) {
            return TaskText::load(settings, (&draft.here, top), task::DEFAULT_FILE, None);
        }
        // The record must not pick just any file here for the agent to be shown.
        Ok(TaskText {
            file: file.filter(|file| task::read(file).is_ok_and(|ours| ours == text)),
            text,
        })
    }

    fn vet(&self, purpose: Use) -> Result<()> {
        let (run, refuse) = (&self.state.start, |why: &str, hint: &str| {
            Problem::input(format!("run {} {why}", self.state.start.run), hint)
        });
        ensure!(!run.agents.is_empty(), refuse("names no agent", "export it again"));
        if purpose == Use::Resume {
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

    fn choose_start(
        &self,
        purpose: Use,
        draft: &mut Draft,
        is_flag: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        let (origin, settings) = (&self.state.start.origin, &mut draft.stack.settings);
        let head = origin.head.as_ref().filter(|_| draft.repository.has_branches());
        let needs_head = |head| {
            let problem = || {
                Problem::input(
                    format!("this repository lacks the commit {head}, which the run started from"),
                    "fetch it first",
                )
            };
            draft.repository.commit_named(&format!("{head}")).ok().with_context(problem)
        };
        if purpose == Use::Resume {
            if let Some(head) = head.filter(|head| **head == origin.commit && !is_flag("from")) {
                settings.from = needs_head(head)?.as_str().parse().ok();
            }
            return Ok(());
        }
        // Only a flag asks for a replay to land.
        settings.apply &= is_flag("apply");
        settings.branch = settings.branch.take().filter(|_| is_flag("branch"));
        (settings.from, settings.commit_every, settings.check_files, settings.direct_auth) =
            (None, None, None, None);
        if settings.branch.is_some() {
            head.map(needs_head).transpose()?;
        }
        if (settings.branch.is_some() || settings.apply)
            && self.state.ended.as_ref().is_none_or(|stop| stop.outcome != Outcome::Complete)
        {
            bail!(Problem::input(
                "the recorded run is not complete, so it has no result to land",
                "drop --branch and --apply, or resume the record"
            ));
        }
        fs_err::create_dir_all(self.folder.exchanges())?;
        settings.replies = Some(self.folder.exchanges());
        Ok(())
    }

    fn choose_policy(
        &self,
        purpose: Use,
        plan: &mut Plan,
        arguments: &[Layer],
        is_named: bool,
    ) -> Result<()> {
        let run = &self.state.start;
        let beyond = run.policy.keys_beyond(&plan.policy).join(", ");
        if self.unpacked.is_some() && !beyond.is_empty() {
            // It may be tighter in other ways, and the default must not undo those for a live agent.
            let unclear = Problem::input(
                format!(
                    "the record's policy ({}) allows more than yours, in {beyond}",
                    text::clip(&run.settings.policy, 100)
                ),
                "give the flags that it ran with again, or choose a --policy",
            );
            ensure!(purpose == Use::Replay || is_named, unclear);
            plan.stack.notes.push(format!(
                "the record's policy allows more than yours in {beyond}, so `{}` applies; flags such as --policy and --allow-host widen it",
                plan.settings().policy
            ));
        } else if !is_named || self.unpacked.is_some() {
            plan.policy = run.policy.clone();
            plan.policy.adjust(&Stack::of(arguments)?.settings);
            plan.stack.settings.policy = text::clip(&run.settings.policy, 100);
        }
        Ok(())
    }
}

/// The record's settings that apply here, and the keys of those that would have loosened ours.
fn admit(
    theirs: &Settings,
    ours: &Settings,
    is_foreign: bool,
) -> Result<(Map<String, Value>, Vec<String>)> {
    let (mut values, own, mut dropped) = (as_map(theirs)?, as_map(ours)?, Vec::new());
    let defaults = as_map(&Settings::default())?;
    values.retain(|key, value| {
        let is_literal = key == "env" && theirs.env.iter().all(|variable| variable.value.is_some());
        if NEVER.has(key) || own[key] == *value || is_foreign && ELSEWHERE.has(key) {
            return false;
        }
        let is_admitted =
            !is_foreign || is_literal || OF_THE_WORK.has(key) || is_harmless(key, theirs, ours);
        dropped.extend((!is_admitted && defaults[key] != *value).then(|| key.clone()));
        is_admitted
    });
    Ok((values, dropped))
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
        let (values, dropped) =
            admit(&serde_json::from_value(theirs).unwrap(), &Settings::default(), true).unwrap();
        assert_eq!(values.keys().collect::<Vec<_>>(), ["agent-command", "check", "max-cost"]);
        assert_eq!(dropped, ["include", "registry-auth", "env", "memory", "services"]);
    }
}
