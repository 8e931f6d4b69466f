//! Connects the user's own terminal to a command in a sandbox.

use std::io::{self, IsTerminal, Write};
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bstr::ByteSlice;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

use crate::guest::protocol::{Command, Exit, Output, Window};
use crate::sandbox::Sandbox;
use crate::supervisor::STOP_TIMEOUT;
use crate::text::EscapeFilter;

/// Colours, a hidden cursor, reports of the mouse and the focus, bracketed paste, and the two
/// extended keyboard modes.
const RESET: &[u8] = b"\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[<99u\x1b[>4m";
const ENTER_OTHER_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_OTHER_SCREEN: &[u8] = b"\x1b[?1049l";

/// The terminal's settings from before raw mode, and whether it shows its other screen.
static BORROWED: Mutex<Option<(Termios, bool)>> = Mutex::new(None);

/// Stops the command when `stop` completes. Without a terminal, it reads standard input as a script.
pub async fn attach(
    sandbox: &Sandbox,
    mut command: Command,
    stop: impl Future<Output = ()>,
) -> Result<Exit> {
    let is_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let _raw = is_terminal.then(RawMode::enter).transpose()?;
    command.terminal = is_terminal.then(window);
    command.env.extend(
        std::env::var("TERM").ok().filter(|_| is_terminal).map(|name| ("TERM".to_owned(), name)),
    );
    let (mut resizes, mut process) =
        (signal(SignalKind::window_change())?, sandbox.spawn(command, tokio::io::stdin()).await?);
    let mut filters = [EscapeFilter::default(), EscapeFilter::default()];
    let mut converse = pin!(async {
        loop {
            tokio::select! {
                _ = resizes.recv(), if is_terminal => sandbox.resize(window()).await?,
                output = process.next() => match output? {
                    Output::Stdout(bytes) => draw(&filters[0].pass(&bytes))?,
                    Output::Stderr(bytes) => io::stderr().write_all(&filters[1].pass(&bytes))?,
                    Output::Exit(exit) => return anyhow::Ok(exit),
                },
            }
        }
    });
    tokio::select! {
        exit = &mut converse => exit,
        () = stop => tokio::time::timeout(STOP_TIMEOUT, async { tokio::join!(converse, sandbox.stop()).0 }).await?,
    }
}

fn draw(bytes: &[u8]) -> io::Result<()> {
    let (entered, left) = (bytes.rfind(ENTER_OTHER_SCREEN), bytes.rfind(LEAVE_OTHER_SCREEN));
    if let Some((_, is_other)) = borrowed().as_mut().filter(|_| entered != left) {
        *is_other = entered > left;
    }
    io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
}

fn borrowed() -> MutexGuard<'static, Option<(Termios, bool)>> {
    BORROWED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Also undoes what a program that was cut off leaves set.
pub fn restore_terminal() {
    let Some((before, is_other)) = borrowed().take() else { return };
    let _ =
        io::stdout().write_all(&[if is_other { LEAVE_OTHER_SCREEN } else { b"" }, RESET].concat());
    let _ = io::stdout().flush();
    // What was typed for the program, or answered to it, must not reach the user's shell.
    let _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, &before);
}

fn window() -> Window {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row > 0);
    size.map_or(Window { rows: 24, columns: 80 }, |size| Window {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

struct RawMode;

impl RawMode {
    fn enter() -> Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        *borrowed() = Some((before, false));
        Ok(Self)
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore_terminal();
    }
}
