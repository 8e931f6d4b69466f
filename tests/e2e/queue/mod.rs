//! The queue, against a real engine and real bare repositories, with scripted trackers.

mod clickup;
mod clickup_api;
mod faults;
mod folder;
pub mod git_http;
mod github;
mod github_api;
mod parallel;
mod rounds;
mod services;
mod start;
mod stored;
mod team;
mod tokens;
