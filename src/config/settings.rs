//! Every setting, declared once: as a flag, a `RALPHBOX_*` variable and a key in a settings file.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, FromArgMatches};
use serde::{Deserialize, Serialize};

use super::hosts::HostPattern;
use super::paths::PathPattern;
use super::toml_file::one_or_many;
use super::units::{HumanDuration, Positive, Size};
use super::until::Until;
use super::values::{EnvVar, ModelApi, ModelUrl, NonBlank, RegistryAuth, Tool};

const AGENT: &str = "Agent";
const TASK: &str = "Task and checks";
const POLICY: &str = "Policy";
const LIMITS: &str = "Limits";
const RESULT: &str = "Start and result";
const HOST: &str = "This machine";

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// A built-in agent's image, built if missing, or any image, pulled if missing
    #[arg(long, value_name = "NAME|REF", help_heading = AGENT)]
    pub image: Option<NonBlank>,

    /// The image that a built-in agent is layered on
    #[arg(long, value_name = "REF", help_heading = AGENT)]
    pub base: Option<NonBlank>,

    /// A Dockerfile to build that image from
    #[arg(long, value_name = "FILE", help_heading = AGENT)]
    pub dockerfile: Option<PathBuf>,

    /// The folder that it copies from [default: its own]
    #[arg(long, value_name = "DIR", help_heading = AGENT)]
    pub build_context: Option<PathBuf>,

    /// The agent to drive; further ones take over during a long rate limit [default: by the key that is set]
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = AGENT)]
    #[serde(deserialize_with = "one_or_many")]
    pub agent: Vec<NonBlank>,

    /// Any program as the agent: prompt on stdin, final message on stdout
    #[arg(long, value_name = "CMD", help_heading = AGENT)]
    pub agent_command: Option<NonBlank>,

    /// The model [default: the agent's]
    #[arg(long, value_name = "NAME", help_heading = AGENT)]
    pub model: Option<NonBlank>,

    /// The server that the gateway calls [default: the provider's]
    #[arg(long, value_name = "URL", help_heading = AGENT)]
    pub model_url: Option<ModelUrl>,

    /// Open the model proxy to an --agent-command
    #[arg(long, value_name = "API", help_heading = AGENT)]
    pub model_api: Option<ModelApi>,

    /// Put this credential inside the sandbox, for the agent to call its provider itself, unmetered
    #[arg(long, value_name = "VARIABLE", help_heading = AGENT)]
    pub direct_auth: Option<NonBlank>,

    /// Answer from the recorded exchanges in this folder, and call no provider
    #[arg(long, value_name = "DIR", help_heading = AGENT)]
    pub replies: Option<PathBuf>,

    /// Refuse an image that is not named by its digest or id
    #[arg(long, help_heading = AGENT)]
    pub locked: bool,

    /// Keep the agent's conversation between iterations
    #[arg(long = "continue", id = "continue", help_heading = AGENT)]
    #[serde(rename = "continue")]
    pub keep_conversation: bool,

    /// The task, or - for standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = TASK)]
    pub prompt: Option<String>,

    /// The task's file, read again each iteration, or - for standard input [default: PROMPT.md]
    #[arg(long, value_name = "FILE", help_heading = TASK)]
    pub prompt_file: Option<PathBuf>,

    /// Base image, setup and check for rust, python, uv, poetry, node, pnpm, yarn or go; or none [default: detected]
    #[arg(long, value_name = "NAME", help_heading = TASK)]
    pub toolchain: Option<NonBlank>,

    /// An ignored file or folder that the agent and the checks get, and that never lands (repeatable)
    #[arg(long, value_name = "PATH", help_heading = TASK)]
    #[serde(deserialize_with = "one_or_many")]
    pub include: Vec<PathBuf>,

    /// Install dependencies, in a sandbox [default: the toolchain's]
    #[arg(long, value_name = "CMD", help_heading = TASK)]
    pub setup: Option<NonBlank>,

    /// The only files that --setup sees, so that it runs again only when they change (repeatable) [default: all]
    #[arg(long, value_name = "GLOB", help_heading = TASK)]
    #[serde(deserialize_with = "one_or_many")]
    pub setup_inputs: Vec<PathPattern>,

    /// A command that must exit 0 for work to land (repeatable)
    #[arg(long, value_name = "CMD", help_heading = TASK)]
    #[serde(deserialize_with = "one_or_many")]
    pub check: Vec<NonBlank>,

    /// Land work without any check
    #[arg(long, help_heading = TASK)]
    pub no_check: bool,

    /// Retry a failed check on the same tree, and report it as flaky if it passes
    #[arg(long, value_name = "N", default_value = "0", help_heading = TASK)]
    pub check_retries: u8,

    /// Files laid over the tree for checks only; the agent then learns only pass or fail
    #[arg(long, value_name = "DIR", help_heading = TASK)]
    pub check_files: Option<PathBuf>,

    /// What must hold, besides the checks: promise, marker, checks, plan[:FILE], prd[:FILE] or bdd[:DIR] (repeatable)
    /// [default: plan if the prompt names IMPLEMENTATION_PLAN.md, else promise or marker]
    #[arg(long, value_name = "COND", value_delimiter = ',', help_heading = TASK)]
    #[serde(deserialize_with = "one_or_many")]
    pub until: Vec<Until>,

    /// What the agent says when it is done [default: COMPLETE]
    #[arg(long, value_name = "TEXT", help_heading = TASK)]
    pub completion_promise: Option<NonBlank>,

    /// With --until bdd: runs the done features in $FEATURES, and writes Cucumber JSON to $REPORT [default: behave]
    #[arg(long, value_name = "CMD", help_heading = TASK)]
    pub bdd_runner: Option<NonBlank>,

    /// With --until bdd: keep the earlier entries of ELN.md out of the sandbox
    #[arg(long, help_heading = TASK)]
    pub no_local_context: bool,

    /// standard, untrusted, offline, open, or a policy file
    #[arg(long, value_name = "NAME|FILE", default_value = "standard", help_heading = POLICY)]
    pub policy: String,

    /// Open a host to any request (repeatable)
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub allow_host: Vec<HostPattern>,

    /// Add a read-only package registry or mirror (repeatable)
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub registry: Vec<HostPattern>,

    /// Add a private registry; the gateway adds the credential (repeatable)
    #[arg(long, value_name = "HOST=VARIABLE", help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub registry_auth: Vec<RegistryAuth>,

    /// Let an allowed name resolve to a private address (repeatable)
    #[arg(long, value_name = "HOST", value_delimiter = ',', help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub private_host: Vec<HostPattern>,

    /// The agent's tools: read, write, shell, subagents, web, mcp, or its own names
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub tools: Vec<Tool>,

    /// Paths that the agent may not change (repeatable)
    #[arg(long, value_name = "GLOB", help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub protect: Vec<PathPattern>,

    /// Protected paths that it may change after all (repeatable)
    #[arg(long, value_name = "GLOB", help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub unprotect: Vec<PathPattern>,

    /// Let a secret through, by its path or by the fingerprint in the refusal (repeatable)
    #[arg(long, value_name = "GLOB|ID", help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub allow_secret: Vec<PathPattern>,

    /// A variable for the sandbox; a value taken from the host is never recorded (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = POLICY)]
    #[serde(deserialize_with = "one_or_many")]
    pub env: Vec<EnvVar>,

    /// Iterations in all
    #[arg(long, value_name = "N", default_value = "100", help_heading = LIMITS)]
    pub max_iterations: NonZeroU32,

    /// Working time in all; waiting for the provider and sleep do not count
    #[arg(long, value_name = "TIME", default_value = "4h", help_heading = LIMITS)]
    pub max_runtime: HumanDuration,

    /// US dollars in all
    #[arg(long, value_name = "USD", default_value = "50", help_heading = LIMITS)]
    pub max_cost: Positive,

    /// Input and output tokens in all
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    pub max_tokens: Option<NonZeroU64>,

    /// Iterations in a row in which the agent crashes or times out
    #[arg(long, value_name = "N", default_value = "5", help_heading = LIMITS)]
    pub max_failures: NonZeroU32,

    /// Time to wait for a provider that keeps refusing
    #[arg(long, value_name = "TIME", default_value = "12h", help_heading = LIMITS)]
    pub max_wait: HumanDuration,

    /// Iterations in a row without a new tree before the run is stuck; 0 for never
    #[arg(long, value_name = "N", default_value = "3", help_heading = LIMITS)]
    pub stuck_after: u32,

    /// How like a recent message one without progress must be to count double; 0 for never
    #[arg(long, value_name = "PERCENT", default_value = "90", help_heading = LIMITS)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=100))]
    pub stuck_similarity: u8,

    /// Time for one iteration of the agent
    #[arg(long, value_name = "TIME", default_value = "30m", help_heading = LIMITS)]
    pub iteration_timeout: HumanDuration,

    /// Time for one check, and for a step of setup [default: 15m, or more for a check that has proved slow]
    #[arg(long, value_name = "TIME", help_heading = LIMITS)]
    pub check_timeout: Option<HumanDuration>,

    /// Memory of each container
    #[arg(long, value_name = "SIZE", default_value = "4g", help_heading = LIMITS)]
    pub memory: Size,

    /// Processors of each container
    #[arg(long, value_name = "N", default_value = "2", help_heading = LIMITS)]
    pub cpus: Positive,

    /// Processes and threads of each container
    #[arg(long, value_name = "N", default_value = "1024", help_heading = LIMITS)]
    pub pids: NonZeroU32,

    /// Disk space of each workspace with its home folder
    #[arg(long, value_name = "SIZE", default_value = "20g", help_heading = LIMITS)]
    pub disk: Size,

    /// Output of one iteration or check
    #[arg(long, value_name = "SIZE", default_value = "100m", help_heading = LIMITS)]
    pub max_output: Size,

    /// Start from this commit, not from the checkout
    #[arg(long, value_name = "REF", help_heading = RESULT)]
    pub from: Option<NonBlank>,

    /// The result's branch [default: ralphbox/RUN]
    #[arg(long, value_name = "NAME", help_heading = RESULT)]
    pub branch: Option<NonBlank>,

    /// Work in a plain folder; `apply` brings the result in
    #[arg(long, help_heading = RESULT)]
    pub no_git: bool,

    /// Apply the result to the checkout at the end
    #[arg(long, help_heading = RESULT)]
    pub apply: bool,

    /// Also land every Nth passing iteration as it comes
    #[arg(long, value_name = "N", help_heading = RESULT)]
    pub commit_every: Option<NonZeroU32>,

    /// Append each event of the run to this file, as a line of JSON
    #[arg(long, value_name = "FILE", help_heading = HOST)]
    pub events: Option<PathBuf>,

    /// Run this on the host when the run ends, with the summary's JSON on standard input
    #[arg(long, value_name = "CMD", help_heading = HOST)]
    pub notify: Option<NonBlank>,

    /// Further certificate authorities, for builds, the gateway and the sandbox
    #[arg(long, value_name = "FILE", help_heading = HOST)]
    pub ca_bundle: Option<PathBuf>,

    /// The network of image builds, such as `host`
    #[arg(long, value_name = "NAME", help_heading = HOST)]
    pub build_network: Option<NonBlank>,

    #[arg(skip)]
    pub services: BTreeMap<String, Service>,
}

/// A server beside the sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub image: NonBlank,
    /// Relayed to the sandbox's loopback.
    pub ports: Vec<u16>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub command: Option<NonBlank>,
    pub ready: Option<NonBlank>,
    pub user: Option<NonBlank>,
}

impl Default for Settings {
    /// The flags' defaults.
    fn default() -> Self {
        let matches = Self::augment_args(clap::Command::new("")).get_matches_from([""]);
        Self::from_arg_matches(&matches).expect("every flag is optional")
    }
}

impl Settings {
    /// The flags of all settings, each with its `RALPHBOX_*` variable.
    pub fn flags() -> Vec<clap::Arg> {
        let with_variable = |flag: &clap::Arg| {
            let flag = flag.clone().env(variable_for(flag.get_id().as_str())).hide_env(true);
            let is_switch = matches!(flag.get_action(), clap::ArgAction::SetTrue);
            if is_switch {
                flag.value_parser(clap::builder::BoolishValueParser::new())
            } else {
                flag
            }
        };
        Self::augment_args(clap::Command::new("")).get_arguments().map(with_variable).collect()
    }

    /// The time limit of each step of setup, and the lowest that a check gets. Unless
    /// `--check-timeout` is set, a slow check gets more.
    pub fn least_check_time(&self) -> Duration {
        self.check_timeout.map_or(Duration::from_secs(15 * 60), |limit| limit.0)
    }

    /// Whether passing checks alone complete the run.
    pub fn checks_suffice(&self) -> bool {
        !self.until.is_empty() && self.until.iter().all(|condition| *condition == Until::Checks)
    }

    /// Whether the files alone can show that the work is done, without a word from the agent.
    pub fn files_suffice(&self) -> bool {
        let needs_agent = |condition: &Until| matches!(condition, Until::Promise | Until::Marker);
        !self.until.is_empty() && !self.until.iter().any(needs_agent)
    }

    /// The folder of `--until bdd`.
    pub fn features(&self) -> Option<&str> {
        self.until.iter().filter(|until| matches!(until, Until::Bdd(_))).find_map(Until::path)
    }

    /// Whether `--commit-every` lands the run's work once it has this many commits.
    pub fn lands_after(&self, commits: u32) -> bool {
        self.commit_every.is_some_and(|every| commits.is_multiple_of(every.get()))
    }
}

/// The name of a setting's `RALPHBOX_*` variable.
pub fn variable_for(key: &str) -> String {
    format!("RALPHBOX_{}", key.to_uppercase().replace('-', "_"))
}
