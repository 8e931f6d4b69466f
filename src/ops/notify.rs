//! `--notify`: runs the user's command when a run ends.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;

use crate::domain::RunSummary;
use crate::text::sanitize_json;

const NOTIFY_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs the command with the summary as JSON on its standard input. Its output goes to standard
/// error, since standard output may be a program's input.
pub async fn notify(command: &str, summary: &RunSummary) -> Result<()> {
    let mut shell = tokio::process::Command::new("sh");
    let mut child = shell
        .args(["-c", command])
        .stdin(Stdio::piped())
        .stdout(std::io::stderr())
        .kill_on_drop(true)
        .spawn()?;
    let mut input = child.stdin.take().context("no pipe")?;
    let json = sanitize_json(&serde_json::to_string(summary)?) + "\n";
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
