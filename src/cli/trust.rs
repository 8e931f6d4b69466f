//! `ralphbox trust`.

use std::io::IsTerminal;

use anyhow::{Result, ensure};

use super::output_file;
use super::shared_args::project_top;
use crate::error::UserError;
use crate::spec::SettingsFiles;
use crate::view::{self, Line, Terminal, Tone};

/// Show this repository's settings, and approve those that widen a run
#[derive(clap::Args)]
pub struct Args {
    /// Approve without asking, as a script must
    #[arg(short, long)]
    yes: bool,
}

pub fn execute(args: &Args, terminal: &Terminal) -> Result<()> {
    let here = std::env::current_dir()?;
    let mut parts = SettingsFiles::find(Some(&project_top()?), &here)?.sensitive()?;
    parts.extend(crate::queue::committed_settings(&here)?);
    if parts.is_empty() {
        return view::print(&[Line::plain("This repository sets nothing that needs approval.")]);
    }
    let mut lines = Vec::new();
    for part in &parts {
        lines.push(Line::new(Tone::Strong, &part.layer.origin));
        for (key, value) in &part.layer.values {
            let remark = if part.sensitive.contains(key) { "  # needs approval" } else { "" };
            lines.push(Line::plain(format!("  {key} = {value}")).and(Tone::Warning, remark));
        }
        let policy = part.policy.as_ref().map(toml::to_string).transpose()?;
        for (heading, text) in [
            ("Its policy", &policy),
            ("Its Dockerfile, which is built as root and with a network", &part.dockerfile),
        ] {
            let Some(text) = text else { continue };
            lines.push(Line::new(Tone::Strong, heading));
            lines.extend(text.lines().map(|line| Line::plain(format!("  {line}"))));
        }
    }
    view::print(&lines)?;

    if !args.yes {
        ensure!(
            std::io::stdin().is_terminal(),
            UserError::input(
                "there is no terminal to ask on, so nothing is approved",
                "add --yes to approve these settings"
            )
        );
        terminal.print(&[Line::new(Tone::Strong, "Approve these settings? [y/N]")]);
        let answer =
            std::io::stdin().lines().next().transpose()?.unwrap_or_default().trim().to_lowercase();
        ensure!(
            answer == "y" || answer == "yes",
            UserError::input("the settings are not approved", "remove those keys from the file")
        );
    }
    for part in &parts {
        output_file::write_text(&part.approval_file()?, &part.layer.origin)?;
    }
    view::print(&[Line::new(Tone::Good, "Approved, until the settings change.")])
}
