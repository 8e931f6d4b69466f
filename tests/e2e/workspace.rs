//! What goes into the sandbox, and what is collected from it.

use crate::support::{DONE, Project, assert_has, steps};

#[test]
fn every_kind_of_change_is_collected() {
    let project = Project::new();
    let long = "a line that a rename keeps\n".repeat(20);
    project.commit(&[
        ("gone", "x"),
        ("old", &long),
        ("tool", "x"),
        ("to-folder", "x"),
        ("to-file/inner", "x"),
        ("same-size", "aaa"),
    ]);
    let agent = r#"
        set -e; echo two >>a.txt; rm gone; mv old new; chmod +x tool; ln -s './/a.txt' link; printf '\0\1\377' >binary
        rm to-folder; mkdir to-folder; echo y >to-folder/inner; rm -r to-file; echo y >to-file
        cp -p same-size /tmp/time; printf bbb >same-size; touch -r /tmp/time same-size
        echo c >committed; git add committed; git commit -qm 'my own commit'
        echo n >"$(printf 'new\nline \377"')"; mkdir locked; echo l >locked/file; chmod 0 locked/file locked
        mkdir empty cache; echo x >cache/x; mkfifo pipe; git init -q nested; echo n >nested/file; DONE"#;
    let check = r#"test -x tool -a "$(readlink link)" = .//a.txt -a ! -e gone -a ! -e cache -a ! -e nested/.git && git diff --quiet HEAD"#;
    project
        .agent(&steps(&[agent]), &["--check", check, "--branch", "result", "--max-iterations", "1"])
        .exits(0);

    let expected = r#"M a.txt,A binary,A committed,D gone,A link,A locked/file,A nested/file,R100 old new,A "new\nline \377\"",M same-size,A to-file,D to-file/inner,D to-folder,A to-folder/inner,M tool"#;
    assert_eq!(
        project.git("diff --name-status main result").replace('\t', " ").replace('\n', ","),
        expected
    );
    assert_eq!(project.git("ls-tree --format='%(objectmode)' result link tool"), "120000\n100755");
    project.write(
        "../result.patch",
        project.sh(&format!("{} diff --iteration 1 | base64", env!("CARGO_BIN_EXE_ralphbox"))),
    );
    project.sh("base64 -d ../result.patch | git apply --index && git diff --quiet result");
}

#[test]
fn the_work_survives_a_wrecked_repository_and_the_next_iteration_gets_a_good_one() {
    let project = Project::new();
    let agent = steps(&[
        "rm -rf .git; echo first >a.txt; echo 'Write the first version'",
        "git log --format=%s >log; rm -rf .git/objects; ln -s / .git/objects",
        "git status --porcelain >/tmp/status && git remote >>/tmp/status && cp /tmp/status status; DONE",
    ]);
    project.agent(&agent, &[]).exits(0);
    assert_eq!(
        (project.landed("log"), project.landed("status")),
        ("Write the first version\nAdd files".into(), String::new())
    );
}

#[test]
fn a_run_starts_from_the_checkout_without_ignored_files_secrets_or_other_branches() {
    let project = Project::new();
    project.sh("git checkout -qb private; echo x >private; git add .; git commit -qm private; git checkout -q main; echo local >>.git/info/exclude");
    let token = ["ghp_", "k3Jd9sLq0Zx7Vb2Nm5Tr8Yw1Ec4Ua6Ho3PiF"].concat();
    for (path, content) in [
        ("a.txt", "edited\n"),
        ("new.txt", "new\n"),
        ("cache/big", "x"),
        ("local", "x"),
        (".env", "A=b"),
        ("token.txt", &token),
        ("a \"quoted\"\tname\\", &token),
    ] {
        project.write(path, content);
    }
    let agent = format!(
        "ls -A >/tmp/seen; git log --all --format=%s >>/tmp/seen; cat a.txt /tmp/seen >seen; echo x >local; {DONE}"
    );
    project
        .agent(&agent, &["--branch", "result"])
        .exits(0)
        .says("with the untracked new.txt")
        .says("without .env")
        .says("without token.txt");

    let seen = "edited\n.git\n.gitignore\nPROMPT.md\na.txt\nnew.txt\nUncommitted changes from before the run\nAdd files";
    assert_eq!(project.git("show result:seen"), seen);
    assert_eq!(project.git("diff --name-only result~ result"), "seen");
    project.ralphbox(&["diff"]).exits(0).never_says("+++ b/a.txt");
}

#[test]
fn from_starts_at_a_commit_and_long_history_is_cut_short() {
    let project = Project::new();
    project
        .sh("for n in $(seq 70); do echo $n >a.txt; git commit -qam $n; done; echo dirty >a.txt");
    let agent = format!("git fsck && git rev-list --count HEAD >>a.txt && {DONE}");
    project
        .agent(&agent, &["--from", "main~3", "--branch", "result", "--max-iterations", "1"])
        .exits(0);
    assert_eq!(project.git("show result:a.txt"), "67\n50");
    assert_eq!(project.git("rev-list --count result"), "69");
    assert!(!project.top.join(".git/shallow").exists());
}

#[test]
fn a_new_file_that_the_agent_then_ignores_does_not_land() {
    let project = Project::new();
    let agent = steps(&["echo x >junk.log", "echo '*.log' >>.gitignore; DONE"]);
    project.agent(&agent, &["--check", "test ! -e junk.log", "--max-iterations", "2"]).exits(0);
    assert_has(&project.landed(".gitignore"), "*.log");
}

#[test]
fn the_agent_keeps_its_caches_but_gets_a_new_container() {
    let agent = steps(&[
        "mkdir cache; touch cache/a ~/b /tmp/c",
        "test -e cache/a -a -e ~/b -a ! -e /tmp/c && DONE",
    ]);
    Project::new().agent(&agent, &["--max-iterations", "2"]).exits(0);
}

#[test]
fn two_runs_in_one_repository_are_independent() {
    let project = Project::new();
    let runs = ["left", "right"].map(|name| {
        (
            name,
            project
                .spawn_agent(&format!("echo {name} >a.txt; sleep 1; {DONE}"), &["--branch", name]),
        )
    });
    for (name, running) in runs {
        running.finish().exits(0);
        assert_eq!(project.git(&format!("show {name}:a.txt")), name);
    }
}

#[test]
fn a_branch_name_that_is_taken_during_the_run_loses_nothing() {
    let project = Project::new();
    let running = project
        .spawn_agent(
            &format!("echo working; sleep 2; echo two >a.txt; {DONE}"),
            &["--branch", "result"],
        )
        .after("working");
    project.git("branch result");
    let result = running.finish().exits(0).says("was taken").json();
    assert_eq!(project.git("show result:a.txt"), "one");
    assert_eq!(project.git(&format!("show {}:a.txt", result["branch"])), "two");
}

#[test]
fn an_edit_of_the_prompt_steers_a_run_and_another_branchs_prompt_does_not() {
    let project = Project::new();
    project.git("switch -qc other");
    project.commit(&[("PROMPT.md", "Do something else.\n")]);
    project.git("switch -q main");
    project.agent("touch $RALPHBOX_ITERATION", &["--max-iterations", "1"]).exits(3);
    project.git("switch -q other");
    project.ralphbox(&["resume", "--max-iterations", "2"]).exits(3).says("keeps its own");
    project.git("switch -q main");
    project.commit(&[("PROMPT.md", "Do the task well.\n")]);
    project.ralphbox(&["resume", "--max-iterations", "3"]).exits(3);
    assert!(project.log("2-prompt.md").starts_with("Do the task.\n"));
    assert!(project.log("3-prompt.md").starts_with("Do the task well."));
}
