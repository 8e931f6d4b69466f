//! Runs a setup step or a check, and keeps what its output says of a failure.

use std::io::BufReader;

use anyhow::Result;

use super::obstacle::Signs;
use crate::journal::event::{CheckRun, End};
use crate::sandbox::Sandbox;
use crate::supervisor::{Job, Supervisor};
use crate::text;
use crate::workspace::Wear;

/// The result is recorded under `title`.
pub async fn run(
    supervisor: &Supervisor,
    sandbox: &Sandbox,
    wear: &mut Wear,
    title: &str,
    job: Job,
) -> Result<(CheckRun, Signs)> {
    let (log, mut signs) = (Some(job.log.clone()), Signs::default());
    let read = |_, lines: &[u8]| {
        signs.read(lines);
        Ok(())
    };
    let ran = supervisor.run(sandbox, wear, job, std::future::pending(), read).await?;
    let excerpt = match ran.end {
        End::Exit(0) | End::Stopped => String::new(),
        _ => {
            let excerpt = || text::excerpt(BufReader::new(fs_err::File::open(ran.log)?));
            tokio::task::spawn_blocking(excerpt).await??
        }
    };
    let run =
        CheckRun { duration_ms: ran.duration_ms, excerpt, log, ..CheckRun::new(title, ran.end) };
    Ok((run, signs))
}
