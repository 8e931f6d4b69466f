//! What a plan, stories or features add to the judging of an iteration.

use anyhow::Result;

use super::checklist::{Checklist, Headway};
use super::requirements::Requirements;
use super::session::Session;
use crate::config::until::REQUIREMENTS_FILE;
use crate::journal::event::{Collection, Flag, Guard};
use crate::journal::purpose::Purpose;
use crate::journal::{Event, Oid};
use crate::text;

/// How the work stands by the run's lists. A run without one is always finished by them.
pub struct Standing {
    pub headway: Headway,
    pub is_readable: bool,
    pub is_finished: bool,
    /// For the agent.
    pub remarks: Vec<String>,
    pub flags: Vec<Flag>,
}

impl Session {
    pub(super) fn standing(&self, tip: &Oid, work: &Oid) -> Result<Standing> {
        let (before, now) = (self.checklist(tip)?, self.checklist(work)?);
        let known = self.journal.read(|state| state.vanished.clone());
        let headway = now.since(&before, &known);
        let mut remarks: Vec<String> =
            now.troubles().map(|trouble| format!("The run cannot end while {trouble}.")).collect();
        let news: Vec<&String> =
            headway.vanished.iter().filter(|name| !known.contains(name)).collect();
        if !news.is_empty() {
            let names: String = news.iter().take(20).map(|name| format!("\n- {name}")).collect();
            remarks.push(format!("These items were open, and are gone. Put back each that is still to do; the user is told of the rest.{names}"));
        }
        let features: Vec<&str> =
            headway.ticked.iter().filter(|item| item.is_feature).map(|item| &*item.name).collect();
        let haste =
            self.start.settings.features().filter(|_| features.len() > 1).map(|folder| Flag {
                guard: Guard::Method,
                path: self.start.path_of(folder),
                text: format!(
                    "{} features were finished in one iteration: {}",
                    features.len(),
                    text::list(&features, 5)
                ),
            });
        remarks.extend(haste.as_ref().map(|flag| format!("{}. Finish only one.", flag.text)));
        let is_stale = self.requirements_changed(work)?;
        Ok(Standing {
            is_readable: now.troubles().next().is_none(),
            // Deleting the rest does not finish a plan before the agent has been asked about it.
            is_finished: now.is_finished() && news.is_empty() && !is_stale,
            remarks,
            flags: haste.into_iter().chain(self.unheeded_requirements(tip, work)?).collect(),
            headway,
        })
    }

    fn unheeded_requirements(&self, tip: &Oid, work: &Oid) -> Result<Option<Flag>> {
        let is_settled = self.requirements_changed(tip)? && !self.requirements_changed(work)?;
        let is_unheeded = is_settled
            && !self
                .store
                .changes(tip, work)?
                .iter()
                .any(|change| change.path.ends_with(b".feature"));
        let text = "it has changed, and the agent changed no feature for that".into();
        Ok(is_unheeded.then(|| Flag {
            guard: Guard::Method,
            path: self.start.path_of(REQUIREMENTS_FILE),
            text,
        }))
    }

    /// Tells the user what the agent will find.
    pub(super) fn introduce_lists(&self) -> Result<()> {
        let (tip, is_new) = self.journal.read(|state| (state.tip.clone(), state.turns == 0));
        if is_new && matches!(self.start.purpose, Purpose::Task) {
            self.checklist(&tip)?.troubles().try_for_each(|trouble| {
                self.journal.notice(format!("{trouble}, so the agent is to write it"))
            })?;
            if self.requirements_changed(&tip)? {
                self.journal.notice(format!(
                    "{REQUIREMENTS_FILE} has changed, so the agent goes back to the features"
                ))?;
            }
        }
        self.note_progress()
    }

    pub(super) fn checklist(&self, commit: &Oid) -> Result<Checklist> {
        Checklist::read(&self.start, &self.store, commit)
    }

    /// Progress is that of the work that has passed.
    pub(super) fn note_progress(&self) -> Result<()> {
        let (tip, known) = self.journal.read(|state| (state.tip.clone(), state.progress));
        let progress = self.checklist(&tip)?.progress().filter(|progress| Some(*progress) != known);
        progress.map_or(Ok(()), |progress| self.journal.record(Event::Progressed(progress)))
    }

    pub(super) fn requirements_changed(&self, commit: &Oid) -> Result<bool> {
        Requirements::of(&self.start, &self.store)
            .map_or(Ok(false), |requirements| requirements.have_changed(commit))
    }

    /// Notes in the work that an agent has been over the requirements as they are.
    pub(super) async fn stamp_requirements(&mut self, work: Collection) -> Result<Collection> {
        let stamped = Requirements::of(&self.start, &self.store)
            .map(|requirements| requirements.stamp(&work.snapshot));
        let Some((snapshot, tree)) = stamped.transpose()?.flatten() else { return Ok(work) };
        self.desk.put_back(&snapshot).await?;
        let work = Collection { snapshot, tree, ..work };
        self.journal.record(Event::Collected(work.clone())).map(|()| work)
    }
}
