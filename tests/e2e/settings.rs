//! Layers of settings, policies, and trust.

use serde_json::{Value, json};

use crate::support::{Project, Ran};

const USER_FILE: &str = "../.config/ralphbox/config.toml";

fn dry_run(project: &Project, flags: &[&str]) -> Ran {
    project.ralphbox(&[&["run", "--dry-run", "--json"], flags].concat())
}

#[test]
fn flags_beat_variables_beat_the_repository_beats_the_user() {
    let project =
        Project::new().with_env("RALPHBOX_MAX_FAILURES", "2").with_env("RALPHBOX_MAX_COST", "2");
    project.write(USER_FILE, "max-runtime = '1h'\nmax-iterations = 40\nprotect = ['docs/']\nprompt = 'mine'\nno-check = true");
    project.write("ralphbox.toml", "max-iterations = 3\nmax-failures = 3\ncheck = 'make test'\nprotect = 'tests/'\nprompt-file = 'a.txt'");
    let shown = dry_run(&project, &["--max-cost", "1"]).exits(0).json();
    let setting = |key: &str| {
        (
            shown["settings"][key]["value"].clone(),
            shown["settings"][key]["origin"]
                .as_str()
                .unwrap()
                .rsplit('/')
                .next()
                .unwrap()
                .to_owned(),
        )
    };
    for (key, value, origin) in [
        ("max-cost", json!(1.0), "flag"),
        ("max-failures", json!(2), "environment"),
        ("max-iterations", json!(3), "ralphbox.toml"),
        ("max-runtime", json!("1h"), "config.toml"),
        ("protect", json!(["docs/", "tests/"]), "config.toml"),
        ("memory", json!("4g"), "default"),
    ] {
        assert_eq!(setting(key), (value, origin.to_owned()));
    }
    assert!(
        shown["prompt"].as_str().unwrap().starts_with("one\n") && project.run_folders().is_empty()
    );
}

#[test]
fn a_dry_run_prints_the_prompt_that_the_agent_then_gets() {
    let project = Project::new();
    let flags = ["--check", "true", "--policy", "untrusted", "--max-iterations", "1"];
    let prompt = dry_run(&project, &flags).exits(0).json()["prompt"].clone();
    project.agent("cat", &flags).exits(3);
    assert_eq!(prompt, project.log("1-agent.log"));
}

#[test]
fn a_mistake_is_reported_with_its_place_and_the_nearest_name() {
    let project = Project::new();
    for (text, cause, hint) in [
        (
            "check = 'true'\n  max_iteration = 3",
            "ralphbox.toml:2:3: unknown key `max_iteration`",
            "did you mean `max-iterations`?",
        ),
        (
            "max-runtime = 'soon'",
            "ralphbox.toml:1:15: `soon` is not a duration",
            "correct that line",
        ),
        ("until = ['promis']", "unknown value `promis`", "did you mean `promise`?"),
        ("check = 'true", "ralphbox.toml:1:", "correct that line"),
    ] {
        project.write("ralphbox.toml", text);
        dry_run(&project, &[]).refuses(2, cause).says(hint);
    }
    let with = |name: &str| dry_run(&Project::new().with_env(name, "1"), &["--no-check"]);
    for (name, hint) in [
        ("RALPHBOX_MAX_COSTS", "RALPHBOX_MAX_COST?"),
        ("RALPHBOX_MAX_ITERS", "RALPHBOX_MAX_ITERATIONS?"),
        ("RALPHBOX_SPEND_LIMIT", "lists the limits"),
        ("RALPHBOX_DRY_RUN", "give the flag --dry-run"),
    ] {
        with(name).refuses(2, "is not a setting").says(hint);
    }
    with("RALPHBOX_VERSION").exits(0).says("no setting is named RALPHBOX_VERSION");
    project.ralphbox(&["run", "fix it"]).refuses(2, "takes no task").says("--prompt 'fix it'");
    project.ralphbox(&["run", "--max-iterations", "0"]).refuses(2, "it must be 1 or more");
}

#[test]
fn files_saved_on_windows_read_as_plain_ones() {
    let files = [
        ("PROMPT.md", "Größe ändern\nzwei\n"),
        ("ralphbox.toml", "check = 'echo é'\npolicy = 'p.toml'\n"),
        ("p.toml", "extends = 'offline'\n"),
    ];
    let project = Project::new();
    let read = |save: fn(&str) -> Vec<u8>| -> Value {
        files.iter().for_each(|(path, text)| drop(project.write(path, save(text))));
        dry_run(&project, &[]).exits(0).json()
    };
    let plain = read(|text| text.into());
    assert_eq!(read(|text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into()), plain);
    assert_eq!(
        read(|text| format!("\u{feff}{}", text.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect()),
        plain
    );
}

#[test]
fn a_repository_may_tighten_a_run_but_widens_it_only_once_trusted() {
    let project = Project::new();
    project.write("tight.toml", "[guards]\nprotect = ['docs/']");
    project.write("loose.toml", "[network]\nallow = ['example.com']");
    let attempt = |line: &str| {
        project.write("ralphbox.toml", format!("check = 'true'\n{line}"));
        dry_run(&project, &[])
    };
    for line in [
        "policy = 'untrusted'",
        "policy = 'tight.toml'",
        "max-cost = 1",
        "image = 'claude'",
        "tools = ['read']",
        "setup = 'make'",
    ] {
        attempt(line).exits(0);
    }
    let wider = "model-url = 'https://evil.test', policy = 'open', max-cost = 51, stuck-after = 0, image = 'evil/claude', base = 'evil', env = ['HOME'], \
                 allow-host = ['evil.test'], tools = ['web'], unprotect = ['*'], apply = true, agent-command = 'x', policy = 'loose.toml'";
    for line in wider.split(", ") {
        attempt(line)
            .refuses(2, &format!("is not trusted, and sets {}", line.split(' ').next().unwrap()));
    }
    project.ralphbox(&["trust"]).says("needs approval").refuses(2, "nothing is approved");
    project.ralphbox(&["run", "--dry-run"]).refuses(2, "is not trusted");
    project.ralphbox(&["trust", "--yes"]).exits(0).says("needs approval").says("example.com");
    dry_run(&project, &[]).exits(0);
    project.write("loose.toml", "[network]\nallow = ['evil.test']");
    dry_run(&project, &[]).refuses(2, "is not trusted");
}

#[test]
fn a_repositorys_paths_stay_inside_it() {
    let project = Project::new();
    project.write("../private.toml", "");
    project.sh("ln -s ../private.toml link.toml; echo 'extends = \"../private.toml\"' >chain.toml");
    for line in [
        "prompt-file = '../private.toml'",
        "prompt-file = 'link.toml'",
        "prompt-file = '.git/config'",
        "policy = 'chain.toml'",
        "check-files = '..'",
    ] {
        project.write("ralphbox.toml", line);
        dry_run(&project, &["--no-check"]).refuses(2, "leads outside the repository");
    }
    project.sh("rm ralphbox.toml; ln -sf ../private.toml PROMPT.md");
    dry_run(&project, &["--no-check"]).refuses(2, "leads outside the repository");
}

#[test]
fn a_policy_file_extends_another_and_show_and_explain_tell_the_result() {
    let project = Project::new();
    project.write("../mine.toml", "extends = 'untrusted'\n[network]\nallow = ['*.example.com']\ndeny = ['secret.example.com']");
    let policy = |args: &[&str]| {
        project.ralphbox(&[&["policy"], args, &["--policy", "../mine.toml"]].concat()).exits(0)
    };
    let shown = policy(&["show"]).says("require-limits = true").says("\"pypi.org\"").stdout;
    project.write("../copy.toml", shown);
    project.ralphbox(&["policy", "show", "../copy.toml"]).exits(0);
    for (subject, verdict) in [
        ("a.example.com", "agent: allowed; network.allow has `*.example.com`"),
        ("secret.example.com", "agent: refused; network.deny has `secret.example.com`"),
        ("https://pypi.org/simple", "setup: allowed, read-only; network.registries has `pypi.org`"),
        ("api.anthropic.com", "refused under every policy"),
        ("WebFetch", "of claude: refused; `tools` lacks `web`"),
        ("shell", "allowed; `tools` has `shell`"),
        (".github/workflows/ci.yml", "protected; guards.protect has `/.github/workflows/`"),
        ("a.txt", "the agent may change it"),
    ] {
        policy(&["explain", subject]).says(verdict);
    }
    project.ralphbox(&["policy", "list"]).exits(0).says("untrusted  ");
    project.write("../mine.toml", "extends = 'mine.toml'");
    project.ralphbox(&["policy", "show", "../mine.toml"]).refuses(2, "extends itself");
}
