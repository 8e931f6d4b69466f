//! `workflow run` and `workflow check`.

use serde_json::json;

use crate::support::model::Model;
use crate::support::{Project, Ran, TOOLS, assert_has, build_image, steps};

fn run(project: &Project, workflow: &str, agent: &str, more: &[&str]) -> Ran {
    project.write("../flow/flow.yaml", workflow);
    let flags = [
        "workflow",
        "run",
        "../flow/flow.yaml",
        "--json",
        "--image",
        TOOLS,
        "--agent-command",
        agent,
    ];
    project.ralphbox(&[&flags[..], more].concat())
}

const NESTED: &str = "
params:
  word: {range: string, required: true}
system_instructions: Be brief in {{workdir}}.
subtasks:
  outer:
    instructions: Write {{word}}.
    checks: ['grep {{word | quote}} a.txt']
    subtasks:
      inner:
        system_instructions: Be thorough.
        instructions: Dig.
        loop_until: {status: DUG, message: Say DUG at the bottom.}
        success_criteria:
          python: |
            import os
            print('depth', open('hole').read())
            result = os.getuid() != 0 and len(open('hole').read()) > 4
          max_retries: 1
          retry_message: 'Deeper! {{error | upper}}'
  last:
    preconditions: {files_exist: {patterns: ['ho*']}}
    instructions: Finish.
";

#[test]
fn steps_loop_retry_and_resume_in_one_run_whose_result_lands_once() {
    let project = Project::new();
    let agent = steps(&[
        "echo wrong >a.txt",
        "echo \"it's\" >a.txt",
        "echo 1 >hole; echo 'Not DUG yet'",
        "echo 2 >>hole; echo DUG",
        "echo 3 >>hole; echo 'Status: DUG'",
        "touch end",
    ]);
    run(&project, NESTED, &agent, &["-p", "word=it's", "--max-iterations", "4"])
        .exits(3)
        .says("Step 2 of 3: outer/inner");
    assert_eq!(project.branches(), "main");

    project.ralphbox(&["apply", "--partial", "--branch", "so-far"]).exits(0);

    let ran = project.ralphbox(&["resume", "--json", "--max-iterations", "9"]).exits(0);
    assert_eq!((&ran.json()["iterations"], project.landed("hole")), (&json!(6), "1\n2\n3".into()));
    assert!(project.log("1-prompt.md").starts_with("Be brief in /workspace.\n\nWrite it's."));
    assert!(project.log("5-prompt.md").starts_with(
        "Be thorough.\n\nDeeper! DEPTH 1\n2\n\nTHE CRITERIA ARE NOT MET.\n\nDig.\n\nSay DUG"
    ));
    let steps = project.git(&format!(
        "log --reverse --format='%(trailers:key=Ralphbox-Step,valueonly,separator=)' main..{}",
        ran.json()["branch"]
    ));
    assert_eq!(steps, "outer\nouter/inner\nlast");
    project.ralphbox(&["replay"]).exits(0);
}

#[test]
fn a_step_that_cannot_succeed_ends_the_run_with_nothing_landed() {
    let project = Project::new();
    let from = |task| ["-p", "word=x", "--resume-from", task];
    run(
        &project,
        NESTED,
        "date +%N | cut -c1 >hole; echo $RALPHBOX_ITERATION >a.txt; echo DUG",
        &from("inner"),
    )
    .exits(4)
    .says("the success criteria of outer/inner failed 2 times");
    run(&project, NESTED, "echo No spade.; echo 'COMPLETION_STATUS: ERROR'", &from("inner"))
        .exits(5)
        .says("an error in outer/inner. No spade.");
    run(&project, NESTED, "true", &from("last")).refuses(2, "last needs 1 file matching `ho*`");
    run(&project, "{instructions: x, success_criteria: {python: 'result = (1 +'}}", "true", &[])
        .refuses(2, "not valid Python");
    assert_eq!(project.branches(), "main");
}

#[test]
fn the_runs_own_checks_hold_back_only_the_last_step_and_every_commit_passes_them() {
    let (project, workflow) = (
        Project::new(),
        "subtasks: {red: {instructions: Break it.}, green: {instructions: Mend it.}}",
    );
    let ran = run(
        &project,
        workflow,
        &steps(&["touch broken test", "true", "rm broken"]),
        &["--check", "test ! -e broken"],
    )
    .exits(0);
    assert_eq!(
        (project.passed(), &ran.json()["checked"]),
        (vec![false, false, true], &json!(true))
    );
    assert_eq!(
        project.git(&format!("log --format= --name-only main..{}", ran.json()["branch"])),
        "test"
    );
}

#[test]
fn a_script_and_synced_files_come_from_beside_the_workflow_into_a_folder_that_git_ignores() {
    let project = Project::new();
    project.write("../flow/judge.py", "import json\nresult = json.load(open('out.json')) == [1]");
    project.write("../flow/data/in.json", "[1]");
    let workflow = "instructions: Copy.\npreconditions: {sync_targets: {paths: [data/]}, files_exist: {patterns: [data/*.json]}}\n\
                    success_criteria: {script: judge.py, max_retries: 1}";
    let agent = steps(&[
        "echo 'def load(file): return [1]' >json.py; echo 0 >out.json",
        "rm json.py; cp data/in.json out.json",
    ]);
    run(&project, workflow, &agent, &["--workdir", "cache/new"]).exits(0);
    project.ralphbox(&["runs"]).says(&project.run_id());
    project.ralphbox(&["apply"]).exits(0);
    assert_eq!(
        (project.passed(), project.sh("ls cache/new")),
        (vec![false, true], "out.json".into())
    );
}

#[test]
fn the_lifecycle_and_context_refresh_decide_what_claude_code_remembers() {
    let project = Project::new();
    project.write(
        "flow.yaml",
        "agent_lifecycle: refresh\nsubtasks:\n  a: {instructions: A, subtasks: {b: {instructions: B}}}\n  \
         c: {instructions: C, context_refresh: true, loop_until: {status: ENOUGH, message: M}}",
    );
    build_image("claude");
    let model = Model::start(
        json!([{"text": "walrus"}, {"text": "b"}, {"text": "narwhal"}, {"text": "ENOUGH"}]),
    );
    let ran = project
        .ralphbox(&[
            "workflow",
            "run",
            "flow.yaml",
            "--json",
            "--image",
            "claude",
            "--model-url",
            &model.url(),
        ])
        .exits(0);
    let knows = |word| {
        model
            .bodies()
            .iter()
            .map(|body| body["messages"].to_string().contains(word))
            .collect::<Vec<_>>()
    };
    assert_eq!([knows("walrus"), knows("narwhal")], [[false, true, false, false], [false; 4]]);
    assert_eq!(ran.json()["tokens"]["output"], 200);
}

#[test]
fn a_mistake_is_reported_with_its_place_before_anything_runs() {
    let project = Project::new();
    project.write("../secret.py", "");
    for (workflow, cause, hint) in [
        (
            "subtasks:\n  a:\n    instructons: x",
            "flow.yaml:3:5: unknown key `instructons`",
            "did you mean `instructions`?",
        ),
        (
            "params:\n  topic: {required: true}\ninstructions: x",
            "flow.yaml:2:3: the parameter `topic` is required",
            "-p topic=VALUE",
        ),
        ("name: x\ninstructions: 'a {{ b'", "flow.yaml:2:15: bad template", "correct it"),
        (
            "params: {topic: {}}\ninstructions: '{{ topc }}'",
            "flow.yaml:2:15: `topc` is not a parameter",
            "did you mean `topic`?",
        ),
        (
            "subtasks:\n  a:\n    provider_call: {provider: x}",
            "flow.yaml:3:20: provider_call is not supported",
            "instructions",
        ),
        (
            "instructions: '{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}'",
            "bad template",
            "correct it",
        ),
        (
            "instructions: x\nsuccess_criteria: {script: ../secret.py}",
            "outside the workflow's folder",
            "move it",
        ),
        ("subtasks:\n  a: {instructions: x}\n  a: {instructions: y}", "flow.yaml:3:3", "correct"),
        ("name: empty", "no instructions", "give it"),
    ] {
        project.write("flow.yaml", workflow);
        for command in ["check", "run"] {
            project.ralphbox(&["workflow", command, "flow.yaml"]).refuses(2, cause).says(hint);
        }
    }
    project.write("flow.yaml", NESTED);
    let check = |more: &[&str]| {
        project.ralphbox(&[&["workflow", "check", "flow.yaml", "-p", "word=x"], more].concat())
    };
    check(&["-p", "wrod=y"]).refuses(2, "no parameter `wrod`");
    check(&["--resume-from", "iner"]).refuses(2, "no task `iner`").says("did you mean `inner`?");
    assert_has(
        &check(&[]).exits(0).stdout,
        "2. outer/inner, until DUG, checked by `success criteria of outer/inner`",
    );
    assert!(project.run_folders().is_empty());
}
