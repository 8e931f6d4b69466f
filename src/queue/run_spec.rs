//! The settings of the queue's runs: the user's, with the task's own on top.

use anyhow::Result;
use serde_json::{Value, json};

use super::QueueOptions;
use crate::config::Policy;
use crate::config::layers::{Layer, SettingsStack};
use crate::config::until::Until;
use crate::domain::Oid;
use crate::spec::{RunBuilder, RunSpec};

const POLICY: &str = "untrusted";

pub fn layer(values: Value) -> Layer {
    let values = values.as_object().cloned().unwrap_or_default();
    Layer { origin: "the queue".into(), values, note: None }
}

impl QueueOptions {
    pub(super) fn run_spec(&self, task: Value) -> Result<RunSpec> {
        self.run_spec_above(None, task)
    }

    /// `trusted` is the last commit that has no agent's work, if the run starts from a later one.
    ///
    /// A settings file is written for `run` and its one prompt. So of a policy and of stop
    /// conditions, only what the queue's own command says is taken as it is.
    pub(super) fn run_spec_above(&self, trusted: Option<Oid>, task: Value) -> Result<RunSpec> {
        let is_given = |key| self.arguments.iter().any(|layer| layer.values.contains_key(key));
        let own = json!({
            "branch": null, "apply": false, "commit-every": null, "no-git": false,
            "until": self.until()?,
        });
        let mut builder = RunBuilder::new(
            &self.here,
            &[&self.arguments[..], &[layer(own), layer(task)]].concat(),
        )?;
        builder.setup_from = trusted;
        let mut spec = builder.for_task(false)?;
        if !is_given("policy") {
            tighten(&mut spec.policy, Policy::load(POLICY, &|_| Ok(()))?);
            if spec.settings().policy == "standard" {
                spec.stack.settings.policy = POLICY.into();
            }
        }
        Ok(spec)
    }

    /// Files that are done already say nothing of a new task, so the agent always has its say.
    fn until(&self) -> Result<Vec<Until>> {
        let given = SettingsStack::of(&self.arguments)?.settings;
        let needs_promise = given.until.is_empty() || given.files_suffice();
        Ok(given.until.into_iter().chain(needs_promise.then_some(Until::Promise)).collect())
    }
}

/// What a settings file protects or denies stays so.
fn tighten(policy: &mut Policy, floor: Policy) {
    policy.require_limits |= floor.require_limits;
    policy.untrusted_task |= floor.untrusted_task;
    policy.description = floor.description;
    let network = &mut policy.network;
    let guards = &mut policy.guards;
    network.setup = network.setup.min(floor.network.setup);
    network.agent = network.agent.min(floor.network.agent);
    network.checks = network.checks.min(floor.network.checks);
    guards.max_file_size = guards.max_file_size.min(floor.guards.max_file_size);
    guards.max_diff_size = guards.max_diff_size.min(floor.guards.max_diff_size);
    guards.weakened_tests = guards.weakened_tests.max(floor.guards.weakened_tests);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_becomes_the_untrusted_policy_and_a_tighter_one_stays_tighter() {
        let load = |name| Policy::load(name, &|_| Ok(())).unwrap();
        let tightened = |name| {
            let mut policy = load(name);
            tighten(&mut policy, load(POLICY));
            policy
        };
        assert_eq!(serde_json::json!(tightened("standard")), serde_json::json!(load(POLICY)));
        assert_eq!(tightened("open").network, load(POLICY).network);
        assert!(tightened("offline").is_within(&load("offline")));
    }
}
