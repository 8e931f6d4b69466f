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

#[test]
fn the_short_help_of_run_fits_a_screen_and_the_long_one_has_every_flag() {
    let mut cli = super::Cli::command().term_width(110);
    cli.build();
    let run = cli.find_subcommand_mut("run").unwrap();
    let short = run.render_help().to_string();
    assert!(short.lines().count() <= 50, "{short}");
    let long = run.render_long_help().to_string();
    for flag in run.get_arguments().filter_map(clap::Arg::get_long) {
        assert!(long.contains(&format!("--{flag}")), "--{flag} is missing");
    }
    insta::assert_snapshot!(long);
}
