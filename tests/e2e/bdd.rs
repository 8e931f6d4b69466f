//! `--until bdd`, with the real behave.

use crate::support::{Project, Ran, TOOLS, assert_has, steps};

const STEPS: &str = "from behave import given\n@given('it works')\ndef works(context): pass\n\
                     @given('it is skipped')\ndef skipped(context): context.scenario.skip()\n";

fn feature(status: &str, name: &str, step: &str) -> String {
    format!("@status-{status}\nFeature: {name}\n  Scenario: The one\n    Given it {step}\n")
}

fn write(number: u8, status: &str, step: &str) -> String {
    format!(
        "mkdir -p features; printf '{}' >features/00{number}.feature",
        feature(status, &format!("Part {number}"), step)
    )
}

fn run(project: &Project, agent: &str, more: &[&str]) -> Ran {
    let flags = [
        "run",
        "--json",
        "--until",
        "bdd",
        "--toolchain",
        "none",
        "--image",
        TOOLS,
        "--env",
        "PYTHONDONTWRITEBYTECODE=1",
        "--agent-command",
        agent,
    ];
    project.ralphbox(&[&flags[..], more].concat())
}

fn with_steps() -> Project {
    let project = Project::new();
    project.commit(&[
        ("REQUIREMENTS.md", "Work.\n"),
        ("features/steps/steps.py", STEPS),
        ("ELN.md", "FIRST ENTRY\n"),
    ]);
    project
}

#[test]
fn a_feature_is_done_only_if_each_of_its_scenarios_ran_and_passed() {
    let project = with_steps();
    let agent = steps(&[
        &write(1, "done", "is skipped"),
        &write(1, "done", "is unknown"),
        &format!(
            "{}; printf '[behave]\\nexclude_re=001\\n' >behave.ini",
            write(1, "done", "works")
        ),
        &format!("rm behave.ini; {}", write(2, "done", "works")),
    ]);
    let ran = run(&project, &agent, &[]).exits(0).says("2 features were finished in one iteration");
    assert_eq!(
        (project.passed(), &ran.json()["checked"]),
        (vec![false, false, false, true], &true.into())
    );
    assert_has(
        &project.log("2-prompt.md"),
        "features/001.feature is tagged @status-done, but `The one` is skipped",
    );
    assert_has(&project.log("3-prompt.md"), "undefined");
    assert_has(&project.log("4-prompt.md"), "0 of its 1 scenario ran");
}

#[test]
fn a_plain_folder_of_requirements_gets_features_and_a_change_sends_the_next_run_back() {
    let project = Project::without_repository();
    run(&project, "true", &[]).refuses(2, "neither a REQUIREMENTS.md");
    project.write("REQUIREMENTS.md", "Work.\n");
    let build = format!(
        "mkdir features/steps; cat >features/steps/steps.py <<'END'\n{STEPS}END\n{}",
        write(1, "done", "works")
    );
    run(&project, &steps(&[&write(1, "todo", "works"), &build]), &["--apply"])
        .exits(0)
        .says("Features: 0 of 1 done");
    assert_has(&project.log("1-prompt.md"), "## Method");
    assert_eq!(run(&project, "exit 1", &[]).exits(0).json()["iterations"], 0);

    project.write("REQUIREMENTS.md", "Work, and rest.\n");
    run(&project, "true", &[])
        .exits(0)
        .says("REQUIREMENTS.md: it has changed, and the agent changed no feature");
    let ran = run(&project, &steps(&[&write(2, "todo", "works"), &write(2, "done", "works")]), &[])
        .exits(0);
    assert_eq!(ran.json()["iterations"], 2);
    assert_has(&project.log("1-prompt.md"), "REQUIREMENTS.md has changed");
    assert!(!project.log("2-prompt.md").contains("has changed"));
}

#[test]
fn the_notebook_only_grows_and_the_requirements_stay() {
    let project = with_steps();
    let agent = steps(&[
        "echo new >ELN.md; echo less >REQUIREMENTS.md",
        &format!("echo second >>ELN.md; {}", write(1, "done", "works")),
    ]);
    run(&project, &agent, &[])
        .exits(0)
        .says("Refused ELN.md: it is append-only")
        .says("Refused REQUIREMENTS.md");
    assert_eq!(
        [project.landed("ELN.md"), project.landed("REQUIREMENTS.md")],
        ["FIRST ENTRY\nsecond", "Work."]
    );
}

#[test]
fn without_local_context_no_sandbox_can_find_an_earlier_entry() {
    let project = with_steps();
    let search = "git fsck && ! { cat ELN.md; git cat-file --batch-all-objects --batch; } | grep -a 'ENTR[Y]'";
    let agent = steps(&[
        &format!("{search} && echo SECOND ENTRY >ELN.md && git add -A && git commit -qm mine"),
        &format!(
            "{search} && git log --format=%b | grep -q 'Iteration: 1' && echo THIRD ENTRY >ELN.md; {}",
            write(1, "done", "works")
        ),
    ]);
    run(&project, &agent, &["--no-local-context", "--check", search, "--setup", search]).exits(0);
    assert_eq!(project.landed("ELN.md"), "FIRST ENTRY\nSECOND ENTRY\nTHIRD ENTRY");
}

#[test]
fn an_ignored_notebook_is_kept() {
    let project = with_steps();
    project.sh("git rm -q ELN.md; echo ELN.md >>.gitignore; git commit -qam ignore");
    let agent =
        |number| format!("echo entry {number} >>ELN.md; {}", write(number, "done", "works"));
    run(&project, &agent(1), &["--apply"]).exits(0);
    project.write("features/002.feature", feature("todo", "Part 2", "works"));
    run(&project, &agent(2), &["--apply"]).exits(0);
    assert_eq!(project.read("ELN.md"), "entry 1\nentry 2\n");
}
