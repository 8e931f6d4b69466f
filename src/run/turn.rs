//! The agent's part of an iteration.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::sync::Notify;

use super::attended::Attendance;
use super::feedback::feedback;
use super::narrator::Narrator;
use super::plan::marker_file;
use super::prompt::Prompt;
use super::session::Session;
use super::{task, untrusted, workflow};
use crate::agent::Listener;
use crate::config::policy::Phase;
use crate::gateway::model::{ModelDoor, Trouble};
use crate::journal::event::{ActivityKind, AgentEnd, End};
use crate::journal::{Event, Oid};
use crate::sandbox::Sandbox;
use crate::supervisor::{Job, Pipe};
use crate::text::{self, Tail};
use crate::workspace::Filters;

/// How long an agent may linger once it has finished, or has been refused for good.
const LINGER: Duration = Duration::from_secs(3);
/// The agent's start comes before the engine's work on the next container.
const WARM_UP_DELAY: Duration = Duration::from_millis(20);
impl Session {
    /// Returns trouble with the provider, which voids the iteration.
    pub(super) async fn take_turn(&mut self) -> Result<Option<Trouble>> {
        self.recall_preferred_agent();
        let prompt = self.prompt()?;
        match self.attendance.clone() {
            Attendance::Interactive(lend) => self.attended_turn(prompt, &*lend).await,
            _ => self.turn(prompt).await,
        }
    }

    /// `None` if the run has halted. `opening` is the first message of an interactive session.
    pub(super) async fn begin_turn(
        &mut self,
        opening: Option<&str>,
    ) -> Result<Option<(Sandbox, Job)>> {
        let (iteration, tip, turn, remembers) = self.journal.read(|state| {
            (
                state.iterations() + 1,
                state.tip.clone(),
                state.turns + 1,
                workflow::keeps_conversation(state),
            )
        });
        let member = &self.crew[self.on_duty];
        let forget = if remembers { &[] } else { &member.agent.manifest.conversation[..] };
        let sandbox = self.desk.fresh_sandbox(&tip, forget).await?;
        if self.halt.reason().is_some() {
            return Ok(None);
        }
        self.player.iter().try_for_each(|player| player.load(turn))?;

        // `--model` names one provider's model.
        let model = self.start.settings.model.as_deref().filter(|_| self.on_duty == 0);
        let script = member.agent.script(&member.tools, model, remembers, opening);
        let job = Job {
            env: member
                .env
                .iter()
                .cloned()
                .chain([("RALPHBOX_ITERATION".into(), iteration.to_string())])
                .collect(),
            model: member.door.clone(),
            forwards: self.services.forwards.clone(),
            ..Job::new(Phase::Agent, &script, format!("{iteration}-agent.log"))
        };
        self.journal
            .record(Event::IterationStarted { iteration, agent: member.agent.name.clone() })?;
        self.judge.warm_up();
        Ok(Some((sandbox, job)))
    }

    pub(super) async fn turn(&mut self, prompt: String) -> Result<Option<Trouble>> {
        let (iteration, tip) =
            self.journal.read(|state| (state.iterations() + 1, state.tip.clone()));
        fs_err::write(self.folder.prompt(iteration), &prompt)?;
        let Some((sandbox, job)) = self.begin_turn(None).await? else { return Ok(None) };
        let (job, member) = (Job { input: prompt.into_bytes(), ..job }, &self.crew[self.on_duty]);
        let manifest = &member.agent.manifest;

        let (mut listener, mut errors) = (Listener::new(manifest.events), Tail::new(4 << 10));
        let (mut narrator, has_ended) = (Narrator::new(&self.journal, &job.log), Notify::new());
        let hear = |pipe, lines: &[u8]| {
            match pipe {
                Pipe::Stdout => listener.hear(lines, &mut |kind, text| narrator.tell(kind, text)),
                Pipe::Stderr => {
                    errors.push(lines);
                    narrator.tell(ActivityKind::Stderr, &String::from_utf8_lossy(lines));
                }
            }
            if listener.has_ended {
                has_ended.notify_one();
            }
            narrator.failure.take().map_or(Ok(()), Err)
        };
        let is_over = async {
            tokio::select! {
                () = troubled(member.door.as_deref()) => {}
                () = has_ended.notified() => tokio::time::sleep(LINGER).await,
            }
        };
        let (mirror, warm, store) = (&mut self.desk.mirror, &mut self.desk.warm, &self.store);
        let mut wear = mirror.wear;
        let meanwhile = async {
            tokio::time::sleep(WARM_UP_DELAY).await;
            warm.top_up(1);
            let described = mirror.describe(&sandbox, Some(&tip)).await;
            (
                described,
                store
                    .keep("passing", &tip)
                    .and(store.keep("work", mirror.commit()))
                    .and(store.stand_by()),
            )
        };
        let (ran, (described, kept)) = tokio::join!(
            self.workshop.supervisor.run(&sandbox, &mut wear, job, is_over, hear),
            meanwhile
        );
        let ran = kept.and(ran)?;
        self.desk.mirror.wear = wear;
        if ran.end == End::Lost || described.is_err() {
            sandbox.destroy().await?;
        } else {
            self.desk.used = Some(sandbox);
        }

        let (has_ended, report) = (listener.has_ended, listener.report());
        let end = match ran.end {
            End::Stopped if has_ended => End::Exit(report.error.is_some().into()),
            End::Exit(0) if report.error.is_some() => End::Exit(1),
            end => end,
        };
        if let Some(door) = member.door.as_ref().filter(|_| end == End::Timeout) {
            door.time_ran_out();
        }
        let has_failed = matches!(end, End::Exit(1..) | End::Timeout);
        let trouble = member.door.as_ref().and_then(|door| door.take_trouble(has_failed));
        // Without the door, only the agent can tell of a limit. A reset in the past is a skewed clock.
        let limit =
            report.limited_until.filter(|_| member.door.is_none()).map(|reset| Trouble::Wait {
                reason: "the agent has reached its usage limit".into(),
                duration: reset.duration_since(SystemTime::now()).unwrap_or_default().max(LINGER),
            });
        let trouble = trouble.or(limit);
        let end = if trouble.is_some() && !end.is_success() { End::Stopped } else { end };
        if let Some(error) = report.error.as_ref().filter(|_| trouble.is_none()) {
            narrator.tell(ActivityKind::ToolError, error);
        }
        let errors =
            report.error.map_or_else(|| errors.into_text(), |error| text::clip(&error, 4 << 10));
        self.journal.record(Event::AgentEnded(AgentEnd {
            end,
            duration_ms: ran.duration_ms,
            message: report.message,
            errors,
        }))?;
        // Work that the budget cut short is judged like any other.
        Ok(trouble.filter(|trouble| *trouble != Trouble::Spent))
    }

    fn prompt(&self) -> Result<String> {
        let (iteration, step, tip, retry) = self.journal.read(|state| {
            (
                state.iterations() + 1,
                state.step_index(),
                state.tip.clone(),
                workflow::retry_message(state),
            )
        });
        let task = match self.start.purpose.steps().get(step) {
            Some(step) => workflow::task(step, retry.as_deref()),
            None => self.current_task()?,
        };
        let (settings, policy) = (&self.start.settings, &self.start.policy);
        if policy.untrusted_task {
            let findings = untrusted::screen(&task).findings;
            if !findings.is_empty() {
                self.journal
                    .warn(format!("the task may be an injection: {}", findings.join("; ")))?;
            }
        }
        let (file, feedback) = (
            marker_file(self.start.task.file.as_deref(), &self.start.repository),
            self.journal.read(feedback),
        );
        Ok(Prompt {
            task: &task,
            settings,
            policy,
            purpose: &self.start.purpose,
            step,
            iteration,
            is_attended: self.attendance.is_interactive(),
            requirements_changed: self.requirements_changed(&tip)?,
            marker_file: file.as_deref(),
            filters: &self.filters.as_ref().map(Filters::programs).unwrap_or_default(),
            feedback: &feedback,
        }
        .render())
    }

    /// The prompt file as it is now. While an editor or a change of branch has it missing or
    /// empty, the last good text stands.
    fn current_task(&self) -> Result<String> {
        let last = fs_err::read_to_string(self.folder.task())?;
        let Some(file) = &self.start.task.file else { return Ok(last) };
        // A change of branch could have put a link to a private file in its place.
        let is_in_place = file.canonicalize().is_ok_and(|real| real == *file);
        match task::read(file)
            .ok()
            .filter(|text| is_in_place && !text.trim().is_empty())
            .map(|text| self.keys.redact_text(&text))
        {
            Some(text) if text == last => Ok(last),
            Some(_) if self.is_another_branchs(file)? => {
                let name = file.display();
                let warning = format!(
                    "the branch that is checked out has another {name}, so the run keeps its own"
                );
                self.journal.warn(warning).map(|()| last)
            }
            Some(text) => {
                self.journal.notice(format!(
                    "{} has changed, and the agent gets the new text",
                    file.display()
                ))?;
                task::store(&self.folder, &text)?;
                Ok(text)
            }
            None => self
                .journal
                .warn(format!(
                    "{} is missing, empty or unreadable, so its last text is used",
                    file.display()
                ))
                .map(|()| last),
        }
    }

    /// Whether the user has checked out a branch that has another version of this file committed.
    fn is_another_branchs(&self, file: &Path) -> Result<bool> {
        let (repository, origin) = (&self.repository, &self.start.origin);
        let Ok(path) = file.strip_prefix(&repository.top) else { return Ok(false) };
        let (branch, head) = (repository.current_branch()?, repository.head()?);
        let committed = |commit: &Option<Oid>| repository.text_at(commit.as_ref()?, path);
        let has_moved = branch != origin.branch || branch.is_none();
        Ok(has_moved && committed(&head) != committed(&origin.head))
    }
}

/// Completes a little after the door can serve no more, so that the agent can say why it stops.
pub(super) async fn troubled(door: Option<&ModelDoor>) {
    match door {
        Some(door) => door.troubled().await,
        None => std::future::pending().await,
    }
    tokio::time::sleep(LINGER).await;
}
