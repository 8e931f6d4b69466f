//! The settings of the queue's runs: the user's, with the task's own on top.

use anyhow::Result;
use serde_json::{Value, json};

use super::Options;
use crate::config::Policy;
use crate::config::layers::Layer;
use crate::run::{Draft, Plan};

const POLICY: &str = "untrusted";

pub fn layer(values: Value) -> Layer {
    let values = values.as_object().cloned().unwrap_or_default();
    Layer { origin: "the queue".into(), values, note: None }
}

impl Options {
    /// A settings file is written for `run` and its one prompt. So of a policy and of stop
    /// conditions, only what the queue's own command says is taken as it is.
    pub(super) fn plan(&self, task: Value) -> Result<Plan> {
        let is_given = |key| self.arguments.iter().any(|layer| layer.values.contains_key(key));
        let mut own =
            json!({"branch": null, "apply": false, "commit-every": null, "no-git": false});
        if !is_given("until") {
            own["until"] = json!(["promise"]);
        }
        let mut plan =
            Draft::new(&self.here, &[&self.arguments[..], &[layer(own), layer(task)]].concat())?
                .for_task(false)?;
        if !is_given("policy") {
            tighten(&mut plan.policy, Policy::load(POLICY, &|_| Ok(()))?);
            if plan.settings().policy == "standard" {
                plan.stack.settings.policy = POLICY.into();
            }
        }
        Ok(plan)
    }
}

/// What a settings file protects or denies stays so.
fn tighten(policy: &mut Policy, floor: Policy) {
    policy.require_limits |= floor.require_limits;
    policy.untrusted_task |= floor.untrusted_task;
    policy.description = floor.description;
    let (network, guards) = (&mut policy.network, &mut policy.guards);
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
