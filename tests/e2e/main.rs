//! The built binary against the real Docker engine, real git and the real agents. Only the model's
//! replies and remote servers are scripted. `make test` builds the images that these tests need.

mod agents;
mod apply;
mod bad_input;
mod checks;
mod ci;
mod commands;
mod crash;
mod first_steps;
mod guards;
mod images;
mod interruptions;
mod network;
mod projects;
mod promises;
mod provider;
mod report;
mod repositories;
mod resources;
mod settings;
mod stopping;
mod stored;
mod support;
mod tools;
mod watch;
mod workspace;
