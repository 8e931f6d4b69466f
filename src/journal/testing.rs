//! Builds a run's state from events, for tests that need no engine and no files.

use serde_json::{Value, json};

use super::{Event, Record, RunState};
use crate::config::{Policy, Settings};
use crate::domain::{
    AgentEnd, CheckRun, Claim, Collection, CommandEnd, DiffStat, Guard, GuardRefusal, Oid,
    RunEnding, SideItem, SideKind, SideWork, Stop, Verdict,
};

/// The run's one check, unless its settings name others.
pub const CHECK: &str = "make test";

/// An object id that repeats one hexadecimal digit. A run starts from `id('0')`.
pub fn id(digit: char) -> Oid {
    digit.to_string().repeat(40).try_into().unwrap()
}

/// A run of `CHECK` with this exit code.
pub fn check(code: i32) -> CheckRun {
    let excerpt = if code == 0 { "" } else { "FAILED test_leap.py::test_1900" };
    CheckRun { excerpt: excerpt.into(), ..CheckRun::new(CHECK, CommandEnd::Exit(code)) }
}

/// A run's state, with methods that apply events to it.
pub struct TestRun {
    pub state: RunState,
    pub active_ms: u64,
}

impl TestRun {
    pub fn new() -> Self {
        Self::with(json!({}))
    }

    /// Starts a run with these settings, named as in `ralphbox.toml`.
    pub fn with(settings: Value) -> Self {
        Self::starting_at(&id('0'), settings)
    }

    pub fn starting_at(commit: &Oid, mut settings: Value) -> Self {
        settings.as_object_mut().unwrap().entry("check").or_insert(CHECK.into());
        let settings: Settings = serde_json::from_value(settings).unwrap();
        let policy = Policy::load(&settings.policy, &|_| Ok(())).unwrap();
        let started = json!({
            "at": "", "active_ms": 0, "event": "started", "version": super::event::FORMAT_VERSION,
            "run": "20270101-000000-00000", "repository": "/project", "folder": "", "branch": "result",
            "task": {"title": "The task", "digest": "", "file": "/project/PROMPT.md"},
            "agents": [{"agent": "claude", "image": "image", "image_id": "sha256:1"}], "services": [],
            "metered": true, "settings": settings, "policy": policy,
            "origin": {
                "head": commit, "commit": commit, "tree": commit, "submodules": [], "untracked": [],
                "left_out": [], "excludes": [], "author": {"name": "", "email": "", "zone": "+0000"},
            },
        });
        let state = RunState::new(&serde_json::from_value(started).unwrap()).unwrap();
        Self { state, active_ms: 0 }
    }

    pub fn record(&mut self, event: Event) -> &mut Self {
        self.state.apply(&Record { at: String::new(), active_ms: self.active_ms, event });
        self
    }

    /// Records a whole iteration.
    pub fn play(&mut self, turn: Turn) -> &mut Self {
        let iteration = self.state.iterations() + 1;
        self.record(Event::IterationStarted { iteration, agent: "claude".into() })
            .record(Event::AgentEnded(turn.agent))
            .record(Event::Collected(turn.collection))
            .record(Event::Judged(turn.verdict))
    }

    pub fn end(&mut self, stop: Stop) -> &mut Self {
        let summary = self.state.summary(&stop);
        self.record(Event::Ended(RunEnding { stop, summary }))
    }

    /// Resumes the run with these settings changed.
    pub fn resume(&mut self, changes: Value) -> &mut Self {
        let mut settings = serde_json::to_value(&self.state.header.settings).unwrap();
        settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let settings = serde_json::from_value(settings).unwrap();
        self.record(Event::Resumed { settings, policy: self.state.header.policy.clone().into() })
    }
}

/// One iteration. The same id stands for its snapshot, its tree and its commit.
pub struct Turn {
    pub agent: AgentEnd,
    pub collection: Collection,
    pub verdict: Verdict,
}

impl Turn {
    pub fn failing(work: Oid) -> Self {
        let agent = AgentEnd {
            end: CommandEnd::Exit(0),
            duration_ms: 0,
            message: "".into(),
            errors: "".into(),
        };
        let collection = Collection {
            snapshot: work.clone(),
            tree: work,
            refusals: Vec::new(),
            unseen: Vec::new(),
            ignored_sources: Vec::new(),
            side_work: SideWork::default(),
        };
        let verdict = Verdict {
            stat: DiffStat { files: 1, added: 1, removed: 0 },
            refusals: Vec::new(),
            flags: Vec::new(),
            checks: vec![check(1)],
            clean: true,
            passed: None,
            claim: Claim::Unfinished,
            likeness: 0,
            restored: None,
            vanished: Vec::new(),
            remarks: Vec::new(),
        };
        Self { agent, collection, verdict }
    }

    pub fn passing(work: Oid) -> Self {
        let mut turn = Self::failing(work.clone());
        turn.verdict.checks = vec![check(0)];
        turn.verdict.passed = Some(work);
        turn
    }

    pub fn refused(work: Oid, guard: Guard, path: &str) -> Self {
        let mut turn = Self::failing(work);
        turn.verdict.checks.clear();
        turn.verdict.refusals =
            vec![GuardRefusal { guard, path: path.into(), reason: "a reason".into() }];
        turn
    }

    /// Makes its check a warm one, not a clean one.
    pub fn warm(mut self) -> Self {
        self.verdict.clean = false;
        self
    }

    pub fn claiming(mut self, claim: Claim) -> Self {
        self.verdict.claim = claim;
        self
    }

    pub fn done(self) -> Self {
        self.claiming(Claim::Done)
    }

    /// Makes the agent exit with an error.
    pub fn crashed(mut self) -> Self {
        self.agent.end = CommandEnd::Exit(1);
        self.agent.errors = "out of luck\n".into();
        self
    }

    /// Adds a branch whose work is not in the workspace's files.
    pub fn leaving_branch(mut self, name: &str, tree: Oid) -> Self {
        let side = &mut self.collection.side_work;
        side.bundle = Some(tree.clone());
        side.items.push(SideItem {
            kind: SideKind::Branch,
            name: name.into(),
            id: tree.clone(),
            tree,
            head: None,
            is_merged: false,
        });
        self
    }

    /// Adds a source file that git ignores.
    pub fn leaving_ignored(mut self, path: &str) -> Self {
        self.collection.ignored_sources.push(path.into());
        self
    }
}
