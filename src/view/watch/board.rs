//! What the dashboard holds, and what each key does to it.

use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::pager::{Move, Pager};
use super::panels;
use super::runs::{Scope, Watched};
use crate::journal::{Oid, RunId};
use crate::view::{Line, Tone};

const SCAN_INTERVAL: Duration = Duration::from_millis(500);
/// A file's time can be coarser than the clock.
const SCAN_OVERLAP: Duration = Duration::from_secs(2);
/// At the start, runs that ended this recently are listed too.
const JUST_ENDED: Duration = Duration::from_secs(10 * 60);
const MAX_ENDED_RUNS: usize = 10;

pub struct Board {
    scope: Scope,
    scanned: SystemTime,
    /// Newest first.
    pub runs: Vec<Watched>,
    /// The run that a key was last pressed on. Until then the board keeps to a live one.
    chosen: Option<RunId>,
    pub selected: usize,
    pub page: Page,
    /// For the pages other than the activity, with what its lines were made from.
    pub sheet: Pager,
    source: Option<Source>,
    pub prompt: Option<Prompt>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Activity,
    Details,
    /// Of the timeline's entry with this index, or of all the work.
    Diff(Option<usize>),
}

#[derive(PartialEq)]
enum Source {
    Records(u64, bool),
    Commits(Oid, Oid),
}

/// Takes the place of the list of keys, until the next key.
pub enum Prompt {
    ConfirmStop,
    Message(Line),
}

impl Board {
    pub fn new(scope: Scope) -> Result<Self> {
        let mut board = Self {
            scope,
            scanned: SystemTime::now() - JUST_ENDED,
            runs: Vec::new(),
            chosen: None,
            selected: 0,
            page: Page::Activity,
            sheet: Pager::at_start(),
            source: None,
            prompt: None,
        };
        board.scan()?;
        if board.runs.is_empty() {
            board.runs.extend(board.scope.latest()?.map(Watched::open).transpose()?);
        }
        Ok(board)
    }

    pub fn refresh(&mut self) {
        self.runs.iter_mut().for_each(Watched::catch_up);
        let shown = self.runs.get(self.selected).filter(|run| run.is_running());
        let shown = self.chosen.clone().or(shown.map(|run| run.folder.id.clone()));
        if !self.scanned.elapsed().is_ok_and(|since| since < SCAN_INTERVAL)
            && let Err(error) = self.scan()
        {
            self.complain(&error);
        }
        let position = |is_it: &dyn Fn(&Watched) -> bool| self.runs.iter().position(is_it);
        self.selected = position(&|run| Some(&run.folder.id) == shown.as_ref())
            .or(position(&Watched::is_running))
            .unwrap_or(0);
        if let Err(error) = self.fill_sheet() {
            self.complain(&error);
        }
    }

    fn scan(&mut self) -> Result<()> {
        let since = std::mem::replace(&mut self.scanned, SystemTime::now()) - SCAN_OVERLAP;
        let mut room = MAX_ENDED_RUNS;
        for folder in self.scope.active(since)? {
            let is_new = self.runs.iter().all(|run| run.folder.id != folder.id);
            if is_new && (folder.is_live() || room > 0) {
                room -= usize::from(room > 0 && !folder.is_live());
                // One that cannot be opened must not hide the others.
                match Watched::open(folder) {
                    Ok(run) => self.runs.push(run),
                    Err(error) => self.complain(&error),
                }
            }
        }
        self.runs.sort_by(|a, b| b.folder.id.cmp(&a.folder.id));
        let mut ended = 0;
        self.runs.retain(|run| {
            ended += usize::from(!run.is_running());
            run.is_running()
                || ended <= MAX_ENDED_RUNS
                || self.chosen.as_ref() == Some(&run.folder.id)
        });
        Ok(())
    }

    fn fill_sheet(&mut self) -> Result<()> {
        let Some(run) = self.runs.get(self.selected) else { return Ok(()) };
        let source = match self.page {
            Page::Activity => return Ok(()),
            Page::Details => Source::Records(run.records, run.is_running()),
            Page::Diff(index) => match index.and_then(|index| run.timeline.entries.get(index)) {
                Some(entry) => Source::Commits(entry.before.clone(), entry.after.clone()),
                None => {
                    Source::Commits(run.state.start.origin.commit.clone(), run.state.work.clone())
                }
            },
        };
        if self.source.as_ref() != Some(&source) {
            self.sheet.replace(match self.source.insert(source) {
                Source::Records(..) => panels::details(run)?,
                Source::Commits(from, to) => panels::diff(run, from, to)?,
            });
        }
        Ok(())
    }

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
        // Whoever reads a run, or is about to stop it, must not have it swapped for another.
        let is_deliberate = |run: &&Watched| {
            matches!(key.code, Tab | BackTab)
                || (self.chosen.is_some() && !run.is_running())
                || self.prompt.is_some()
                || self.page != Page::Activity
                || !run.activity.is_following()
        };
        self.chosen =
            self.runs.get(self.selected).filter(is_deliberate).map(|run| run.folder.id.clone());
        ControlFlow::Continue(())
    }

    fn scroll(&mut self, how: Move) {
        match self.page {
            Page::Activity => self.runs[self.selected].activity.go(how),
            _ => self.sheet.go(how),
        }
    }

    fn open(&mut self, page: Page) {
        (self.page, self.sheet, self.source) = (page, Pager::at_start(), None);
    }

    /// All the work comes after the last iteration, and before the first.
    fn step_diff(&mut self, step: isize) {
        let Page::Diff(index) = self.page else { return };
        let count = self.runs[self.selected].timeline.entries.len();
        let next = wrap(index.unwrap_or(count), step, count + 1);
        self.open(Page::Diff((next < count).then_some(next)));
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
            self.complain(&error.into());
        }
    }

    fn complain(&mut self, error: &anyhow::Error) {
        self.prompt =
            Some(Prompt::Message(Line::labelled(Tone::Bad, "error", format!("{error:#}"))));
    }
}

fn wrap(index: usize, step: isize, count: usize) -> usize {
    (index as isize + step).rem_euclid(count as isize) as usize
}
