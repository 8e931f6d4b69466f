//! Policies: which hosts a sandbox may reach, which tools it may use and which files it may change.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::hosts::{Endpoint, GitRepository, Host, HostPattern};
use super::paths::PathPattern;
use super::units::Size;
use super::values::{Tool, ToolGroup};
use super::{Settings, toml_file};
use crate::error::{UserError, nearest};

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/policies");
/// The policy that any other extends, unless it names one.
const BASE_POLICY: &str = "standard";
const MAX_EXTENDS_DEPTH: usize = 8;

/// The contents of a policy file. Once loaded, it includes the policies that it extends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    #[serde(skip_serializing)]
    extends: Option<String>,
    pub description: String,
    pub tools: Vec<Tool>,
    pub require_limits: bool,
    pub untrusted_task: bool,
    pub runtime: Option<String>,
    pub network: Network,
    pub guards: GuardRules,
}

/// A policy's `[network]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub setup: Reach,
    pub agent: Reach,
    pub checks: Reach,
    pub registries: Vec<HostPattern>,
    pub allow: Vec<HostPattern>,
    pub deny: Vec<HostPattern>,
    pub private: Vec<HostPattern>,
    pub git: Vec<GitRepository>,
}

/// Which hosts a phase may connect to, besides those that `allow` lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    #[default]
    None,
    Registries,
    Public,
}

/// The kind of command that a sandbox runs. Each has its own network access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Setup,
    Agent,
    Checks,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// A policy's `[guards]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct GuardRules {
    pub protect: Vec<PathPattern>,
    pub unprotect: Vec<PathPattern>,
    pub allow_secrets: Vec<PathPattern>,
    pub max_file_size: Size,
    pub max_diff_size: Size,
    pub weakened_tests: Severity,
}

/// Whether a guard only warns about a change, or refuses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Report,
    #[default]
    Refuse,
}

/// Which requests a host may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    Refused,
    ReadOnly,
    Open,
}

/// The rule that decides a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostRule<'a> {
    Denied(&'a HostPattern),
    Allowed(&'a HostPattern),
    AnyPublicHost,
    Registry(&'a HostPattern),
    /// The host of a git repository that may be fetched.
    Git(&'a GitRepository),
    /// A registry, in a phase that has none.
    RegistriesClosed(Phase),
    Unlisted,
}

impl HostRule<'_> {
    pub fn access(self) -> Access {
        match self {
            Self::Allowed(_) | Self::AnyPublicHost => Access::Open,
            Self::Registry(_) | Self::Git(_) => Access::ReadOnly,
            Self::Denied(_) | Self::RegistriesClosed(_) | Self::Unlisted => Access::Refused,
        }
    }
}

impl fmt::Display for HostRule<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Denied(pattern) => write!(f, "network.deny has `{pattern}`"),
            Self::Allowed(pattern) => write!(f, "network.allow has `{pattern}`"),
            Self::Git(repository) => {
                write!(f, "network.git has `{repository}`, which alone may be fetched")
            }
            Self::AnyPublicHost => write!(f, "the policy opens any public host"),
            Self::Registry(pattern) => write!(f, "network.registries has `{pattern}`"),
            Self::RegistriesClosed(phase) => {
                write!(f, "network.{phase} is `none`, so no package can be installed")
            }
            Self::Unlisted => write!(f, "no rule of the policy allows it"),
        }
    }
}

impl Network {
    pub fn reach(&self, phase: Phase) -> Reach {
        match phase {
            Phase::Setup => self.setup,
            Phase::Agent => self.agent,
            Phase::Checks => self.checks,
        }
    }

    /// Finds the rule that decides a connection. `deny` comes before every other.
    pub fn rule_for(&self, to: &Endpoint, phase: Phase) -> HostRule<'_> {
        if let Some(pattern) = self.deny.iter().find(|pattern| pattern.covers(to)) {
            return HostRule::Denied(pattern);
        }
        if let Some(pattern) = self.allow.iter().find(|pattern| pattern.opens(to)) {
            return HostRule::Allowed(pattern);
        }
        match (self.reach(phase), self.registries.iter().find(|pattern| pattern.opens(to))) {
            (Reach::Public, _) => HostRule::AnyPublicHost,
            (Reach::Registries, Some(pattern)) => HostRule::Registry(pattern),
            (Reach::None, Some(_)) => HostRule::RegistriesClosed(phase),
            (Reach::Registries, None) => {
                match self.git.iter().find(|repository| repository.host == *to) {
                    Some(repository) => HostRule::Git(repository),
                    None => HostRule::Unlisted,
                }
            }
            (Reach::None, None) => HostRule::Unlisted,
        }
    }

    /// Whether the endpoint may have a private address: only if the user marked the name as
    /// private, or listed the address itself.
    pub fn may_be_private(&self, to: &Endpoint) -> bool {
        let listed = || self.allow.iter().chain(&self.registries).any(|pattern| pattern.opens(to));
        self.private.iter().any(|pattern| pattern.covers(to))
            || (matches!(to.host, Host::Address(_)) && listed())
    }
}

impl Policy {
    pub fn built_in_names() -> Vec<&'static str> {
        BUILT_IN.files().filter_map(|file| file.path().file_stem()?.to_str()).collect()
    }

    /// The policy that the settings name, with their adjustments.
    pub fn effective(settings: &Settings) -> Result<Self> {
        let mut policy = Self::load(&settings.policy, &|_| Ok(()))?;
        policy.apply_settings(settings);
        Ok(policy)
    }

    /// Loads a built-in policy or a file, with those that it extends. `validate_path` may refuse
    /// each file before it is read.
    pub fn load(name: &str, validate_path: &dyn Fn(&Path) -> Result<()>) -> Result<Self> {
        Ok(load_table(name, validate_path, MAX_EXTENDS_DEPTH)?.try_into()?)
    }

    /// Adds the hosts and paths that the settings list, and takes their tools if they name any.
    pub fn apply_settings(&mut self, settings: &Settings) {
        let registries =
            settings.registry.iter().chain(settings.registry_auth.iter().map(|auth| &auth.host));
        add_missing(&mut self.network.registries, registries);
        add_missing(&mut self.network.allow, &settings.allow_host);
        add_missing(&mut self.network.private, &settings.private_host);
        add_missing(&mut self.guards.protect, &settings.protect);
        add_missing(&mut self.guards.unprotect, &settings.unprotect);
        add_missing(&mut self.guards.allow_secrets, &settings.allow_secret);
        if !settings.tools.is_empty() {
            self.tools = settings.tools.clone();
        }
    }

    /// Adds git repositories that may be fetched.
    pub fn allow_fetching(&mut self, repositories: &[GitRepository]) {
        add_missing(&mut self.network.git, repositories);
    }

    pub fn allows(&self, group: ToolGroup) -> bool {
        self.tools.contains(&Tool::Group(group))
    }

    /// Whether it allows nothing that `other` does not.
    pub fn is_within(&self, other: &Self) -> bool {
        self.keys_beyond(other).is_empty()
    }

    /// The keys in which it allows something that `other` does not.
    pub fn keys_beyond(&self, other: &Self) -> Vec<&'static str> {
        fn subset<T: PartialEq>(few: &[T], many: &[T]) -> bool {
            few.iter().all(|item| many.contains(item))
        }
        let network = &self.network;
        let their_network = &other.network;
        let guards = &self.guards;
        let their_guards = &other.guards;
        let reach = |phase| network.reach(phase) <= their_network.reach(phase);
        let is_within = [
            ("tools", subset(&self.tools, &other.tools)),
            ("require-limits", self.require_limits >= other.require_limits),
            ("untrusted-task", self.untrusted_task >= other.untrusted_task),
            ("runtime", self.runtime == other.runtime),
            ("network.setup", reach(Phase::Setup)),
            ("network.agent", reach(Phase::Agent)),
            ("network.checks", reach(Phase::Checks)),
            ("network.registries", subset(&network.registries, &their_network.registries)),
            ("network.git", subset(&network.git, &their_network.git)),
            ("network.allow", subset(&network.allow, &their_network.allow)),
            ("network.private", subset(&network.private, &their_network.private)),
            ("network.deny", subset(&their_network.deny, &network.deny)),
            ("guards.protect", subset(&their_guards.protect, &guards.protect)),
            ("guards.unprotect", subset(&guards.unprotect, &their_guards.unprotect)),
            ("guards.allow-secrets", subset(&guards.allow_secrets, &their_guards.allow_secrets)),
            ("guards.max-file-size", guards.max_file_size <= their_guards.max_file_size),
            ("guards.max-diff-size", guards.max_diff_size <= their_guards.max_diff_size),
            ("guards.weakened-tests", guards.weakened_tests >= their_guards.weakened_tests),
        ];
        is_within.into_iter().filter(|(_, is_within)| !is_within).map(|(key, _)| key).collect()
    }
}

fn add_missing<'a, T: Clone + PartialEq + 'a>(
    list: &mut Vec<T>,
    more: impl IntoIterator<Item = &'a T>,
) {
    for item in more {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}

/// Whether a policy's name is a path. That goes by its spelling alone, so a file in the repository
/// cannot pose as a built-in policy.
pub fn is_file(name: &str) -> bool {
    name.contains(['/', '.'])
}

/// Reads a policy, and merges it over the one that it extends.
fn load_table(
    name: &str,
    validate_path: &dyn Fn(&Path) -> Result<()>,
    depth_left: usize,
) -> Result<Table> {
    if depth_left == 0 {
        bail!(UserError::input(
            format!("the policy {name} extends itself"),
            "correct its `extends`"
        ));
    }
    let text = if is_file(name) {
        validate_path(Path::new(name))?;
        toml_file::read(Path::new(name))?
    } else {
        built_in(name)?.to_owned()
    };
    let policy: Policy = toml_file::parse(name, &text)?;
    let table: Table = toml_file::parse(name, &text)?;
    let parent = match policy.extends {
        None if name == BASE_POLICY => return Ok(table),
        None => BASE_POLICY.to_owned(),
        Some(parent) if is_file(&parent) => {
            Path::new(name).with_file_name(parent).display().to_string()
        }
        Some(parent) => parent,
    };
    let mut merged = load_table(&parent, validate_path, depth_left - 1)?;
    merged.remove("description");
    merge_into(&mut merged, table);
    Ok(merged)
}

fn built_in(name: &str) -> Result<&'static str> {
    let file = BUILT_IN.get_file(format!("{name}.toml"));
    file.and_then(|file| file.contents_utf8()).with_context(|| {
        let hint = match nearest(name, Policy::built_in_names()) {
            Some(name) => format!("did you mean `{name}`?"),
            None => {
                format!("use {}, or a file such as ./{name}", Policy::built_in_names().join(", "))
            }
        };
        UserError::input(format!("there is no policy `{name}`"), hint)
    })
}

/// Merges `above` into `below`. Lists of rules grow; the list of tools and every single value is
/// replaced.
fn merge_into(below: &mut Table, above: Table) {
    for (key, value) in above {
        match (below.get_mut(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => merge_into(below, above),
            (Some(Value::Array(list)), Value::Array(more)) if key != "tools" => list.extend(more),
            (_, value) => {
                below.insert(key, value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(name: &str) -> Policy {
        Policy::load(name, &|_| Ok(())).unwrap()
    }

    fn access(policy: &Policy, host: &str) -> [Access; 3] {
        [Phase::Setup, Phase::Agent, Phase::Checks]
            .map(|phase| policy.network.rule_for(&host.parse().unwrap(), phase).access())
    }

    #[test]
    fn the_built_in_policies_open_what_the_manual_says() {
        use Access::{Open, ReadOnly, Refused};
        for (name, registry, other) in [
            ("standard", [ReadOnly; 3], Refused),
            ("untrusted", [ReadOnly, Refused, Refused], Refused),
            ("offline", [Refused; 3], Refused),
            ("open", [Open; 3], Open),
        ] {
            assert_eq!(access(&load(name), "pypi.org"), registry, "{name}");
            assert_eq!(access(&load(name), "upload.pypi.org"), [other; 3], "{name}");
            assert_eq!(load(name).allows(ToolGroup::Web), name == "open");
        }
    }

    #[test]
    fn an_empty_policy_allows_nothing_and_deny_wins() {
        assert_eq!(access(&Policy::default(), "pypi.org"), [Access::Refused; 3]);
        let mut policy = load("open");
        policy.network.allow.push("a.example.com:22".parse().unwrap());
        policy.network.deny.push("*.example.com".parse().unwrap());
        assert_eq!(access(&policy, "a.example.com:22"), [Access::Refused; 3]);
    }

    #[test]
    fn only_a_tighter_policy_is_within_another() {
        assert!(load("untrusted").is_within(&load("standard")));
        assert!(load("offline").is_within(&load("standard")));
        assert!(!load("open").is_within(&load("standard")));
        assert!(!load("offline").is_within(&load("untrusted")));
    }

    #[test]
    fn an_open_policy_does_not_open_private_addresses() {
        let mut network = load("open").network;
        let address = "10.0.0.1:80".parse().unwrap();
        let name = "db.test:80".parse().unwrap();
        network.allow.push("db.test".parse().unwrap());
        assert!(!network.may_be_private(&address) && !network.may_be_private(&name));
        network.allow.push("10.0.0.1".parse().unwrap());
        network.private.push("db.test".parse().unwrap());
        assert!(network.may_be_private(&address) && network.may_be_private(&name));
    }
}
