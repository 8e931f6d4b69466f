//! What a run tells other programs: `--events` as it goes, and `--notify` when it ends.

use std::io::Write;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;

use crate::backlog::Backlog;
use crate::config::Settings;
use crate::journal::event::Summary;
use crate::journal::{Observer, Record, RunId};
use crate::problem::Problem;
use crate::text::defuse_json;

const NOTIFY_TIMEOUT: Duration = Duration::from_secs(60);

/// Several runs may share the file, so each line names its run and is one write.
pub fn with_events(mut observer: Observer, settings: &Settings) -> Result<Observer> {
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
        Problem::input(
            format!("cannot write {}", path.display()),
            "give --events a file in a folder that exists",
        )
    })?;
    let (file, backlog) = (Arc::new(file), Backlog::default());
    Ok(Box::new(move |record, state| {
        // The first record has the run among its own fields.
        let run = (!matches!(record.event, crate::journal::Event::Started(_)))
            .then_some(&state.start.run);
        // A reader that has gone away must not end the run.
        if let Ok(line) = serde_json::to_string(&Line { run, record }) {
            let (file, line) = (file.clone(), defuse_json(&line) + "\n");
            backlog.push(line.len(), move || drop((&*file).write_all(line.as_bytes())));
        }
        if state.ended.is_some() {
            backlog.flush();
        }
        observer(record, state);
    }))
}

/// Its output goes to standard error, since standard output may be a program's input.
pub async fn notify(command: &str, summary: &Summary) -> Result<()> {
    let mut shell = tokio::process::Command::new("sh");
    let mut child = shell
        .args(["-c", command])
        .stdin(Stdio::piped())
        .stdout(std::io::stderr())
        .kill_on_drop(true)
        .spawn()?;
    let (mut input, json) = (
        child.stdin.take().context("no pipe")?,
        defuse_json(&serde_json::to_string(summary)?) + "\n",
    );
    let finish = async {
        // A command need not read its input.
        let _ = input.write_all(json.as_bytes()).await;
        drop(input);
        child.wait().await
    };
    let status = tokio::time::timeout(NOTIFY_TIMEOUT, finish)
        .await
        .ok()
        .context("it took over a minute")??;
    ensure!(status.success(), "{status}");
    Ok(())
}
