//! The live view: a dashboard that only reads journals, and so works from any terminal.

mod dashboard;
mod pager;
mod panels;
pub mod runs;
mod screen;

use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::signal::unix::{SignalKind, signal};

use super::Scope;
use dashboard::Dashboard;

const REFRESH: Duration = Duration::from_millis(200);

/// Shows the dashboard until the user quits.
pub fn watch(scope: Scope) -> Result<()> {
    let mut dashboard = Dashboard::new(scope)?;
    let signals = listen_for_signals()?;
    let result = ratatui::try_init()
        .map_err(Into::into)
        .and_then(|mut terminal| event_loop(&mut dashboard, &mut terminal, &signals));
    ratatui::restore();
    result
}

fn event_loop(
    dashboard: &mut Dashboard,
    terminal: &mut DefaultTerminal,
    signals: &mpsc::Receiver<()>,
) -> Result<()> {
    while signals.try_recv().is_err() {
        dashboard.refresh();
        // Drawing also notices a new size.
        terminal.draw(|frame| screen::draw(frame, dashboard))?;
        if event::poll(REFRESH)?
            && let Event::Key(key) = event::read()?
            && dashboard.press(key).is_break()
        {
            break;
        }
    }
    Ok(())
}

/// Catches the signals that would otherwise leave the terminal in raw mode. The channel gets a
/// message for the first.
fn listen_for_signals() -> Result<mpsc::Receiver<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let context = runtime.enter();
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    drop(context);
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} }
        });
        sender.send(())
    });
    Ok(receiver)
}
