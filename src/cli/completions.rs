//! `ralphbox completions`.

use anyhow::Result;

/// Print the script that completes commands and flags in your shell
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ralphbox completions bash > ~/.local/share/bash-completion/completions/ralphbox"
)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn execute(args: &Args, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "ralphbox", &mut script);
    crate::view::print_bytes(&script)
}
