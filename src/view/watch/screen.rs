//! Lays the dashboard out for the terminal's size.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Style;
use ratatui::widgets::{Block, Borders, Paragraph};

use super::dashboard::{Dashboard, Page, Prompt};
use super::pager::{Pager, styled};
use super::panels::{self, Panel};
use super::runs::WatchedRun;
use crate::text;
use crate::view::Line;
use crate::view::Tone::{Plain, Quiet, Strong, Warning};

/// From this width the panels stand beside the activity, and not above it.
const MIN_SIDE_BY_SIDE_WIDTH: u16 = 120;
const SIDE_WIDTH: u16 = 40;
/// Below this height only the activity has room.
const MIN_PANELS_HEIGHT: u16 = 13;

pub fn draw(frame: &mut Frame, dashboard: &mut Dashboard) {
    let area = frame.area();
    let list_height = match dashboard.runs.len() {
        0 | 1 => 0,
        count => (count as u16).min(area.height / 6) + 1,
    };
    let [list, heading, body, footer] =
        Layout::vertical([Length(list_height), Length(4), Fill(1), Length(1)]).areas(area);
    draw_lines(frame, footer, &[footer_line(dashboard)]);
    if dashboard.runs.is_empty() {
        let waiting = "Waiting for a run or a queue to start in this repository.";
        return draw_lines(frame, heading, &[Line::plain(waiting)]);
    }
    draw_list(frame, list, dashboard);
    let run = &mut dashboard.runs[dashboard.selected];
    draw_heading(frame, heading, run);
    let title = match dashboard.page {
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
    draw_pager(frame, body, &title, &mut dashboard.pager);
}

fn draw_list(frame: &mut Frame, area: Rect, dashboard: &Dashboard) {
    let running = dashboard.runs.iter().filter(|run| run.is_running()).count();
    let title = format!("{running} running, {} ended", dashboard.runs.len() - running);
    let area = draw_title(frame, area, &title);
    let first = (dashboard.selected + 1).saturating_sub(area.height.into());
    for ((index, run), row) in dashboard.runs.iter().enumerate().skip(first).zip(area.rows()) {
        let [pointer, rest] = Layout::horizontal([Length(2), Fill(1)]).areas(row);
        draw_lines(
            frame,
            pointer,
            &[Line::new(Strong, if index == dashboard.selected { ">" } else { "" })],
        );
        draw_lines(frame, rest, &[panels::list_row(run)]);
    }
}

fn draw_heading(frame: &mut Frame, area: Rect, run: &WatchedRun) {
    let [title, status, gauges] = Layout::vertical([Length(1), Length(1), Length(2)]).areas(area);
    let name = Line::new(Strong, format!(" {}  {}", run.folder.id, run.state.header.task.title));
    frame.render_widget(Paragraph::new(styled(&name)).style(Style::new().reversed()), title);
    draw_lines(frame, status, &[panels::status(run)]);
    let [left, right] = Layout::horizontal([Fill(1); 2]).spacing(2).areas(gauges);
    let room = usize::from(left.width);
    draw_lines(frame, left, &[panels::iterations(run, room), panels::spend(run, room)]);
    draw_lines(
        frame,
        right,
        &[
            panels::progress(run, room.saturating_sub(1)),
            panels::clock(run, room.saturating_sub(1)),
        ],
    );
}

/// Draws the panels of checks, files and refusals, and returns the area that is left for the
/// activity.
fn draw_panels(frame: &mut Frame, area: Rect, run: &WatchedRun) -> Rect {
    if area.height < MIN_PANELS_HEIGHT {
        return area;
    }
    let checks = panels::checks(run);
    let refusals = panels::refusals(run);
    let (places, rest): ([Rect; 3], _) = if area.width >= MIN_SIDE_BY_SIDE_WIDTH {
        let [rest, side] = Layout::horizontal([Fill(1), Length(SIDE_WIDTH)]).spacing(2).areas(area);
        let height = |lines: &[Line]| Length((lines.len().max(1) as u16 + 2).min(area.height / 3));
        (
            Layout::vertical([height(&checks.lines), Fill(1), height(&refusals.lines)]).areas(side),
            rest,
        )
    } else {
        let [top, rest] = Layout::vertical([Length((area.height / 3).min(8)), Fill(1)]).areas(area);
        (Layout::horizontal([Fill(1); 3]).spacing(2).areas(top), rest)
    };
    let files = panels::files(run, places[1].width.into());
    for (panel, place) in [checks, files, refusals].into_iter().zip(places) {
        draw_panel(frame, place, panel);
    }
    rest
}

fn draw_panel(frame: &mut Frame, area: Rect, panel: Panel) {
    let area = draw_title(frame, area, &panel.title);
    let mut lines = panel.lines;
    if panel.item_count > area.height.into() {
        lines.truncate(area.height.saturating_sub(1).into());
        lines.push(Line::new(Quiet, format!("and {} more", panel.item_count - lines.len())));
    }
    if panel.item_count == 0 {
        lines.push(Line::new(Quiet, "none"));
    }
    draw_lines(frame, area, &lines);
}

fn draw_pager(frame: &mut Frame, area: Rect, title: &str, pager: &mut Pager) {
    let inner = draw_title(frame, area, title);
    let below = pager.draw(frame, inner);
    if below > 0 {
        let note = Line::new(Warning, format!(" {} below ", text::count(below, "line")));
        frame.render_widget(Block::new().title_top(styled(&note).right_aligned()), area);
    }
}

/// The last line: the prompt if there is one, or else the keys that apply.
fn footer_line(dashboard: &Dashboard) -> Line {
    let run = dashboard.runs.get(dashboard.selected);
    match (&dashboard.prompt, run) {
        (Some(Prompt::Message(line)), _) => return line.clone(),
        (Some(Prompt::ConfirmStop), Some(run)) => {
            return Line::new(Warning, format!("Stop run {}? ", run.folder.id))
                .and(Plain, "Its work is saved. y/n");
        }
        _ => {}
    }
    let is_diff = matches!(dashboard.page, Page::Diff(_));
    let keys = [
        (true, "q", "quit"),
        (run.is_some_and(WatchedRun::is_running), "s", "stop"),
        (run.is_some() && !is_diff, "d", "diff"),
        (run.is_some() && dashboard.page == Page::Activity, "i", "details"),
        (dashboard.page != Page::Activity, "esc", "back"),
        (is_diff, "←→", "iteration"),
        (run.is_some(), "↑↓", "scroll"),
        (dashboard.runs.len() > 1, "tab", "next run"),
    ];
    let mut line = Line::default();
    for (applies, key, action) in keys {
        if applies {
            line = line.and(Strong, key).and(Quiet, format!(" {action}   "));
        }
    }
    line
}

/// Draws a rule with a title, and returns the room below it.
fn draw_title(frame: &mut Frame, area: Rect, title: &str) -> Rect {
    let title = styled(&Line::new(Strong, format!("{title} "))).style(Style::new().not_dim());
    let block = Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title);
    frame.render_widget(&block, area);
    block.inner(area)
}

fn draw_lines(frame: &mut Frame, area: Rect, lines: &[Line]) {
    frame.render_widget(Paragraph::new(lines.iter().map(styled).collect::<Vec<_>>()), area);
}
