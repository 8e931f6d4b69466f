//! A shell among a run's files, under its policy. Nothing that is done there is kept.

use anyhow::Result;

use super::Launcher;
use super::host::{ProvisionerOptions, RunHost};
use crate::config::policy::Phase;
use crate::domain::RunId;
use crate::exec::Job;
use crate::git::Store;
use crate::journal::{Journal, JournalReader, Observer, RunFolder};
use crate::run::UserTerminal;
use crate::sandbox::{SandboxPool, Volumes};

const SHELL: &str = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";

impl Launcher {
    /// Opens a shell on `terminal`, and returns its exit code. It has an id and volumes of its own,
    /// so the run may be going on meanwhile.
    pub async fn shell(
        &self,
        run: &RunFolder,
        observer: Observer,
        terminal: &dyn UserTerminal,
        before_shell: impl FnOnce(),
    ) -> Result<i32> {
        let state = JournalReader::open(run)?.fold()?;
        let mut header = state.header.clone();
        header.config.run = RunId::generate();
        let host = RunHost::new(&header.settings).await?;
        let open_shell = async |folder: &RunFolder| {
            let journal = Journal::unstored(header.clone(), observer)?;
            let volumes = Volumes::new(&header.run, "shell");
            let options = ProvisionerOptions::new(&journal, folder, Store::open(run), &self.cancel);
            let provisioner = host.provisioner(options, &[&volumes]).await?;
            // The pool is dropped at once, since the shell needs no second container.
            let (mut sync, sandbox) = provisioner
                .populate(&mut SandboxPool::new(provisioner.factory.clone(), volumes), &state.work)
                .await?;
            sync.set_agents_head(&sandbox, &state.tip, &state.side_work).await?;
            let services = provisioner.services.start().await?;
            let job = Job {
                forwards: services.forwards.clone(),
                ..Job::new(Phase::Agent, SHELL, String::new())
            };
            let (command, _proxy_session) =
                provisioner.executor.prepare_command(&sandbox, sync.usage, &job).await?;
            before_shell();
            journal.mute();
            let exit = terminal.attach(&sandbox, command, Box::pin(std::future::pending())).await?;
            anyhow::Ok(exit.code)
        };
        let code = host
            .with_temporary_run(header.run.clone(), async |folder| {
                self.cancel.run_until_cancelled(open_shell(folder)).await
            })
            .await?;
        Ok(code.unwrap_or(130))
    }
}
