//! `apply` changes everything or nothing.

use crate::support::{DONE, Project, steps};

#[test]
fn it_merges_with_a_checkout_that_has_moved_on_and_is_dirty() {
    let project = Project::new();
    let lines: String = (1..10).map(|number| format!("this is line {number}\n")).collect();
    project.commit(&[("n.txt", &lines)]);
    project.write("draft.txt", "draft\n");
    project.agent(&format!("sed -i s/1/one/ n.txt; echo more >>draft.txt; rm a.txt; echo x >tool; chmod +x tool; {DONE}"), &[]).exits(0);
    project.sh("git mv n.txt moved.txt; git commit -qm move; sed -i s/5/five/ moved.txt; git add moved.txt; sed -i s/9/nine/ moved.txt");
    let index = project.git("ls-files --stage");

    project.ralphbox(&["apply"]).exits(0).says("Applied");
    assert_eq!(
        project.read("moved.txt"),
        lines.replace('1', "one").replace('5', "five").replace('9', "nine")
    );
    assert_eq!(project.read("draft.txt"), "draft\nmore\n");
    project.sh("test -x tool -a -O tool -a ! -e a.txt");
    assert_eq!(project.git("ls-files --stage"), index);
    project.ralphbox(&["apply"]).exits(0).says("already has the result");
}

#[test]
fn a_conflict_or_an_ignored_file_in_the_way_changes_nothing() {
    let project = Project::new();
    project
        .agent(&format!("echo theirs >a.txt; echo new >b.txt; mkdir d; echo new >d/e; {DONE}"), &[])
        .exits(0);
    for (script, cause) in [
        ("echo mine >a.txt", "both changed a.txt"),
        ("git checkout a.txt; echo mine >b.txt", "both changed b.txt"),
        ("echo b.txt >.git/info/exclude", "overwrite your ignored or untracked b.txt"),
        ("rm b.txt; ln -s .. d", "overwrite your ignored or untracked d"),
    ] {
        project.sh(script);
        let before = project.files();
        project.ralphbox(&["apply"]).refuses(1, cause);
        assert!(before == project.files(), "{script}");
    }
}

#[test]
fn partial_takes_only_the_passing_iterations_of_an_unfinished_run() {
    let project = Project::new();
    let ran = project.agent(
        &steps(&["echo good >a.txt", "echo bad >a.txt"]),
        &["--check", "! grep bad a.txt", "--max-iterations", "2"],
    );
    let run = project.run_id();
    ran.exits(3)
        .says(&format!("ralphbox resume {run} --max-iterations 4"))
        .says(&format!("ralphbox apply {run} --partial"));
    project.ralphbox(&["diff"]).says("+good").never_says("+bad");
    project.ralphbox(&["diff", "--unchecked"]).says("-one\n+bad");
    project.ralphbox(&["diff", "--iteration", "2"]).says("-good\n+bad");
    project.ralphbox(&["diff", "--iteration", "3"]).refuses(2, "no iteration 3");

    project.ralphbox(&["apply"]).refuses(2, "is not complete");
    project.ralphbox(&["apply", "--partial", "--branch", "part"]).exits(0);
    assert_eq!(
        (project.git("show part:a.txt"), project.read("a.txt")),
        ("good".into(), "one\n".into())
    );
    project.ralphbox(&["apply", &run[..12], "--partial"]).exits(0);
    assert_eq!(project.read("a.txt"), "good\n");
}

#[test]
fn a_file_that_cannot_be_written_whole_leaves_every_file_as_it_was() {
    let project = Project::new();
    let lines = "line\n".repeat(10);
    project.commit(&[("a.txt", &lines), ("gone.txt", "x"), ("z.txt", &lines)]);
    let agent = format!("echo new >>a.txt; rm gone.txt; yes | head -c 1M >>z.txt; {DONE}");
    project.agent(&agent, &[]).exits(0);
    project.sh("sed -i '1s/line/mine/' a.txt z.txt");
    let before = project.files();

    // As on a full disk, a write fails halfway through a file.
    let limited =
        format!("trap '' XFSZ; ulimit -f 400; exec '{}' apply", env!("CARGO_BIN_EXE_ralphbox"));
    let ran = crate::support::Running::start(project.command("sh").args(["-c", &limited])).finish();
    ran.exits(1).says("nothing was applied");
    assert!(project.files() == before);

    project.ralphbox(&["apply"]).exits(0);
    assert_eq!(project.git("status --porcelain --ignored"), " M a.txt\n D gone.txt\n M z.txt");
    assert_eq!(project.read("a.txt"), lines.replacen("line", "mine", 1) + "new\n");
}

#[test]
fn an_edit_that_git_was_told_to_overlook_is_kept_and_removed_attributes_do_not_apply() {
    let project = Project::new();
    let lines = "line\n".repeat(10);
    project.commit(&[("a.txt", &lines), (".gitattributes", "*.bat eol=crlf\n")]);
    project.sh("git update-index --assume-unchanged a.txt; sed -i 1s/line/mine/ a.txt");
    let agent = format!("echo new >>a.txt; rm .gitattributes; echo x >run.bat; {DONE}");
    project.agent(&agent, &["--apply"]).exits(0);
    assert_eq!(project.read("a.txt"), lines.replacen("line", "mine", 1) + "new\n");
    assert_eq!(project.read("run.bat"), "x\n");
}

#[test]
fn a_report_or_a_record_replaces_only_an_earlier_one() {
    let project = Project::new();
    project.agent(DONE, &[]).exits(0);
    project.sh("ln -s PROMPT.md link; ln -s nowhere dangling");
    for (command, other) in [("report", "export"), ("export", "report")] {
        project.ralphbox(&[command, "-o", command]).exits(0);
        project.ralphbox(&[command, "-o", command]).exits(0);
        let before = project.files();
        for file in [command, "PROMPT.md", "link", "dangling"] {
            project.ralphbox(&[other, "-o", file]).refuses(2, "exists, and is not a");
        }
        assert!(project.files() == before);
    }
}

#[test]
fn the_apply_flag_applies_at_the_end() {
    let project = Project::new();
    project.agent(&format!("echo two >a.txt; {DONE}"), &["--apply"]).exits(0);
    assert_eq!(project.git("status --porcelain"), " M a.txt");
}
