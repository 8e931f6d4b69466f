//! Connects the user's own terminal to a command in a sandbox.

use std::io::{self, IsTerminal, Write};
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bstr::ByteSlice;
use futures::future::LocalBoxFuture;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

use crate::exec::STOP_TIMEOUT;
use crate::guest::protocol::{Command, Exit, Output, TerminalSize};
use crate::run::UserTerminal;
use crate::sandbox::Sandbox;
use crate::text::EscapeFilter;

/// Turns off colours, a hidden cursor, reports of the mouse and the focus, bracketed paste, and the two
/// extended keyboard modes.
const RESET: &[u8] = b"\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[<99u\x1b[>4m";
const ENTER_ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049l";

/// What must be restored. It is global, so that a second Ctrl-C can do so before it exits.
static SAVED: Mutex<Option<SavedTerminal>> = Mutex::new(None);

struct SavedTerminal {
    /// From before raw mode.
    settings: Termios,
    shows_alternate_screen: bool,
}

/// This process's own terminal. Without one, a command reads standard input as a script.
pub struct Tty;

impl UserTerminal for Tty {
    fn attach<'a>(
        &'a self,
        sandbox: &'a Sandbox,
        command: Command,
        stop: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, Result<Exit>> {
        Box::pin(attach(sandbox, command, stop))
    }
}

async fn attach(
    sandbox: &Sandbox,
    mut command: Command,
    stop: impl Future<Output = ()>,
) -> Result<Exit> {
    let is_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let _raw = if is_terminal { Some(RawMode::enter()?) } else { None };
    command.terminal = is_terminal.then(window);
    if is_terminal && let Ok(name) = std::env::var("TERM") {
        command.env.push(("TERM".to_owned(), name));
    }
    let mut resizes = signal(SignalKind::window_change())?;
    let mut process = sandbox.spawn(command, tokio::io::stdin()).await?;
    let mut stdout_filter = EscapeFilter::default();
    let mut stderr_filter = EscapeFilter::default();
    let mut relay = pin!(async {
        loop {
            tokio::select! {
                _ = resizes.recv(), if is_terminal => sandbox.resize(window()).await?,
                output = process.next() => match output? {
                    Output::Stdout(bytes) => draw(&stdout_filter.filter(&bytes))?,
                    Output::Stderr(bytes) => io::stderr().write_all(&stderr_filter.filter(&bytes))?,
                    Output::Exit(exit) => return anyhow::Ok(exit),
                },
            }
        }
    });
    tokio::select! {
        exit = &mut relay => exit,
        () = stop => tokio::time::timeout(STOP_TIMEOUT, async { tokio::join!(relay, sandbox.stop()).0 }).await?,
    }
}

/// Writes the command's output, and notes whether it switches screens.
fn draw(bytes: &[u8]) -> io::Result<()> {
    let entered = bytes.rfind(ENTER_ALTERNATE_SCREEN);
    let left = bytes.rfind(LEAVE_ALTERNATE_SCREEN);
    if entered != left
        && let Some(saved) = saved_terminal().as_mut()
    {
        saved.shows_alternate_screen = entered > left;
    }
    io::stdout().write_all(bytes)?;
    io::stdout().flush()
}

fn saved_terminal() -> MutexGuard<'static, Option<SavedTerminal>> {
    SAVED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Leaves raw mode, and undoes what a program that was cut off leaves set.
pub fn restore_terminal() {
    let Some(saved) = saved_terminal().take() else { return };
    let leave = if saved.shows_alternate_screen { LEAVE_ALTERNATE_SCREEN } else { b"" };
    let _ = io::stdout().write_all(&[leave, RESET].concat());
    let _ = io::stdout().flush();
    // What was typed for the program, or answered to it, must not reach the user's shell.
    let _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, &saved.settings);
}

fn window() -> TerminalSize {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_row > 0 => TerminalSize { rows: size.ws_row, columns: size.ws_col },
        _ => TerminalSize { rows: 24, columns: 80 },
    }
}

struct RawMode;

impl RawMode {
    fn enter() -> Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        *saved_terminal() = Some(SavedTerminal { settings: before, shows_alternate_screen: false });
        Ok(Self)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore_terminal();
    }
}
