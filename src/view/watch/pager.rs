//! A scrolling view of wrapped lines. Only those near the window are ever measured.

use std::collections::VecDeque;

use ratatui::Frame;
use ratatui::layout::{Rect, Size};
use ratatui::style::Style;
use ratatui::text::{self, Span};
use ratatui::widgets::{Paragraph, Wrap};

use crate::view::{Line, Tone};

/// The most lines that `extend` keeps. `logs` has the older ones.
const MAX_LINES: usize = 20_000;

#[derive(Default)]
pub struct Pager {
    lines: VecDeque<Line>,
    /// The first row that is shown. `None` follows the end.
    top: Option<Position>,
    /// The window's size when it was last drawn.
    window: Size,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    line: usize,
    /// The row within that line, once it is wrapped.
    row: usize,
}

#[derive(Clone, Copy)]
pub enum Move {
    Rows(isize),
    Pages(isize),
    Start,
    End,
}

impl Pager {
    /// A pager that follows the end as lines are added.
    pub fn following() -> Self {
        Self::default()
    }

    pub fn at_start() -> Self {
        Self { top: Some(Position::default()), ..Self::default() }
    }

    pub fn is_following(&self) -> bool {
        self.top.is_none()
    }

    pub fn extend(&mut self, lines: impl IntoIterator<Item = Line>) {
        self.lines.extend(lines);
        let excess = self.lines.len().saturating_sub(MAX_LINES);
        self.lines.drain(..excess);
        if let Some(top) = &mut self.top {
            top.line = top.line.saturating_sub(excess);
        }
    }

    /// Replaces the lines, and keeps the scroll position.
    pub fn replace(&mut self, lines: Vec<Line>) {
        self.top = Some(self.position());
        self.lines = lines.into();
    }

    pub fn scroll(&mut self, how: Move) {
        let page = self.window.height.saturating_sub(1).max(1) as isize;
        let position = match how {
            Move::Rows(rows) => self.moved(self.position(), rows),
            Move::Pages(pages) => self.moved(self.position(), pages * page),
            Move::Start => Position::default(),
            Move::End => self.last_page(),
        };
        self.top = if position < self.last_page() { Some(position) } else { None };
    }

    /// Draws the visible rows, and returns how many lines begin below the window.
    pub fn draw(&mut self, frame: &mut Frame, area: Rect) -> usize {
        self.window = area.as_size();
        let Position { line, row } = self.position();
        let shown = self.lines.iter().skip(line).take(area.height.into()).map(styled);
        frame.render_widget(wrapped(shown.collect()).scroll((row as u16, 0)), area);
        let bottom = self.moved(Position { line, row }, area.height as isize - 1);
        self.lines.len().saturating_sub(bottom.line + 1)
    }

    fn position(&self) -> Position {
        let last = self.last_page();
        match self.top {
            Some(top) => self.moved(top, 0).min(last),
            None => last,
        }
    }

    fn last_page(&self) -> Position {
        self.moved(Position { line: self.lines.len(), row: 0 }, -(self.window.height as isize))
    }

    /// The position that is this many rows below `from`, or above it for a negative number.
    fn moved(&self, from: Position, rows: isize) -> Position {
        let mut line = from.line.min(self.lines.len());
        let mut row = from.row as isize + rows;
        while row < 0 && line > 0 {
            line -= 1;
            row += self.height(line);
        }
        while line < self.lines.len() && row >= self.height(line) {
            row -= self.height(line);
            line += 1;
        }
        Position { line, row: row.max(0) as usize }
    }

    fn height(&self, line: usize) -> isize {
        wrapped(vec![styled(&self.lines[line])]).line_count(self.window.width).max(1) as isize
    }
}

fn wrapped(lines: Vec<text::Line<'static>>) -> Paragraph<'static> {
    Paragraph::new(lines).wrap(Wrap { trim: false })
}

/// Converts a line for ratatui.
pub fn styled(line: &Line) -> text::Line<'static> {
    let style = |tone| match tone {
        Tone::Plain => Style::new(),
        Tone::Strong => Style::new().bold(),
        Tone::Quiet => Style::new().dim(),
        Tone::Good => Style::new().green(),
        Tone::Warning => Style::new().yellow(),
        Tone::Bad => Style::new().red(),
    };
    line.parts().map(|(tone, text)| Span::styled(text.replace('\t', "    "), style(tone))).collect()
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn shown(pager: &mut Pager) -> String {
        let mut terminal = Terminal::new(TestBackend::new(2, 2)).unwrap();
        terminal.draw(|frame| _ = pager.draw(frame, frame.area())).unwrap();
        terminal.backend().buffer().content.iter().map(|cell| cell.symbol()).collect()
    }

    #[test]
    fn every_row_of_a_line_taller_than_the_window_can_be_read() {
        let mut pager = Pager::following();
        pager.extend(["aabbccdd", "ee"].map(Line::plain));
        for rows in ["ddee", "ccdd", "bbcc", "aabb", "aabb"] {
            assert_eq!(shown(&mut pager), rows);
            pager.scroll(Move::Rows(-1));
        }
    }

    #[test]
    fn new_lines_move_the_window_only_at_the_end() {
        let mut pager = Pager::following();
        pager.extend(["aa", "bb", "cc"].map(Line::plain));
        assert_eq!(shown(&mut pager), "bbcc");
        pager.scroll(Move::Rows(-1));
        pager.extend([Line::plain("dd")]);
        assert_eq!(shown(&mut pager), "aabb");
        pager.scroll(Move::Pages(5));
        pager.extend([Line::plain("ee")]);
        assert_eq!(shown(&mut pager), "ddee");
    }
}
