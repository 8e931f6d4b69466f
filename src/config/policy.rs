//! What a sandbox may reach, use and change.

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
use crate::problem::{Problem, nearest};

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/policies");
const ROOT: &str = "standard";
const MAX_CHAIN: usize = 8;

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
    pub guards: Guards,
}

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    #[default]
    None,
    Registries,
    Public,
}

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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Guards {
    pub protect: Vec<PathPattern>,
    pub unprotect: Vec<PathPattern>,
    pub allow_secrets: Vec<PathPattern>,
    pub max_file_size: Size,
    pub max_diff_size: Size,
    pub weakened_tests: Severity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Report,
    #[default]
    Refuse,
}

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
            (Reach::Registries, None) => self
                .git
                .iter()
                .find(|repository| repository.host == *to)
                .map_or(HostRule::Unlisted, HostRule::Git),
            (Reach::None, None) => HostRule::Unlisted,
        }
    }

    /// Only if the user marked the name as private, or listed the address itself.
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
        policy.adjust(settings);
        Ok(policy)
    }

    /// `admit` sees each file of the chain before it is read.
    pub fn load(name: &str, admit: &dyn Fn(&Path) -> Result<()>) -> Result<Self> {
        Ok(load_table(name, admit, MAX_CHAIN)?.try_into()?)
    }

    pub fn adjust(&mut self, settings: &Settings) {
        let registries =
            settings.registry.iter().chain(settings.registry_auth.iter().map(|auth| &auth.host));
        add(&mut self.network.registries, registries);
        add(&mut self.network.allow, &settings.allow_host);
        add(&mut self.network.private, &settings.private_host);
        add(&mut self.guards.protect, &settings.protect);
        add(&mut self.guards.unprotect, &settings.unprotect);
        add(&mut self.guards.allow_secrets, &settings.allow_secret);
        if !settings.tools.is_empty() {
            self.tools = settings.tools.clone();
        }
    }

    pub fn allow_fetching(&mut self, repositories: &[GitRepository]) {
        add(&mut self.network.git, repositories);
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
        let (network, theirs) = (&self.network, &other.network);
        let (guards, their_guards) = (&self.guards, &other.guards);
        let reach = |phase| network.reach(phase) <= theirs.reach(phase);
        let is_within = [
            ("tools", subset(&self.tools, &other.tools)),
            ("require-limits", self.require_limits >= other.require_limits),
            ("untrusted-task", self.untrusted_task >= other.untrusted_task),
            ("runtime", self.runtime == other.runtime),
            ("network.setup", reach(Phase::Setup)),
            ("network.agent", reach(Phase::Agent)),
            ("network.checks", reach(Phase::Checks)),
            ("network.registries", subset(&network.registries, &theirs.registries)),
            ("network.git", subset(&network.git, &theirs.git)),
            ("network.allow", subset(&network.allow, &theirs.allow)),
            ("network.private", subset(&network.private, &theirs.private)),
            ("network.deny", subset(&theirs.deny, &network.deny)),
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

fn add<'a, T: Clone + PartialEq + 'a>(list: &mut Vec<T>, more: impl IntoIterator<Item = &'a T>) {
    for item in more {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}

/// Whether a policy's name is a path. A file in the repository cannot pose as a built-in policy.
pub fn is_file(name: &str) -> bool {
    name.contains(['/', '.'])
}

fn load_table(name: &str, admit: &dyn Fn(&Path) -> Result<()>, links_left: usize) -> Result<Table> {
    if links_left == 0 {
        bail!(Problem::input(format!("the policy {name} extends itself"), "correct its `extends`"));
    }
    let text = if is_file(name) {
        admit(Path::new(name))?;
        toml_file::read(Path::new(name))?
    } else {
        built_in(name)?.to_owned()
    };
    let policy: Policy = toml_file::parse(name, &text)?;
    let table: Table = toml_file::parse(name, &text)?;
    let parent = match policy.extends {
        None if name == ROOT => return Ok(table),
        None => ROOT.to_owned(),
        Some(parent) if is_file(&parent) => {
            Path::new(name).with_file_name(parent).display().to_string()
        }
        Some(parent) => parent,
    };
    let mut merged = load_table(&parent, admit, links_left - 1)?;
    merged.remove("description");
    overlay(&mut merged, table);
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
        Problem::input(format!("there is no policy `{name}`"), hint)
    })
}

/// Lists of rules grow; the list of tools and every single value is replaced.
fn overlay(below: &mut Table, above: Table) {
    for (key, value) in above {
        match (below.get_mut(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => overlay(below, above),
            (Some(Value::Array(list)), Value::Array(more)) if key != "tools" => list.extend(more),
            (_, value) => drop(below.insert(key, value)),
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
        let (address, name) = ("10.0.0.1:80".parse().unwrap(), "db.test:80".parse().unwrap());
        network.allow.push("db.test".parse().unwrap());
        assert!(!network.may_be_private(&address) && !network.may_be_private(&name));
        network.allow.push("10.0.0.1".parse().unwrap());
        network.private.push("db.test".parse().unwrap());
        assert!(network.may_be_private(&address) && network.may_be_private(&name));
    }
}
