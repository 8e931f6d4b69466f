//! Lays the dashboard out for the terminal's size.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Style;
use ratatui::widgets::{Block, Borders, Paragraph};

use super::board::{Board, Page, Prompt};
use super::pager::{Pager, styled};
use super::panels;
use super::runs::Watched;
use crate::text;
use crate::view::Line;
use crate::view::Tone::{Plain, Quiet, Strong, Warning};

/// From this width the panels stand beside the activity, and not above it.
const WIDE: u16 = 120;
const SIDE_WIDTH: u16 = 40;
/// Below this height only the activity has room.
const LOW: u16 = 13;

pub fn draw(frame: &mut Frame, board: &mut Board) {
    let area = frame.area();
    let listed = match board.runs.len() {
        0 | 1 => 0,
        count => (count as u16).min(area.height / 6) + 1,
    };
    let [list, heading, body, footer] =
        Layout::vertical([Length(listed), Length(4), Fill(1), Length(1)]).areas(area);
    put(frame, footer, &[keys(board)]);
    if board.runs.is_empty() {
        let waiting = "Waiting for a run or a queue to start in this repository.";
        return put(frame, heading, &[Line::plain(waiting)]);
    }
    draw_list(frame, list, board);
    let run = &mut board.runs[board.selected];
    draw_heading(frame, heading, run);
    let title = match board.page {
        Page::Activity => {
            let rest = draw_panels(frame, body, run);
            return draw_pager(frame, rest, "Activity", &mut run.activity);
        }
        Page::Details => "Details".to_owned(),
        Page::Diff(index) => match index.and_then(|index| run.timeline.entries.get(index)) {
            Some(entry) => format!("Diff of iteration {}, {}", entry.number, entry.mark().word),
            None => "Diff of all the work, checked or not".to_owned(),
        },
    };
    draw_pager(frame, body, &title, &mut board.sheet);
}

fn draw_list(frame: &mut Frame, area: Rect, board: &Board) {
    let running = board.runs.iter().filter(|run| run.is_running()).count();
    let title = format!("{running} running, {} ended", board.runs.len() - running);
    let area = titled(frame, area, &title);
    let first = (board.selected + 1).saturating_sub(area.height.into());
    for ((index, run), row) in board.runs.iter().enumerate().skip(first).zip(area.rows()) {
        let [pointer, rest] = Layout::horizontal([Length(2), Fill(1)]).areas(row);
        put(frame, pointer, &[Line::new(Strong, if index == board.selected { ">" } else { "" })]);
        put(frame, rest, &[panels::listed(run)]);
    }
}

fn draw_heading(frame: &mut Frame, area: Rect, run: &Watched) {
    let [title, phase, gauges] = Layout::vertical([Length(1), Length(1), Length(2)]).areas(area);
    let name = Line::new(Strong, format!(" {}  {}", run.folder.id, run.state.start.task.title));
    frame.render_widget(Paragraph::new(styled(&name)).style(Style::new().reversed()), title);
    put(frame, phase, &[panels::phase(run)]);
    let [left, right] = Layout::horizontal([Fill(1); 2]).spacing(2).areas(gauges);
    let room = usize::from(left.width);
    put(frame, left, &[panels::iterations(run, room), panels::spend(run, room)]);
    put(
        frame,
        right,
        &[panels::plan(run, room - room.min(1)), panels::clock(run, room - room.min(1))],
    );
}

/// Returns what is left for the activity.
fn draw_panels(frame: &mut Frame, area: Rect, run: &Watched) -> Rect {
    if area.height < LOW {
        return area;
    }
    let (checks, refusals) = (panels::checks(run), panels::refusals(run));
    let (places, rest): ([Rect; 3], _) = if area.width >= WIDE {
        let [rest, side] = Layout::horizontal([Fill(1), Length(SIDE_WIDTH)]).spacing(2).areas(area);
        let height = |lines: &[Line]| Length((lines.len().max(1) as u16 + 2).min(area.height / 3));
        (Layout::vertical([height(&checks.1), Fill(1), height(&refusals.1)]).areas(side), rest)
    } else {
        let [top, rest] = Layout::vertical([Length((area.height / 3).min(8)), Fill(1)]).areas(area);
        (Layout::horizontal([Fill(1); 3]).spacing(2).areas(top), rest)
    };
    let files = panels::files(run, places[1].width.into());
    let counts = [checks.1.len(), run.files().len(), refusals.1.len()];
    for (((title, mut lines), count), place) in
        [checks, files, refusals].into_iter().zip(counts).zip(places)
    {
        let place = titled(frame, place, &title);
        if count > place.height.into() {
            lines.truncate(place.height.saturating_sub(1).into());
            lines.push(Line::new(Quiet, format!("and {} more", count - lines.len())));
        }
        lines.extend((count == 0).then(|| Line::new(Quiet, "none")));
        put(frame, place, &lines);
    }
    rest
}

fn draw_pager(frame: &mut Frame, area: Rect, title: &str, pager: &mut Pager) {
    let inner = titled(frame, area, title);
    let below = pager.draw(frame, inner);
    if below > 0 {
        let note = Line::new(Warning, format!(" {} below ", text::count(below, "line")));
        frame.render_widget(Block::new().title_top(styled(&note).right_aligned()), area);
    }
}

fn keys(board: &Board) -> Line {
    let run = board.runs.get(board.selected);
    match (&board.prompt, run) {
        (Some(Prompt::Message(line)), _) => return line.clone(),
        (Some(Prompt::ConfirmStop), Some(run)) => {
            return Line::new(Warning, format!("Stop run {}? ", run.folder.id))
                .and(Plain, "Its work is saved. y/n");
        }
        _ => {}
    }
    let is_diff = matches!(board.page, Page::Diff(_));
    let keys = [
        (true, "q", "quit"),
        (run.is_some_and(Watched::is_running), "s", "stop"),
        (run.is_some() && !is_diff, "d", "diff"),
        (run.is_some() && board.page == Page::Activity, "i", "details"),
        (board.page != Page::Activity, "esc", "back"),
        (is_diff, "←→", "iteration"),
        (run.is_some(), "↑↓", "scroll"),
        (board.runs.len() > 1, "tab", "next run"),
    ];
    keys.into_iter()
        .filter(|(applies, ..)| *applies)
        .fold(Line::default(), |line, (_, key, does)| {
            line.and(Strong, key).and(Quiet, format!(" {does}   "))
        })
}

/// Draws a rule with a title, and returns the room below it.
fn titled(frame: &mut Frame, area: Rect, title: &str) -> Rect {
    let title = styled(&Line::new(Strong, format!("{title} "))).style(Style::new().not_dim());
    let block = Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title);
    frame.render_widget(&block, area);
    block.inner(area)
}

fn put(frame: &mut Frame, area: Rect, lines: &[Line]) {
    frame.render_widget(Paragraph::new(lines.iter().map(styled).collect::<Vec<_>>()), area);
}
