//! `--events`: appends a run's records to a file as it goes.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::config::Settings;
use crate::domain::RunId;
use crate::error::UserError;
use crate::journal::{Observer, Record};
use crate::nonblocking_writer::Backlog;
use crate::text::sanitize_json;

/// Wraps an observer so that each record also goes to the `--events` file, if there is one. Several
/// runs may share the file, so each line names its run and is one write.
pub fn with_event_file(mut observer: Observer, settings: &Settings) -> Result<Observer> {
    #[derive(serde::Serialize)]
    struct Line<'a> {
        #[serde(skip_serializing_if = "Option::is_none")]
        run: Option<&'a RunId>,
        #[serde(flatten)]
        record: &'a Record,
    }
    let Some(path) = &settings.events else { return Ok(observer) };
    let file = std::fs::OpenOptions::new().create(true).append(true).open(path);
    let file = file.with_context(|| {
        UserError::input(
            format!("cannot write {}", path.display()),
            "give --events a file in a folder that exists",
        )
    })?;
    let file = Arc::new(file);
    let backlog = Backlog::default();
    Ok(Box::new(move |record, state| {
        // The first record has the run among its own fields.
        let run = match record.event {
            crate::journal::Event::Started(_) => None,
            _ => Some(&state.header.run),
        };
        // A reader that has gone away must not end the run.
        if let Ok(line) = serde_json::to_string(&Line { run, record }) {
            let file = file.clone();
            let line = sanitize_json(&line) + "\n";
            backlog.push(line.len(), move || drop((&*file).write_all(line.as_bytes())));
        }
        if state.ended.is_some() {
            backlog.flush();
        }
        observer(record, state);
    }))
}
