//! The built binary against the real Docker engine, real git and the real agents. Only the model's
//! replies and remote servers are scripted. `make test` builds the images that these tests need.

mod agents;
mod apply;
mod attended;
mod bad_input;
mod bdd;
mod checks;
mod ci;
mod commands;
mod crash;
mod examples;
mod first_steps;
mod guards;
mod images;
mod interruptions;
mod network;
mod outlets;
mod plans;
mod projects;
mod promises;
mod provider;
mod queue;
mod replay;
mod report;
mod repositories;
mod resources;
mod settings;
mod stopping;
mod stored;
mod support;
mod tools;
mod verify;
mod watch;
mod workflows;
mod workspace;
