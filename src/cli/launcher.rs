//! The launcher of a command that works on one run.

use anyhow::Result;

use super::signals::cancel_on_signals;
use crate::ops::Launcher;
use crate::text::secrets::Redactor;
use crate::view::Terminal;

/// A launcher that stops on Ctrl-C, and shows the progress of images.
pub fn launcher(terminal: &Terminal) -> Result<Launcher> {
    let message = "Stopping, and saving the work. Ctrl-C again exits at once.";
    let cancel = cancel_on_signals(terminal, message)?;
    let terminal = terminal.clone();
    Ok(Launcher::with_cancel(
        cancel,
        move |progress| terminal.image_progress(progress),
        Redactor::default(),
    ))
}
