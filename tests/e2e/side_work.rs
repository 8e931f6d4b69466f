//! P7 for work that is not among the files that land: on a branch, in a stash or a worktree, or ignored.

use std::process::Command;
use std::time::Duration;

use crate::support::engine::{docker, remove_all_of};
use crate::support::{DONE, Project, assert_has, steps, wait_until};

const SIDE_BRANCH: &str = "git checkout -qb side; echo new >side.txt; git add .; git commit -qm side; git checkout -q main";

fn label_of(project: &Project) -> String {
    format!("label=ralphbox.run={}", project.run_id())
}

/// Runs the command that the summary gives, and returns the prefix of what it fetched.
fn fetch(project: &Project) -> String {
    let summary = project.ralphbox(&["status"]).exits(0).stdout;
    let (_, command) = summary.split_once("unfiltered: ").expect("a command");
    project.sh(command.lines().next().unwrap());
    project.run_id()
}

#[test]
fn the_agent_hears_of_a_side_branch_before_the_run_may_end_and_can_merge_it() {
    let project = Project::new();
    let agent = steps(&[&format!("{SIDE_BRANCH}; DONE"), "git merge -q side; DONE"]);
    let ran = project.agent(&agent, &[]).exits(0).never_says("the result lacks");
    assert_eq!(ran.json()["iterations"], 2);
    assert_has(&project.log("2-prompt.md"), "lack the changes in the branch `side`");
    assert_eq!(project.landed("side.txt"), "new");
}

#[test]
fn work_that_the_agent_leaves_aside_is_named_and_kept_for_the_user() {
    let project = Project::new();
    let detached = "git checkout -q --detach; touch loose; git add .; git commit -qm loose";
    let agent = steps(&[&format!("{SIDE_BRANCH}; {detached}; git checkout -q main; DONE"), "DONE"]);
    project
        .agent(&agent, &[])
        .exits(0)
        .says("the result lacks the agent's work in the branch `detached-");
    project.ralphbox(&["clean"]).exits(0).says("Kept");
    let remote = fetch(&project);
    assert_eq!(project.git(&format!("show {remote}/heads/side:side.txt")), "new");
    assert_has(&project.git("log --remotes --format=%s"), "loose");
}

#[test]
fn a_branch_whose_work_is_in_the_files_stays_and_holds_nothing_up() {
    let project = Project::new();
    let agent = steps(&[
        "git checkout -qb work; echo two >a.txt; git commit -qam two",
        "git rev-parse -q --verify work && echo three >a.txt; git branch start HEAD~; git tag -am v v HEAD~",
        "git rev-parse -q --verify start && git show v && echo four >>a.txt; git stash -q; git stash apply -q; echo five >>a.txt; DONE",
    ]);
    let ran = project.agent(&agent, &["--max-iterations", "3"]).exits(0).never_says("without the");
    assert_eq!(
        (&ran.json()["iterations"], project.landed("a.txt")),
        (&3.into(), "three\nfour\nfive".into())
    );
}

#[test]
fn a_branch_counts_as_merged_only_while_the_files_or_a_passing_commit_have_it() {
    let project = Project::new();
    let agent = steps(&[
        "git checkout -qb side; echo new >side.txt; git add .; git commit -qm side; touch broken",
        "git clean -fdq; DONE",
    ]);
    project
        .agent(&agent, &["--check", "test ! -e broken"])
        .exits(0)
        .says("lacks the agent's work in the branch `side`");
}

#[test]
fn each_kind_of_change_on_a_branch_is_missed_until_it_is_picked_into_files_that_have_moved_on() {
    let project = Project::new();
    project.commit(&[("list", "a\nb\nc\nd\ne\n"), ("old", "old\n")]);
    let changes = "added:echo f >>list|cut:sed -i /b/d list|gone:rm old|binary:printf '\\0' >data|empty:touch empty";
    let commit = |(name, change)| {
        format!("git checkout -qb {name} main; {change}; git add -A; git commit -qm {name}; ")
    };
    let branches: String =
        changes.split('|').filter_map(|one| one.split_once(':')).map(commit).collect();
    let agent = steps(&[
        &format!("{branches} git checkout -q main; DONE"),
        "sed -i s/d/changed/ list; git commit -qam own; for name in added cut gone binary empty; do git cherry-pick $name; done; echo g >>list; DONE",
    ]);
    project.agent(&agent, &[]).exits(0).never_says("the result lacks");
    let prompt = project.log("2-prompt.md");
    ["added", "cut", "gone", "binary", "empty"]
        .iter()
        .for_each(|name| assert_has(&prompt, &format!("`{name}`")));
    assert_eq!(project.landed("list"), "a\nc\nchanged\ne\nf\ng");
}

#[test]
fn the_bundle_of_a_repository_without_commits_can_be_fetched() {
    let project = Project::without_repository();
    project.sh("git init -q; echo Work. >PROMPT.md");
    project.agent(SIDE_BRANCH, &["--max-iterations", "1"]).exits(3);
    assert_eq!(project.git(&format!("show {}/heads/side:side.txt", fetch(&project))), "new");
}

#[test]
fn stashes_and_worktrees_outlast_an_iteration_a_wrecked_repository_and_the_volumes() {
    let project = Project::new();
    let leave = "echo first >a.txt; git stash -qm first; echo second >new; git stash -qum second
        git worktree add -q .worktrees/f -b f; (cd .worktrees/f; echo f >f.txt; git add .; git commit -qm f; echo dirty >a.txt)
        git worktree add -q --detach /tmp/g; echo g >/tmp/g/g.txt";
    let look = r#"set -e; test "$(git stash list --format=%gs | xargs)" = 'On main: second On main: first'
        test "$(git -C .worktrees/f status -sb | xargs)" = '## f M a.txt'; cat .worktrees/f/f.txt /tmp/g/g.txt
        echo $RALPHBOX_ITERATION >>seen"#;
    let agent = steps(&[
        leave,
        &format!("{look}; rm -rf .git"),
        look,
        &format!("{look}; git stash pop -q; git stash pop -q; DONE"),
    ]);
    project.agent(&agent, &["--max-iterations", "3"]).exits(3);
    remove_all_of(&project.run_id());
    project.ralphbox(&["resume", "--max-iterations", "4"]).exits(0).says("the worktree `/tmp/g`");
    assert_eq!(project.landed("seen"), "2\n3\n4");
    let changed = project.git(&format!("diff --name-only main ralphbox/{}", project.run_id()));
    assert_eq!(changed, "a.txt\nnew\nseen");
}

#[test]
fn a_branch_outlasts_a_kill_and_an_export() {
    let project = Project::new();
    let agent =
        steps(&[&format!("{SIDE_BRANCH}; echo waiting; sleep 100"), "git merge -q side; DONE"]);
    project.spawn_agent(&agent, &[]).after("│ waiting").signal("KILL").finish();
    project.ralphbox(&["export", "-o", "../record.tgz"]).exits(0);
    project.ralphbox(&["clean", "--force"]).exits(0);
    project.ralphbox(&["resume", "../record.tgz"]).exits(0);
    assert_eq!(project.landed("side.txt"), "new");
}

const WORK_IN_TMP: &str = "git worktree add -q --detach /tmp/w; (cd /tmp/w; echo one >committed; git add .; git commit -qm w; echo two >edited)";

#[test]
fn edits_in_a_worktree_below_tmp_outlast_a_kill() {
    let project = Project::new();
    let agent = steps(&[
        &format!("{WORK_IN_TMP}; echo waiting; sleep 100"),
        "cp /tmp/w/committed /tmp/w/edited .; DONE",
    ]);
    project.spawn_agent(&agent, &[]).after("│ waiting").signal("KILL").finish();
    wait_until("the containers to end", Duration::from_secs(60), || {
        docker(&["ps", "-q", "--filter", &label_of(&project)]).is_empty()
    });
    project.ralphbox(&["resume"]).exits(0).never_says("ended suddenly");
    assert_eq!([project.landed("committed"), project.landed("edited")], ["one", "two"]);
}

#[test]
fn a_worktree_that_ends_with_its_container_keeps_its_commits_and_earlier_edits_and_both_are_told() {
    let project = Project::new();
    let agent = steps(&[
        WORK_IN_TMP,
        "(cd /tmp/w; touch later; git add later; git commit -qm later); echo waiting; sleep 100",
        "cp /tmp/w/committed /tmp/w/later .; git show $(git branch --list 'worktree-*'):edited >edited; DONE",
    ]);
    let running = project.spawn_agent(&agent, &[]).after("│ waiting").signal("STOP");
    let containers = docker(&["ps", "-q", "--filter", &label_of(&project)]);
    // It fails for one that has ended meanwhile, and still kills the others.
    Command::new("docker").arg("kill").args(containers.lines()).output().unwrap();
    running.signal("KILL").finish();
    project.ralphbox(&["resume"]).exits(0).says("uncommitted edits of that iteration in /tmp/w");
    assert_has(&project.log("3-prompt.md"), "not committed are gone from /tmp/w");
    assert_eq!(
        ["committed", "later", "edited"].map(|file| project.landed(file)),
        ["one", "", "two"]
    );
}

#[test]
fn the_commits_that_a_rebase_under_way_has_not_reached_are_named_and_kept() {
    let project = Project::new();
    let commits =
        "for name in first second; do echo $name >$name; git add .; git commit -qm $name; done";
    let stop = "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -i HEAD~2";
    let agent = steps(&[&format!("{commits}; {stop}; DONE"), "DONE"]);
    project.agent(&agent, &[]).exits(0).says("lacks the agent's work in the branch `main-");
    assert_has(&project.log("2-prompt.md"), "lack the changes in the branch `main-");
    fetch(&project);
    assert_has(&project.git("log --remotes --format=%s"), "second");
}

#[test]
fn branches_too_large_to_save_are_told_to_the_agent_and_the_user() {
    let project = Project::new();
    let policy =
        project.write("../policy.toml", "extends = 'standard'\n[guards]\nmax-diff-size = '10k'\n");
    let large = SIDE_BRANCH.replace("echo new", "head -c 50000 /dev/urandom");
    let agent = steps(&[&format!("{large}; DONE"), "DONE"]);
    project.agent(&agent, &["--policy", policy.to_str().unwrap()]).exits(0).says("are not saved");
    assert_has(&project.log("2-prompt.md"), "could not be saved");
}

#[test]
fn ignored_source_is_told_to_the_agent_and_the_user_and_build_output_is_not() {
    let project = Project::new();
    project.commit(&[(".gitignore", "lib/\ndist/\nmade*\n*_pb2.py\n"), ("src/main.ts", "")]);
    let write = "mkdir -p src/lib dist; touch src/lib/util.ts dist/main.js src/a_pb2.py; DONE";
    let ran = project.agent(&steps(&[write]), &["--setup", "touch made.py"]).exits(0);
    assert_eq!(ran.json()["iterations"], 2);
    ran.says("the result lacks the agent's work in the ignored src/lib/util.ts\n");
    assert_has(&project.log("2-prompt.md"), "add them to git: src/lib/util.ts. ");

    let mend = format!("sed -i s,^lib,/lib, .gitignore; {DONE}");
    project
        .agent(&steps(&[write, &mend]), &["--setup", "touch made.py"])
        .exits(0)
        .never_says("the result lacks");
    assert_eq!(project.landed("src/lib/util.ts"), "");
}
