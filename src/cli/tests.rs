//! Snapshots of the help.

use clap::{Command, CommandFactory};

/// Its own, and that of each command below it.
fn help(command: &mut Command) -> String {
    let text = command.render_help();
    let own = format!("==== {}\n{text}\n", command.get_name());
    let inner = command.get_subcommands_mut().filter(|inner| inner.get_name() != "help");
    own + &inner.map(help).collect::<String>()
}

#[test]
fn every_command_is_well_formed() {
    super::Cli::command().debug_assert();
}

#[test]
fn the_help_of_every_command() {
    let mut command = super::Cli::command().term_width(110);
    command.build();
    insta::assert_snapshot!(help(&mut command));
}
