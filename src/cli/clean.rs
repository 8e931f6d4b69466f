use anyhow::Result;

use super::selection::project_top;
use crate::config::units::Size;
use crate::gate::{CachedSetup, Unwanted};
use crate::journal::event::Outcome;
use crate::journal::{Place, Reader, RunFolder};
use crate::run::sweep;
use crate::sandbox::docker::Docker;
use crate::sandbox::engine::Object;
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
    let top = Place::of(&project_top()?);
    let is_named = !args.runs.is_empty();
    let mut folders = if is_named {
        args.runs.iter().map(|name| RunFolder::named(name)).collect()
    } else {
        RunFolder::all()
    }?;
    if !is_named && !args.all {
        folders.retain(|folder| {
            !folder.has_started() || Reader::heading(folder).is_ok_and(|run| run.belongs_to(&top))
        });
    }

    let (mut runs, mut bytes, mut lines, mut unfinished) = (0, 0, Vec::new(), Vec::new());
    for folder in folders {
        if !is_named && folder.is_live() {
            continue;
        }
        let _lock = folder.lock()?;
        if !is_named && !args.force && holds_only_copy(&folder) {
            lines.push(Line::plain(format!(
                "Kept {}: its work has not landed. Name it or add --force to remove it.",
                folder.id
            )));
            continue;
        }
        let files = ignore::WalkBuilder::new(folder.path()).standard_filters(false).build();
        bytes += files
            .flatten()
            .filter_map(|file| file.metadata().ok())
            .map(|file| file.len())
            .sum::<u64>();
        if !Reader::summary(&folder).is_ok_and(|run| run.outcome == Outcome::Complete) {
            unfinished.push(folder.id.clone());
        }
        folder.remove()?;
        runs += 1;
    }
    let objects = match Docker::connect().await {
        Ok(docker) => {
            let mut objects = sweep(&docker, None).await?;
            // These may be from when the host had another name, or the state folder another path.
            for run in &unfinished {
                objects.extend(sweep(&docker, Some(run)).await?);
            }
            if args.all && args.force {
                let orphans = docker.remove_orphans().await?;
                lines.extend((orphans > 0).then(|| {
                    Line::plain(format!(
                        "Removed {} of deleted state folders.",
                        count(orphans, "volume")
                    ))
                }));
            }
            let unwanted = if is_named {
                Unwanted::Old
            } else if args.all {
                Unwanted::All
            } else {
                Unwanted::Of(&top.path)
            };
            let setups = CachedSetup::prune(&docker, unwanted).await?;
            lines.extend(
                (setups > 0)
                    .then(|| Line::plain(format!("Removed {}.", count(setups, "cached setup")))),
            );
            objects
        }
        Err(error) => {
            terminal.say(&[Line::labelled(
                Tone::Warning,
                "warning",
                format!("{error}, so containers and volumes stay for now"),
            )]);
            Vec::new()
        }
    };
    let volumes = objects.iter().filter(|object| matches!(object, Object::Volume(_))).count();
    let (runs, containers) = (count(runs, "run"), count(objects.len() - volumes, "container"));
    lines.push(Line::plain(format!(
        "Removed {runs}, which freed {}, and {} and {containers}.",
        Size(bytes).rounded(),
        count(volumes, "volume")
    )));
    view::print(&lines)
}

/// A journal that cannot be read may hold anything.
fn holds_only_copy(folder: &RunFolder) -> bool {
    folder.has_started()
        && Reader::open(folder)
            .and_then(|mut reader| reader.fold())
            .map_or(true, |state| state.has_unlanded_work())
}
