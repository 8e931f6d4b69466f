//! The dashboard's state, and what each key does to it.

use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::pager::{Move, Pager};
use super::panels;
use super::runs::WatchedRun;
use crate::domain::{Oid, RunId};
use crate::view::{Line, Scope, Tone};

const SCAN_INTERVAL: Duration = Duration::from_millis(500);
/// How far each scan looks back before the last one, since a file's time can be coarser than the
/// clock.
const SCAN_OVERLAP: Duration = Duration::from_secs(2);
/// At the start, runs that ended this recently are listed too.
const JUST_ENDED: Duration = Duration::from_secs(10 * 60);
const MAX_ENDED_RUNS: usize = 10;

/// The state of the dashboard.
pub struct Dashboard {
    scope: Scope,
    scanned: SystemTime,
    /// The listed runs, newest first.
    pub runs: Vec<WatchedRun>,
    /// The run that the user is working with. Without one, the dashboard follows a live run.
    pinned: Option<RunId>,
    pub selected: usize,
    pub page: Page,
    /// The lines of the page, unless that is the activity, which each run has a pager for.
    pub pager: Pager,
    /// What the lines of `pager` were made from, so that they are rebuilt only when that changes.
    source: Option<PageSource>,
    pub prompt: Option<Prompt>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Activity,
    Details,
    /// The diff of the timeline's entry with this index, or of all the work.
    Diff(Option<usize>),
}

#[derive(PartialEq)]
enum PageSource {
    Records { count: u64, is_running: bool },
    Commits(Oid, Oid),
}

/// A question or message that replaces the list of keys, until the next key.
pub enum Prompt {
    ConfirmStop,
    Message(Line),
}

impl Dashboard {
    pub fn new(scope: Scope) -> Result<Self> {
        let mut dashboard = Self {
            scope,
            scanned: SystemTime::now() - JUST_ENDED,
            runs: Vec::new(),
            pinned: None,
            selected: 0,
            page: Page::Activity,
            pager: Pager::at_start(),
            source: None,
            prompt: None,
        };
        dashboard.scan()?;
        if dashboard.runs.is_empty()
            && let Some(latest) = dashboard.scope.latest()?
        {
            dashboard.runs.push(WatchedRun::open(latest)?);
        }
        Ok(dashboard)
    }

    /// Reads what is new in each journal, looks for new runs, and updates the page.
    pub fn refresh(&mut self) {
        self.runs.iter_mut().for_each(WatchedRun::catch_up);
        let shown = self.runs.get(self.selected).filter(|run| run.is_running());
        let shown = self.pinned.clone().or(shown.map(|run| run.folder.id.clone()));
        if !self.scanned.elapsed().is_ok_and(|since| since < SCAN_INTERVAL)
            && let Err(error) = self.scan()
        {
            self.show_error(&error);
        }
        self.selected = self
            .runs
            .iter()
            .position(|run| Some(&run.folder.id) == shown.as_ref())
            .or_else(|| self.runs.iter().position(WatchedRun::is_running))
            .unwrap_or(0);
        if let Err(error) = self.update_page() {
            self.show_error(&error);
        }
    }

    /// Adds the runs that were active since the last scan, and drops the oldest that have ended.
    fn scan(&mut self) -> Result<()> {
        let since = std::mem::replace(&mut self.scanned, SystemTime::now()) - SCAN_OVERLAP;
        let mut ended_slots = MAX_ENDED_RUNS;
        for folder in self.scope.active(since)? {
            let is_new = self.runs.iter().all(|run| run.folder.id != folder.id);
            if is_new && (folder.is_live() || ended_slots > 0) {
                if ended_slots > 0 && !folder.is_live() {
                    ended_slots -= 1;
                }
                // One that cannot be opened must not hide the others.
                match WatchedRun::open(folder) {
                    Ok(run) => self.runs.push(run),
                    Err(error) => self.show_error(&error),
                }
            }
        }
        self.runs.sort_by(|a, b| b.folder.id.cmp(&a.folder.id));
        let mut ended = 0;
        self.runs.retain(|run| {
            if !run.is_running() {
                ended += 1;
            }
            run.is_running()
                || ended <= MAX_ENDED_RUNS
                || self.pinned.as_ref() == Some(&run.folder.id)
        });
        Ok(())
    }

    fn update_page(&mut self) -> Result<()> {
        let Some(run) = self.runs.get(self.selected) else { return Ok(()) };
        let source = match self.page {
            Page::Activity => return Ok(()),
            Page::Details => {
                PageSource::Records { count: run.records, is_running: run.is_running() }
            }
            Page::Diff(index) => match index.and_then(|index| run.timeline.entries.get(index)) {
                Some(entry) => PageSource::Commits(entry.before.clone(), entry.after.clone()),
                None => PageSource::Commits(
                    run.state.header.origin.commit.clone(),
                    run.state.work.clone(),
                ),
            },
        };
        if self.source.as_ref() != Some(&source) {
            self.pager.replace(match self.source.insert(source) {
                PageSource::Records { .. } => panels::details(run)?,
                PageSource::Commits(from, to) => panels::diff(run, from, to)?,
            });
        }
        Ok(())
    }

    /// Handles a key. Returns `Break` to quit.
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        use KeyCode::{
            BackTab, Char, Down, End, Esc, Home, Left, PageDown, PageUp, Right, Tab, Up,
        };
        let is_confirming = matches!(self.prompt.take(), Some(Prompt::ConfirmStop));
        let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
        let toggle = |page| if self.page == page { Page::Activity } else { page };
        match key.code {
            Char('c') if has_control => return ControlFlow::Break(()),
            Char('y' | 'Y') if is_confirming && !has_control => self.stop(),
            _ if is_confirming || has_control => {}
            Char('q') => return ControlFlow::Break(()),
            _ if self.runs.is_empty() => {}
            Up | Char('k') => self.scroll(Move::Rows(-1)),
            Down | Char('j') => self.scroll(Move::Rows(1)),
            PageUp | Char('b') => self.scroll(Move::Pages(-1)),
            PageDown | Char(' ') => self.scroll(Move::Pages(1)),
            Home | Char('g') => self.scroll(Move::Start),
            End | Char('G') => self.scroll(Move::End),
            Char('d') if matches!(self.page, Page::Diff(_)) => self.open(Page::Activity),
            Char('d') => self.open(Page::Diff(None)),
            Char('i') => self.open(toggle(Page::Details)),
            Esc => self.open(Page::Activity),
            Left | Char('h') => self.step_diff(-1),
            Right | Char('l') => self.step_diff(1),
            Tab => self.select(1),
            BackTab => self.select(-1),
            Char('s') if self.runs[self.selected].is_running() => {
                self.prompt = Some(Prompt::ConfirmStop)
            }
            _ => {}
        }
        self.update_pin(key.code);
        ControlFlow::Continue(())
    }

    /// Pins the selected run if the user is reading it or is about to stop it, so that it is not
    /// swapped for another.
    fn update_pin(&mut self, key: KeyCode) {
        let Some(run) = self.runs.get(self.selected) else {
            self.pinned = None;
            return;
        };
        let is_in_use = matches!(key, KeyCode::Tab | KeyCode::BackTab)
            || (self.pinned.is_some() && !run.is_running())
            || self.prompt.is_some()
            || self.page != Page::Activity
            || !run.activity.is_following();
        self.pinned = if is_in_use { Some(run.folder.id.clone()) } else { None };
    }

    fn scroll(&mut self, how: Move) {
        match self.page {
            Page::Activity => self.runs[self.selected].activity.scroll(how),
            _ => self.pager.scroll(how),
        }
    }

    fn open(&mut self, page: Page) {
        self.page = page;
        self.pager = Pager::at_start();
        self.source = None;
    }

    /// Moves to the next or previous diff. That of all the work comes after the last iteration, and
    /// before the first.
    fn step_diff(&mut self, step: isize) {
        let Page::Diff(index) = self.page else { return };
        let count = self.runs[self.selected].timeline.entries.len();
        let next = wrap(index.unwrap_or(count), step, count + 1);
        self.open(Page::Diff(if next < count { Some(next) } else { None }));
    }

    fn select(&mut self, step: isize) {
        self.selected = wrap(self.selected, step, self.runs.len());
        self.open(if let Page::Diff(_) = self.page { Page::Diff(None) } else { self.page });
    }

    fn stop(&mut self) {
        let run = &self.runs[self.selected];
        if run.is_running()
            && let Err(error) = fs_err::write(run.folder.stop_request(), "")
        {
            self.show_error(&error.into());
        }
    }

    fn show_error(&mut self, error: &anyhow::Error) {
        self.prompt =
            Some(Prompt::Message(Line::labelled(Tone::Bad, "error", format!("{error:#}"))));
    }
}

fn wrap(index: usize, step: isize, count: usize) -> usize {
    (index as isize + step).rem_euclid(count as isize) as usize
}
