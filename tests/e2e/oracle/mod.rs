//! Makes random, ordinary changes to small projects. Every commit that lands, and every verdict that
//! ends a run, must agree with a fresh clone that plain `docker run` installs and tests.
//!
//! `ORACLE_SEED` repeats a failure.

pub mod samples;

use std::collections::HashMap;

use fastrand::Rng;
use ralphbox::text::shell_quote;

use self::samples::{Facts, Files, GO, NODE, PYTHON, RUST, Sample};
use crate::support::registry::Registry;
use crate::support::{DONE, LANGUAGES, Project, Ran, Running, steps};

struct Trial {
    sample: Sample,
    rng: Rng,
    project: Project,
    registry: Registry,
    /// Of the branch that is checked out, and of the other.
    facts: Facts,
    other_facts: Facts,
    /// What a fresh clone made of each tree.
    known: HashMap<String, bool>,
    /// All that has happened, for a failure's message.
    story: String,
    changes: usize,
}

impl Trial {
    fn new(sample: Sample, seed: u64) -> Self {
        let (mut project, mut rng) = (Project::new(), Rng::with_seed(seed));
        let registry = Registry::serve(&mut project);
        let has_tiny = rng.bool();
        let facts = Facts { declares_tiny: has_tiny, uses_tiny: has_tiny, ..Facts::default() };
        project.sh(&edits(&Files::new(), &(sample.files)(&facts)));
        project.sh("git add -A; git commit -qm Begin; git switch -qc other; git switch -q main");
        let (other_facts, story) = (facts.clone(), format!("ORACLE_SEED={seed}"));
        Self {
            sample,
            rng,
            project,
            registry,
            facts,
            other_facts,
            known: HashMap::new(),
            story,
            changes: 0,
        }
    }

    fn tell(&mut self, what: &str) {
        self.story += &format!("\n{what}");
        self.changes += 1;
    }

    /// Makes one change to the facts.
    fn change(&mut self) {
        let facts = &mut self.facts;
        let lacks_tiny = facts.uses_tiny && !facts.declares_tiny;
        let has_lost_helper = facts.lacks_helper || facts.helper != facts.called_helper;
        let is_broken = facts.is_garbled || facts.is_wrong || lacks_tiny || has_lost_helper;
        let what = match self.rng.u8(if is_broken { 0..20 } else { 0..9 }) {
            0 => {
                facts.is_garbled = true;
                "break the source"
            }
            1 => {
                facts.is_wrong = true;
                "get the answer wrong"
            }
            2 | 3 if facts.declares_tiny => {
                facts.declares_tiny = false;
                "drop the dependency"
            }
            2 | 3 => {
                (facts.declares_tiny, facts.uses_tiny) = (true, true);
                "add a dependency"
            }
            4 => {
                facts.lacks_helper = true;
                "delete a file"
            }
            5 => {
                facts.helper += 1;
                "rename a module, and forget its caller"
            }
            6 | 7 => {
                (facts.helper, facts.called_helper) = (facts.helper + 1, facts.helper + 1);
                "rename a module"
            }
            8 => {
                facts.release += 1;
                "raise the version"
            }
            _ => {
                (facts.is_garbled, facts.is_wrong, facts.lacks_helper) = (false, false, false);
                (facts.called_helper, facts.uses_tiny) = (facts.helper, facts.declares_tiny);
                "mend it"
            }
        };
        self.tell(what);
    }

    /// One run of a few changes, whose end the user then commits, passing or not.
    fn run(&mut self) {
        let surprise = self.rng.u8(0..6);
        if surprise < 2 {
            self.project.git("switch -q -");
            std::mem::swap(&mut self.facts, &mut self.other_facts);
            self.tell("switch branch");
        }
        let (start, mut scripts, mut adds_tiny) = (self.facts.clone(), Vec::new(), false);
        for _ in 0..self.rng.usize(1..=4) {
            let before = (self.sample.files)(&self.facts);
            self.change();
            scripts.push(edits(&before, &(self.sample.files)(&self.facts)));
            adds_tiny |= self.facts.declares_tiny && !start.declares_tiny;
        }
        *scripts.last_mut().unwrap() += DONE;
        if surprise == 2 {
            self.project.remove_a_cache_volume(&mut self.rng);
            self.tell("remove a cache volume before the run");
        } else if surprise == 3 {
            scripts[0].insert_str(0, "echo waiting; sleep 2\n");
        }
        // There a new dependency is refused, as it should be, and a fresh clone would get it.
        let policy = if !adds_tiny && self.rng.u8(0..3) == 0 { "untrusted" } else { "standard" };

        let agent = steps(&scripts.iter().map(String::as_str).collect::<Vec<_>>());
        let limit = scripts.len().to_string();
        let flags = ["--policy", policy, "--max-iterations", &limit, "--stuck-after", "0"];
        let mut running = self.project.spawn(
            &[&["run", "--image", LANGUAGES, "--agent-command", &agent], &flags[..]].concat(),
        );
        if surprise == 3 {
            running = running.after("│ waiting");
            self.project.remove_a_cache_volume(&mut self.rng);
            self.tell("remove a cache volume during the run");
        }
        let ran = running.finish();
        self.story += &format!("\n-- that run was {policy}, and exited with {:?}", ran.code);

        let base = self.project.git("rev-parse HEAD");
        self.project.sh(&edits(&(self.sample.files)(&start), &(self.sample.files)(&self.facts)));
        self.project.sh("git add -A; git commit -q --allow-empty -m 'Go on'");
        self.compare(&ran, &base, policy);
    }

    fn compare(&mut self, ran: &Ran, base: &str, policy: &str) {
        let passes = self.passes_in_a_fresh_clone("HEAD");
        let expected = if passes { 0 } else { 3 };
        assert_eq!(ran.code, Some(expected), "{}\n{}", self.story, ran.stderr);
        let branch = format!("ralphbox/{}", self.project.run_id());
        if !passes {
            self.project.ralphbox(&["apply", "--partial", "--branch", &branch]);
        }
        if self.project.branches().contains(&branch) {
            for commit in self.project.git(&format!("rev-list {base}..{branch}")).lines() {
                let passes = self.passes_in_a_fresh_clone(commit);
                assert!(passes, "{commit} landed: {}\n{}", self.story, ran.stderr);
            }
        }
        if self.rng.u8(0..3) == 0 {
            let flags =
                ["verify", "HEAD", "--from", base, "--image", LANGUAGES, "--policy", policy];
            let verified = self.project.ralphbox(&flags);
            assert_eq!(
                verified.code,
                Some((!passes).into()),
                "{}\n{}",
                self.story,
                verified.stderr
            );
        }
    }

    fn passes_in_a_fresh_clone(&mut self, commit: &str) -> bool {
        let tree = self.project.git(&format!("rev-parse {commit}^{{tree}}"));
        let commit = self.project.git(&format!("rev-parse {commit}"));
        let Self { sample, project, registry, known, .. } = self;
        *known.entry(tree).or_insert_with(|| {
            let script = format!(
                "git config --global safe.directory '*'; git clone -q --no-checkout /origin ~/clone; cd ~/clone
                 git checkout -q {commit}; echo cloned; {}",
                sample.install_and_test
            );
            let mut docker = project.command("docker");
            docker.args(["run", "--rm", crate::support::engine::LABEL, "--network", "host", "--tmpfs", "/root:exec", "--tmpfs", "/tmp:exec"]);
            docker.args(["-v", &format!("{}:/origin:ro", project.top.display())]);
            docker.args(["-v", &format!("{}:/ca.pem:ro", registry.ca)]);
            docker.args(["-e", &format!("https_proxy={}", registry.proxy.url)]);
            for variable in ["SSL_CERT_FILE", "PIP_CERT", "CARGO_HTTP_CAINFO", "NODE_EXTRA_CA_CERTS"] {
                docker.args(["-e", &format!("{variable}=/ca.pem")]);
            }
            let ran = Running::start(docker.args([LANGUAGES, "sh", "-ec", &script])).finish();
            ran.says("cloned").code == Some(0)
        })
    }
}

/// A script that turns one set of files into another.
pub fn edits(before: &Files, after: &Files) -> String {
    let removed = before.keys().filter(|path| !after.contains_key(*path));
    let written = after.iter().filter(|(path, text)| before.get(*path) != Some(text));
    let write = |(path, text): (&String, &String)| {
        format!("mkdir -p $(dirname {path}); printf %s {} >{path}\n", shell_quote(text))
    };
    removed.map(|path| format!("rm {path}\n")).chain(written.map(write)).collect()
}

fn agrees(sample: Sample, seed: u64, changes: usize) {
    let seed = std::env::var("ORACLE_SEED").map_or(seed, |seed| seed.parse().unwrap());
    let mut trial = Trial::new(sample, seed);
    // An oracle that fails everything would agree with a ralphbox that does.
    assert!(trial.passes_in_a_fresh_clone("HEAD"), "the sample does not pass as it begins");
    while trial.changes < changes {
        trial.run();
    }
    let passing = trial.known.values().filter(|passes| **passes).count();
    let trees = trial.known.len();
    #[allow(clippy::print_stdout)]
    {
        println!("{}\n{} changes; {passing} of {trees} trees pass", trial.story, trial.changes);
    }
}

#[test]
fn python_with_a_c_extension() {
    agrees(PYTHON, 2, 4);
}

#[test]
fn node_with_a_build_step() {
    agrees(NODE, 2, 6);
}

#[test]
fn a_rust_workspace() {
    agrees(RUST, 3, 8);
}

#[test]
fn a_go_workspace() {
    agrees(GO, 4, 8);
}

#[test]
#[ignore = "takes a quarter of an hour; `make slow-test` runs it"]
fn two_hundred_changes() {
    std::thread::scope(|scope| {
        for sample in [PYTHON, NODE, RUST, GO] {
            scope.spawn(|| agrees(sample, fastrand::u64(..), 50));
        }
    });
}
