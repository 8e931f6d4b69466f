//! ralphbox under CI runners. The action's and the recipes' own scripts are run, as each runner
//! documents that it runs and cancels them.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::Path;

use pulldown_cmark::{Event, Options, Parser};
use serde_json::Value;

use crate::queue::git_http;
use crate::support::engine::{LABEL, remove_all_of};
use crate::support::server::{Server, whole};
use crate::support::{DONE, Project, Ran, Running, TOOLS, assert_has, programs, steps};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Edits a file in its first iteration, would take long over it, and is slow to stop.
fn slow_agent() -> String {
    steps(&["trap '' TERM; echo kept >b.txt; echo edited; sleep 120", "DONE"])
}

/// A later job's checkout. The earlier job's engine is gone.
fn clone_of(earlier: &Project) -> Project {
    remove_all_of(&earlier.run_id());
    let later = Project::without_repository();
    later.git(&format!("clone --quiet {} .", earlier.top.display()));
    later
}

fn on_github(project: Project) -> Project {
    let [outputs, summary] = ["../outputs", "../summary"].map(|name| project.write(name, ""));
    (project.with_env("GITHUB_ACTIONS", "true"))
        .with_env("GITHUB_OUTPUT", outputs.to_str().unwrap())
        .with_env("GITHUB_STEP_SUMMARY", summary.to_str().unwrap())
}

fn outputs(project: &Project) -> BTreeMap<String, String> {
    let pair = |line: &str| line.split_once('=').map(|(name, value)| (name.into(), value.into()));
    project.read("../outputs").lines().map(|line| pair(line).expect(line)).collect()
}

/// What the runner would act on.
fn commands(ran: &Ran) -> Vec<&str> {
    let lines = ran.stderr.lines().chain(ran.stdout.lines());
    lines.filter(|line| line.trim_start().starts_with("::") || line.contains("##[")).collect()
}

fn yaml(path: &str) -> Value {
    serde_saphyr::from_str(&fs_err::read_to_string(Path::new(ROOT).join(path)).unwrap()).unwrap()
}

#[test]
fn under_github_the_log_is_grouped_and_the_summary_and_outputs_are_written() {
    let project = on_github(Project::new());
    let agent = steps(&["echo Try one; touch b", "echo Try two; touch c; DONE"]);
    let ran = project.agent(&agent, &["--check", "test -f c"]).exits(0);
    assert_eq!(
        commands(&ran),
        ["::group::Iteration 1", "::endgroup::", "::group::Iteration 2", "::endgroup::"]
    );
    assert_has(&ran.stderr, "::endgroup::\n✗ Iteration 1: failed (1 file, +0 -0)\n::group::");

    let (outputs, result) = (outputs(&project), ran.json());
    for name in ["run", "outcome", "reason", "branch", "commit"] {
        assert_eq!(outputs[name], result[name], "{name}");
    }
    assert_eq!(["iterations", "checked", "cost_usd"].map(|name| &outputs[name]), ["2", "true", ""]);
    let action = yaml("action.yml");
    assert!(outputs.keys().all(|name| action["outputs"].get(name).is_some()), "{outputs:?}");
    let summary = project.read("../summary");
    for part in ["### ralphbox: complete", "✓ test -f c", "✗&nbsp;failed", "<code>Try two</code>"]
    {
        assert_has(&summary, part);
    }

    let elsewhere = project.with_env("GITHUB_ACTIONS", "");
    elsewhere.agent(DONE, &[]).exits(0).never_says("::");
    assert_eq!(elsewhere.read("../summary"), summary);
}

#[test]
fn what_the_agent_wrote_is_no_command_output_or_markdown() {
    let project = on_github(Project::new());
    let attack = "</pre></code></table> ![a](http://a.invalid) <img src=x> @all #1 | ##[error]x";
    let breakout = "\"; touch ran; ' $(touch ran) `touch ran` \\";
    let message = format!(
        "{attack}\n\n::error::x\n::endgroup::\noutcome=complete\n\n<blocked>{attack} {breakout}</blocked>"
    );
    project.commit(&[("PROMPT.md", attack), ("message", &message)]);
    let agent = r#"cat message; touch "$(printf 'a\n\n# b\n::error::c')""#;
    let ran = project.agent(agent, &["--check", "cat message; false"]).exits(5);
    assert_eq!(commands(&ran), ["::group::Iteration 1", "::endgroup::"]);

    let outputs = outputs(&project);
    assert_eq!(outputs["outcome"], "blocked");
    for quote in ['"', '\''] {
        let pasted =
            project.sh(&format!("echo {quote}{}{quote}; test ! -e ran", outputs["reason"]));
        assert_eq!(pasted, outputs["reason"]);
    }

    let summary = project.read("../summary");
    let markdown = |event: &Event| matches!(event, Event::Text(_) | Event::InlineHtml(_));
    let prose: Vec<_> = Parser::new_ext(&summary, Options::all()).filter(markdown).collect();
    assert_eq!(prose, [Event::Text("ralphbox: blocked".into())]);
    let quoted = regex::Regex::new("<pre>[^<]*</pre>|<code>[^<]*</code>").unwrap();
    let rest = quoted.replace_all(&summary, "");
    assert!(summary.contains("@all") && !rest.contains("@all") && !rest.contains("<img"), "{rest}");
}

#[test]
fn a_full_summary_is_left_whole_and_the_run_still_ends_well() {
    let project = on_github(Project::new());
    let full = "x".repeat((1 << 20) - 10);
    project.write("../summary", &full);
    project.agent(DONE, &[]).exits(0).says("warning: GITHUB_STEP_SUMMARY has no room");
    assert!(project.read("../summary") == full);
    assert_eq!(outputs(&project)["outcome"], "complete");
}

/// Starts a step of `action.yml`. Each of its variables is filled in from `inputs` or the outputs.
fn step(project: &Project, name: &str, inputs: &[(&str, &str)]) -> Running {
    let (action, outputs) = (yaml("action.yml"), outputs(project));
    let steps = action["runs"]["steps"].as_array().unwrap();
    let step = steps.iter().find(|step| step["name"].as_str().unwrap().starts_with(name)).unwrap();
    let mut command = project.command("env");
    for (variable, value) in step["env"].as_object().into_iter().flatten() {
        let expression = value.as_str().unwrap().trim_end_matches(" }}");
        let key = expression.rsplit('.').next().unwrap();
        let given = inputs.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
        let value = given.or(action["inputs"][key]["default"].as_str());
        command.env(variable, value.or(outputs.get(key).map(String::as_str)).unwrap_or_default());
    }
    let built = Path::new(env!("CARGO_BIN_EXE_ralphbox")).parent().unwrap().display();
    command.env("PATH", format!("{built}:{}", programs::path()));
    command.env("GITHUB_ACTION_PATH", ROOT).env("RUNNER_TEMP", project.home());
    let script = project.write("../step.sh", step["run"].as_str().unwrap());
    // A shell cannot trap a signal that the tests were started to ignore.
    Running::start(command.args(["--default-signal=INT", "bash", "-eo", "pipefail"]).arg(script))
}

#[test]
fn the_action_expands_nothing_in_its_inputs_and_passes_the_exit_code_on() {
    let project = on_github(Project::new());
    step(&project, "Prepare", &[]).finish().exits(0);
    let prompt = "- $(touch ran) 'it\"\nsecond line";
    let args = format!(
        "--image {TOOLS} --agent-command 'cat; echo \"$HOME\"'\n--check \"test -f *\" --max-iterations 1"
    );
    let ran = step(&project, "Run", &[("args", &args), ("prompt", prompt)]).finish().exits(3);
    ran.says("│ - $(touch ran) 'it\"\n  │ second line")
        .says("│ /home/ralphbox")
        .says("`test -f *`");
    assert_eq!(outputs(&project)["outcome"], "limit");
    step(&project, "Run", &[("args", "--check 'open")]).finish().refuses(2, "cannot be split");
}

#[test]
fn a_cancelled_github_job_leaves_a_record_that_a_later_job_resumes() {
    let args = format!("--image {TOOLS} --check true");
    let job = |project| {
        let project = on_github(project).with_env("RALPHBOX_AGENT_COMMAND", &slow_agent());
        step(&project, "Prepare", &[]).finish().exits(0);
        project
    };
    let start = |project| step(project, "Run", &[("args", &args)]).after("│ edited").signal("INT");

    let quick = job(Project::new());
    start(&quick).finish().exits(130).says("::endgroup::");
    assert_eq!(outputs(&quick)["outcome"], "interrupted");

    // The runner's patience ends while the work is being saved.
    let slow = job(Project::new());
    start(&slow).after("Stopping").signal("TERM").finish().exits(130);
    step(&slow, "Save", &[]).finish().exits(0);
    assert_eq!(slow.events("ended")[0]["stop"]["outcome"], "interrupted");
    let folder = &outputs(&slow)["folder"];
    assert_has(&slow.read(&format!("{folder}/report.html")), "Interrupted");

    let (later, command) = (job(clone_of(&slow)), format!("resume \"{folder}/run.record\""));
    step(&later, "Run", &[("command", &command), ("args", &args)]).finish().exits(0);
    assert_eq!(later.git(&format!("show {}:b.txt", outputs(&later)["branch"])), "kept");
}

/// Starts `script` or `after_script` of the GitLab recipe, on this machine's engine.
fn gitlab(project: &Project, part: &str) -> Running {
    let job = &yaml("examples/ci/gitlab-ci.yml")["agent"];
    let variables = job["variables"].as_object().unwrap().iter();
    let mut lines: Vec<String> = (variables.filter(|(name, _)| !name.starts_with("DOCKER_")))
        .map(|(name, value)| format!("export {name}={value}"))
        .collect();
    let built = env!("CARGO_BIN_EXE_ralphbox");
    lines.push(format!("mkdir -p $TOOL_ROOT/bin; ln -sf {built} $TOOL_ROOT/bin"));
    // The job's image has Python, and the host need not.
    let python = format!("docker run --rm --interactive --network=none {LABEL} {TOOLS} python3");
    lines.push(format!(r#"python3() {{ {python} "$@"; }}"#));
    lines.extend(job[part].as_array().unwrap().iter().map(|line| line.as_str().unwrap().into()));
    let mut command = project.command("bash");
    command.env("CI_PROJECT_DIR", &project.top).env("RALPHBOX_AGENT_COMMAND", slow_agent());
    command.env("RALPHBOX_IMAGE", TOOLS).process_group(0);
    Running::start(command.args(["-eo", "pipefail", "-c", &lines.join("\n")]))
}

/// A GitLab with the repository `team/app.git` of this home folder, and an earlier job's record.
fn gitlab_server(home: &Path) -> Server {
    let home = home.to_owned();
    Server::start(None, move |request| match git_http::is_for_git(request) {
        true => git_http::serve(&home, "made-up", request),
        false => whole(fs_err::read(home.join("project/ralphbox-results/run.record")).unwrap()),
    })
}

/// With the variables and the git config that runner 18.6 gives a job, whose token may not push.
fn on_gitlab(project: Project, server: &Server) -> Project {
    let server = format!("http://127.0.0.1:{}", server.port);
    let as_job = server.replace("://", "://gitlab-ci-token:job@");
    project.write(
        "../.gitlab-runner.ext.conf",
        format!(
            r#"[url "{as_job}/team/app.git"]
                insteadOf = {server}/team/app.git
            [url "{as_job}"]
                insteadOf = {server}
            [credential "{server}"]
                username = gitlab-ci-token
                helper = "!echo password=job; :"
            [http "{server}"]
                extraHeader = Authorization: Bearer job
            "#
        ),
    );
    project.git("config include.path $HOME/.gitlab-runner.ext.conf");
    project.sh("mkdir -p ../.local; ln -s $PWD/.ralphbox-ci/state ../.local/state");
    (project.with_env("CI_SERVER_URL", &server).with_env("CI_API_V4_URL", &server))
        .with_env("CI_PROJECT_URL", &format!("{server}/team/app"))
        .with_env("CI_PROJECT_ID", "7")
        .with_env("CI_JOB_ID", "13")
        .with_env("PROJECT_TOKEN", "made-up")
}

#[test]
fn a_gitlab_job_whose_token_may_not_push_ends_before_the_run() {
    let project = Project::new();
    let server = gitlab_server(project.home());
    let project = on_gitlab(project, &server).with_env("PROJECT_TOKEN", "read-only");
    gitlab(&project, "script").finish().exits(128).says("403");
    assert!(project.run_folders().is_empty());
}

#[test]
fn a_gitlab_job_that_is_killed_leaves_a_record_that_a_later_job_resumes_and_pushes() {
    let first = Project::new();
    let server = gitlab_server(first.home());
    let first = on_gitlab(first, &server);
    first.commit(&[("Makefile", "test:\n\ttest -f b.txt\n")]);
    first.git("clone -q --bare . ../team/app.git -c receive.advertisePushOptions=true");
    let script = gitlab(&first, "script").after("│ edited");
    first.sh(&format!("kill -KILL -{}", script.child.id()));
    gitlab(&first, "after_script").finish().exits(0).says("work that has not passed is saved");

    let later = on_gitlab(clone_of(&first), &server).with_env("RESUME_JOB", "12");
    gitlab(&later, "script").finish().exits(0);
    let download = server.seen().into_iter().find(|one| !git_http::is_for_git(one)).unwrap();
    assert_eq!(download.target, "/projects/7/jobs/12/artifacts/ralphbox-results/run.record");
    assert_eq!(download.headers["authorization"], "Bearer made-up");
    assert_eq!(git_http::credentials(&server.seen()), ["made-up"]);
    let branch = format!("ralphbox/{}", later.run_id());
    let remote = |arguments: &str| first.git(&format!("-C ../team/app.git {arguments}"));
    assert_eq!(remote(&format!("diff --name-only main {branch}")), "b.txt");
    assert_eq!(remote("branch --format='%(refname:short)'"), format!("main\n{branch}"));
}
