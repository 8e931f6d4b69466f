//! `ralphbox clean`.

use anyhow::Result;

use super::shared_args::project_top;
use crate::config::units::Size;
use crate::domain::FolderIdentity;
use crate::ops::{CleanScope, EngineCleanup, clean_engine, clean_runs};
use crate::sandbox;
use crate::text::count;
use crate::view::{self, Line, Terminal, Tone};

/// Remove this repository's old runs and cached setups, and leftover containers and volumes
#[derive(clap::Args)]
pub struct Args {
    /// Runs to remove even if their work never landed
    runs: Vec<String>,

    /// Clean up after every repository
    #[arg(long)]
    all: bool,

    /// Also remove runs whose work never landed, and with --all the volumes of a deleted state folder at this path
    #[arg(long)]
    force: bool,
}

pub async fn execute(args: Args, terminal: &Terminal) -> Result<()> {
    let scope = CleanScope {
        repository: FolderIdentity::of(&project_top()?),
        named_runs: &args.runs,
        all_repositories: args.all,
        force: args.force,
    };
    let runs = clean_runs(&scope)?;
    let engine = match sandbox::connect().await {
        Ok(engine) => clean_engine(&*engine, &scope, &runs).await?,
        Err(error) => {
            let warning = format!("{error}, so containers and volumes stay for now");
            terminal.print(&[Line::labelled(Tone::Warning, "warning", warning)]);
            EngineCleanup::default()
        }
    };

    let mut lines = Vec::new();
    for id in &runs.kept {
        lines.push(Line::plain(format!(
            "Kept {id}: its work has not landed. Name it or add --force to remove it."
        )));
    }
    if engine.volumes_of_deleted_state > 0 {
        let volumes = count(engine.volumes_of_deleted_state, "volume");
        lines.push(Line::plain(format!("Removed {volumes} of deleted state folders.")));
    }
    if engine.cached_setups > 0 {
        lines
            .push(Line::plain(format!("Removed {}.", count(engine.cached_setups, "cached setup"))));
    }
    lines.push(Line::plain(format!(
        "Removed {}, which freed {}, and {} and {}.",
        count(runs.removed, "run"),
        Size(runs.freed_bytes).rounded(),
        count(engine.volumes, "volume"),
        count(engine.containers, "container")
    )));
    view::print(&lines)
}
