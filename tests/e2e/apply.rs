//! `apply` changes everything or nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::support::{DONE, Project, Ran, Running, steps};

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
    let ran = Running::start(project.command("sh").args(["-c", &limited])).finish();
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

const BINARY: &str = env!("CARGO_BIN_EXE_ralphbox");
const AS_IT_IS: &str = r#"exec "$@""#;
/// Runs ralphbox with `sub` as a mount of its own, which no other process sees.
const WITH_MOUNT: &str = r#"exec unshare -Urm sh -ec 'mount --bind sub sub; exec "$@"' - "$@""#;

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// A run that edits, adds, removes and moves files, in `sub` and in `other`, over the user's edits.
/// Returns the checkout's files before and after `apply`.
fn run_across_folders(project: &Project) -> (Files, Files) {
    let lines = |name: &str| String::from_iter((0..10).map(|line| format!("{name} {line}\n")));
    project.commit(&[
        ("other/edited", &lines("one")),
        ("sub/edited", &lines("two")),
        ("sub/moved", &lines("three")),
    ]);
    let work = "echo new | tee -a other/edited sub/edited; mkdir other/new; mv sub/moved other/new; \
                ln -s edited sub/link";
    project.agent(&format!("{work}; {DONE}"), &[]).exits(0);
    project.sh("sed -i 1s/.*/mine/ other/edited sub/edited sub/moved; cp -a other sub ..");
    let before = project.files();
    project.sh(work);
    let after = project.files();
    undo(project);
    (before, after)
}

fn undo(project: &Project) {
    project.sh("rm -r other sub; cp -a ../other ../sub .");
}

/// Runs a script that has `command` as its arguments.
fn through(project: &Project, script: &str, command: &[&str]) -> Ran {
    Running::start(project.command("sh").args(["-ec", script, "-"]).args(command)).finish()
}

/// Has `fault` strike at each write of ralphbox in turn, and calls `then` after each such command.
fn at_each_write(project: &Project, script: &str, args: &[&str], fault: &str, then: impl Fn(Ran)) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/support/disk.c");
    project.sh(&format!("cc -shared -fPIC -o ../disk.so '{source}' -ldl"));
    let home = project.home().display();
    let (library, count) =
        (format!("LD_PRELOAD={home}/disk.so"), format!("DISK_COUNT={home}/count"));
    for write in 1.. {
        project.write("../count", "");
        let fault = format!("DISK_FAULT={write}:{fault}");
        let ran =
            through(project, script, &[&["env", &library, &count, &fault, BINARY], args].concat());
        if project.read("../count").len() < write {
            assert!(write > 3, "the writes were not seen");
            ran.exits(0);
            return;
        }
        then(ran);
    }
}

#[test]
fn files_on_another_mount_or_below_a_read_only_top_are_applied() {
    let project = Project::new();
    let (before, after) = run_across_folders(&project);
    // In a user namespace of its own, root too is bound by permissions.
    let read_only = |folders: &str| {
        let script =
            format!(r#"chmod a-w {folders}; trap 'chmod u+w {folders}' EXIT; unshare -U "$@""#);
        through(&project, &script, &[BINARY, "apply"])
    };
    read_only(". sub").refuses(1, "nothing was applied");
    assert!(project.files() == before);
    read_only(".").exits(0);
    assert!(project.files() == after);
    undo(&project);
    through(&project, WITH_MOUNT, &[BINARY, "apply"]).exits(0);
    assert!(project.files() == after);
}

#[test]
fn a_full_disk_at_any_write_changes_every_file_or_none() {
    let project = Project::new();
    let (before, after) = run_across_folders(&project);
    at_each_write(&project, WITH_MOUNT, &["apply"], "full", |ran| {
        let files = project.files();
        assert!(files == after || files == before && ran.code == Some(1), "{}", ran.stderr);
        through(&project, WITH_MOUNT, &[BINARY, "apply"]).exits(0);
        assert!(project.files() == after, "{}", ran.stderr);
        undo(&project);
    });
}

#[test]
fn after_a_kill_at_any_write_a_second_apply_finishes_with_the_users_edits() {
    let project = Project::new();
    let (_, after) = run_across_folders(&project);
    at_each_write(&project, WITH_MOUNT, &["apply"], "kill", |ran| {
        assert_eq!(ran.code, None, "{}", ran.stderr);
        through(&project, WITH_MOUNT, &[BINARY, "apply"]).exits(0);
        assert!(project.files() == after, "{}", project.git("status --short --ignored"));
        undo(&project);
    });
}

#[test]
fn a_full_disk_leaves_no_part_of_a_starter_file_a_report_or_an_approval() {
    let project = Project::new();
    project.agent(DONE, &[]).exits(0);
    project.ralphbox(&["report", "-o", "report"]).exits(0);
    let before = project.files();
    at_each_write(&project, AS_IT_IS, &["report", "-o", "report"], "full", |ran| {
        assert_ne!(ran.code, Some(0));
        assert!(project.files() == before);
    });

    let init = ["init", "--template", "plan"];
    project.ralphbox(&init).exits(0);
    let whole = project.files();
    project.git("clean -fd --exclude report");
    at_each_write(&project, AS_IT_IS, &init, "full", |_| {
        assert!(project.files().iter().all(|(path, bytes)| whole.get(path) == Some(bytes)));
        project.git("clean -fd --exclude report");
    });

    project.write("ralphbox.toml", "max-cost = 500");
    at_each_write(&project, AS_IT_IS, &["trust", "--yes"], "full", |ran| {
        ran.exits(1);
        project.agent(DONE, &["--dry-run"]).refuses(2, "is not trusted");
    });
}
