//! Brings a stored run in line with what has happened to it since: a power cut, or a move of its
//! repository.

use anyhow::{Result, ensure};

use crate::atomic_file;
use crate::domain::{Oid, Outcome, RunHeader};
use crate::error::UserError;
use crate::git::{Repository, Store};
use crate::journal::{Event, Journal, JournalReader, LineReader, Record, RunFolder};

/// Repairs a run after a power cut, and records a move of its repository. Does nothing to a run
/// that another process has locked, or to one that needs nothing.
pub fn recover(folder: &RunFolder) -> Result<()> {
    if folder.is_live() {
        return Ok(());
    }
    // Whatever a run had written by its end is on the disk.
    if JournalReader::ending(folder)?.is_none() || Store::open(folder).has_empty_files() {
        let Ok(_lock) = folder.lock() else { return Ok(()) };
        restore_first_line(folder)?;
        drop_lost_work(folder)?;
    }
    // Whoever reads a damaged journal says so.
    let state = JournalReader::open(folder).and_then(|mut reader| reader.fold());
    if let Some(repository) = state.ok().and_then(|state| state.header.moved_to()) {
        let Ok(_lock) = folder.lock() else { return Ok(()) };
        silent_journal(folder)?.record(Event::Moved { repository })?;
    }
    Ok(())
}

fn silent_journal(folder: &RunFolder) -> Result<Journal> {
    Journal::reopen(folder, Box::new(|_, _| {}))
}

/// Begins an emptied journal again, with whatever is in the agent's volumes as its first iteration.
fn restore_first_line(folder: &RunFolder) -> Result<()> {
    let first = LineReader::open(&folder.journal())?.next_line()?;
    if first.is_some_and(|line| !line.contains(&0)) {
        return Ok(());
    }
    let copy = std::fs::read(folder.start_copy()).unwrap_or_default();
    let hint = format!("start a new run; `ralphbox clean {}` removes this one", folder.id);
    let lost = UserError::environment(format!("the journal of run {} is empty", folder.id), hint);
    ensure!(serde_json::from_slice::<Record>(&copy).is_ok(), lost);
    replace_journal(folder, &[copy])?;
    let journal = silent_journal(folder)?;
    if let Some(volumes) = folder.latest_volumes() {
        let agent = journal.read(|state| state.header.agents[0].agent.clone());
        journal.record(Event::WorkspaceFilled { site: volumes })?;
        journal.record(Event::IterationStarted { iteration: 1, agent })?;
    }
    journal.warn("the journal was empty, as after a power cut, so the run counts its iterations and its cost from zero".into())
}

/// Goes back to the last iteration that the store has whole. The agent's volumes have the rest,
/// and are collected again.
fn drop_lost_work(folder: &RunFolder) -> Result<()> {
    let mut reader = LineReader::open(&folder.journal())?;
    let mut lines = Vec::new();
    // A block that never reached the disk reads as zeros.
    let mut first_gap = None;
    while let Some(line) = reader.next_line()? {
        match serde_json::from_slice::<Record>(&line) {
            Ok(record) => lines.push((line, record.event)),
            Err(_) if line.contains(&0) => first_gap = first_gap.or(Some(lines.len())),
            Err(_) => return Ok(()),
        }
    }
    let Some((_, Event::Started(header))) = lines.first() else { return Ok(()) };
    let events: Vec<&Event> = lines.iter().map(|(_, event)| event).collect();
    let store = Store::open(folder);
    let first_lost = first_lost(&store, header, &events)?;
    if first_lost.is_some() && restore_from_branch(&store, folder)? {
        return Ok(());
    }
    let Some(cut) = first_lost.into_iter().chain(first_gap).min() else { return Ok(()) };

    // Without its collection, the iteration's branches and stashes are looked at again too.
    let is_step =
        |event: &&Event| matches!(event, Event::Collected(_) | Event::IterationStarted { .. });
    let cut = match events[..cut].iter().rposition(is_step) {
        Some(step) if matches!(events[step], Event::Collected(_)) => step,
        _ => cut,
    };
    let kept = lines
        .iter()
        .enumerate()
        .filter(|(index, (_, event))| *index < cut || survives_rollback(event));
    replace_journal(folder, &kept.map(|(_, (line, _))| line.clone()).collect::<Vec<_>>())?;
    silent_journal(folder)?.warn(
        "the run's latest files were damaged, as by a power cut, so that work is taken from the agent's volumes again".into(),
    )
}

/// Refills the store of a complete run from its branch, since it has no volumes. Returns whether
/// the run is such a one.
fn restore_from_branch(store: &Store, folder: &RunFolder) -> Result<bool> {
    let Ok(state) = JournalReader::open(folder)?.fold() else { return Ok(false) };
    let is_complete = state.ended.is_some_and(|stop| stop.outcome == Outcome::Complete);
    if !is_complete {
        return Ok(false);
    }
    let Some(landing) = state.landed else { return Ok(false) };
    let repository = Repository::of_run(&state.header)?;
    store.import_branch(&repository, &state.header.origin.commit, &landing.commit)?;
    Ok(true)
}

/// The index of the first event that names something that the store has lost.
fn first_lost(store: &Store, header: &RunHeader, events: &[&Event]) -> Result<Option<usize>> {
    let origin = &header.origin;
    store.remove_damaged_files(&origin.commit)?;
    let is_whole = |count: usize| {
        let named = events[..count].iter().flat_map(|event| event.commits());
        store.has_all(&origin.commit, &origin.other_objects().chain(named).collect::<Vec<&Oid>>())
    };
    let mut whole = 0;
    let mut broken = events.len();
    let has_lost_nothing = is_whole(broken)?;
    ensure!(
        has_lost_nothing || is_whole(whole)?,
        UserError::environment(
            format!("run {} has lost the files that it started from", header.run),
            format!("start a new run; `ralphbox clean {}` removes this one", header.run)
        )
    );
    if origin.dressed.is_some() && !store.path().join("index").exists() {
        store.load_attributes(&origin.commit)?;
    }
    if has_lost_nothing {
        return Ok(None);
    }
    while broken - whole > 1 {
        let middle = whole.midpoint(broken);
        if is_whole(middle)? { whole = middle } else { broken = middle }
    }
    // Git refuses to serve a repository in which a branch leads nowhere.
    ["work", "passing"].iter().try_for_each(|name| store.set_branch(name, &origin.commit))?;
    Ok(Some(whole))
}

/// Whether an event is true whatever has become of the work: money was spent, or settings changed.
fn survives_rollback(event: &Event) -> bool {
    matches!(
        event,
        Event::Resumed { .. }
            | Event::Moved { .. }
            | Event::WorkspaceFilled { .. }
            | Event::ModelRequested { .. }
            | Event::ModelReplied { .. }
            | Event::ModelRefused { .. }
            | Event::Connection { .. }
            | Event::Waited { .. }
            | Event::Activity { .. }
            | Event::Warning { .. }
    )
}

/// Writes these lines as the journal, and keeps the old one beside it.
fn replace_journal(folder: &RunFolder, lines: &[Vec<u8>]) -> Result<()> {
    fs_err::copy(folder.journal(), folder.path().join("journal.damaged"))?;
    Ok(atomic_file::write(&folder.journal(), lines.concat())?)
}
