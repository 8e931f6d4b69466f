//! `ralphbox doctor`.

use std::process::ExitCode;

use anyhow::Result;
use clap::ArgMatches;

use super::shared_args::{Every, Flags};
use crate::ops::{Diagnosis, diagnose};
use crate::view::{self, Line, Tone};

/// Check git, the settings, the key, the engine, the image, the limits and the disk
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags<Every>,
}

pub async fn execute(args: Args, matches: &ArgMatches) -> Result<ExitCode> {
    let mut is_healthy = true;
    let report = |topic: &str, diagnosis: Diagnosis| {
        let (tone, word, text, fix) = match diagnosis {
            Diagnosis::Ok(text) => (Tone::Good, "ok", text, None),
            Diagnosis::Warning { text, fix } => (Tone::Warning, "warn", text, Some(fix)),
            Diagnosis::Error { text, fix } => (Tone::Bad, "FAIL", text, Some(fix)),
        };
        is_healthy &= tone != Tone::Bad;
        let mut lines = vec![
            Line::new(tone, format!("{word:6}")).and(Tone::Plain, format!("{topic:10}{text}")),
        ];
        if let Some(fix) = fix {
            lines.push(Line::new(Tone::Strong, format!("{:16}hint: ", "")).and(Tone::Plain, fix));
        }
        view::ignore_closed_stdout(view::print(&lines))
    };
    diagnose(&std::env::current_dir()?, &args.flags.layers(matches)?, report).await?;
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
