//! The live view: a dashboard that only reads journals, and so works from any terminal.

mod board;
mod pager;
mod panels;
mod runs;
mod screen;

use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::signal::unix::{SignalKind, signal};

use self::board::Board;
pub use self::runs::Scope;

const REFRESH: Duration = Duration::from_millis(200);

pub fn watch(scope: Scope) -> Result<()> {
    let (mut board, signals) = (Board::new(scope)?, signals()?);
    let result = ratatui::try_init()
        .map_err(Into::into)
        .and_then(|mut terminal| show(&mut board, &mut terminal, &signals));
    ratatui::restore();
    result
}

fn show(
    board: &mut Board,
    terminal: &mut DefaultTerminal,
    signals: &mpsc::Receiver<()>,
) -> Result<()> {
    while signals.try_recv().is_err() {
        board.refresh();
        // Drawing also notices a new size.
        terminal.draw(|frame| screen::draw(frame, board))?;
        if event::poll(REFRESH)?
            && let Event::Key(key) = event::read()?
            && board.press(key).is_break()
        {
            break;
        }
    }
    Ok(())
}

/// Tells of a signal that would otherwise leave the terminal in raw mode.
fn signals() -> Result<mpsc::Receiver<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (mut interrupts, mut terminations) = {
        let _context = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
        });
        sender.send(())
    });
    Ok(receiver)
}
