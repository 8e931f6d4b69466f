//! Repositories as they are. Each works, or is refused with the reason before any spend.

use serde_json::Value;

use crate::support::{DONE, Project, Ran, steps};

/// Runs an agent in `folder`, which `prepare` makes, and checks that its one edit lands and applies.
fn works(prepare: &str, folder: &str) -> (Project, Ran) {
    let mut project = Project::new();
    project.sh(prepare);
    project.top = project.top.join(folder);
    let agent = format!("git status --porcelain | grep . || echo new >new.txt; {DONE}");
    let ran = project
        .agent(
            &agent,
            &[
                "--check",
                "test -e new.txt && git diff --quiet HEAD",
                "--branch",
                "result",
                "--prompt",
                "Work.",
                "--max-iterations",
                "1",
            ],
        )
        .exits(0);
    assert_eq!(project.git("diff --relative --name-status result~ result"), "A\tnew.txt");
    project.git("fsck");
    project.ralphbox(&["apply"]).exits(0);
    assert_eq!(project.read("new.txt"), "new\n");
    (project, ran)
}

#[test]
fn a_linked_worktree_with_a_detached_head() {
    works("git worktree add -q --detach ../linked", "../linked");
}

#[test]
fn a_folder_of_a_monorepo() {
    works(
        "mkdir -p 'apps/my app'; touch 'apps/my app/x'; git add .; git commit -qm app",
        "apps/my app",
    );
}

#[test]
fn a_shallow_clone() {
    let (project, _) = works(
        "git commit -q --allow-empty -m more; git clone -q --depth 1 file://$PWD ../shallow",
        "../shallow",
    );
    assert_eq!(project.git("rev-list --count result"), "2");
}

#[test]
fn a_partial_clone_needs_no_server() {
    let clone = "git config uploadpack.allowFilter true; git clone -q --filter=blob:none file://$PWD ../partial";
    works(
        &format!(
            "echo two >a.txt; git commit -qam two; {clone}; git -C ../partial remote set-url origin /nowhere"
        ),
        "../partial",
    );
}

#[test]
fn a_sparse_checkout_keeps_what_it_hides() {
    let prepare = "mkdir far; echo far >far/x; git add .; git commit -qm far; git sparse-checkout set --sparse-index near";
    let (mut project, _) = works(prepare, "");
    assert_eq!(project.git("show result:far/x"), "far");
    project.agent(&format!("rm far/x; {DONE}"), &[]).exits(0);
    project.ralphbox(&["apply"]).refuses(1, "your sparse checkout lacks far/x");

    project.sh("git config uploadpack.allowFilter true; git clone -q --sparse --filter=blob:none file://$PWD ../both");
    project.top = project.top.join("../both");
    project.agent(DONE, &[]).refuses(2, "this partial clone lacks some files");
}

#[test]
fn no_commits_yet_and_no_identity() {
    let (project, _) = works("git init -q ../fresh; touch ../fresh/spec", "../fresh");
    assert_eq!(project.git("log --format=%an result"), "ralphbox\nralphbox");
}

#[test]
fn sha_256() {
    works(
        "git init -q --object-format=sha256 ../new; cd ../new; touch x; git add x; git -c user.name=a -c user.email=a@b commit -qm x",
        "../new",
    );
}

#[test]
fn a_signing_setting_asks_for_no_key_and_the_summary_says_so() {
    works("git config commit.gpgSign true; git config gpg.program false", "")
        .1
        .says("commits are not signed");
}

#[test]
fn tracked_files_that_are_ignored_and_global_excludes() {
    let project = Project::new();
    project.sh("mkdir -p cache ../.config/git; echo '*.swp' >../.config/git/ignore; echo one >cache/kept; git add -f cache; git commit -qm kept; touch a.swp");
    let agent = format!(
        "test ! -e a.swp && echo two >cache/kept; touch cache/new b.swp; git add -f b.swp; {DONE}"
    );
    project
        .agent(&agent, &["--branch", "result"])
        .exits(0)
        .says("b.swp: the agent added it to git, but it is ignored");
    assert_eq!(project.git("diff --name-only main result"), "cache/kept");
}

#[test]
fn autocrlf_makes_no_diff_and_apply_writes_the_users_line_ends() {
    let project = Project::new();
    project.sh("git config core.autocrlf true; rm a.txt PROMPT.md; git checkout -q .");
    project
        .agent(&format!("echo two >>a.txt; {DONE}"), &["--branch", "result", "--apply"])
        .exits(0);
    assert_eq!(
        (project.git("diff --numstat main result"), project.read("a.txt")),
        ("1\t0\ta.txt".into(), "one\r\ntwo\r\n".into())
    );
}

#[test]
fn eol_attributes_hold_in_the_sandbox_and_in_what_lands() {
    let project = Project::new();
    project.commit(&[
        (".gitattributes", "*.bat eol=crlf\n*.txt text\n"),
        ("kept.bat", "a\r\n"),
        ("edited.bat", "a\r\n"),
    ]);
    let agent = format!(
        r"printf 'b\r\n' >>edited.bat; printf 'c\n' >new.bat; printf 'd\r\n' >new.txt; touch kept.bat; {DONE}"
    );
    let check = r#"test "$(cat kept.bat edited.bat new.bat new.txt)" = "$(printf 'a\r\na\r\nb\r\nc\r\nd')" && git diff --quiet HEAD"#;
    project
        .agent(&agent, &["--check", check, "--branch", "result", "--max-iterations", "1"])
        .exits(0);
    assert_eq!(
        project.git("diff --numstat main result"),
        "1\t0\tedited.bat\n1\t0\tnew.bat\n1\t0\tnew.txt"
    );
    assert!(!project.git("show result:edited.bat result:new.txt").contains('\r'));
}

#[test]
fn a_submodules_files_are_there_show_no_diff_and_cannot_be_changed() {
    let project = Project::new();
    project.sh("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library vendor/library; git commit -qm library");
    let agent = steps(&[
        "echo changed >vendor/library/a.txt; DONE",
        "cp vendor/library/a.txt copy; touch vendor/library/built.o; DONE",
    ]);
    let ran = project
        .agent(&agent, &["--check", "grep one vendor/library/a.txt", "--branch", "result"])
        .exits(0);
    ran.says("Refused vendor/library/a.txt: it is part of a submodule");
    assert_eq!(
        (project.git("diff --name-only main result"), project.git("show result:copy")),
        ("copy".into(), "one".into())
    );
}

#[test]
fn an_lfs_files_contents_are_there_without_git_lfs_and_show_no_diff() {
    let (project, id) = (Project::new(), ralphbox::text::secrets::digest(b"contents\n"));
    project.write(format!(".git/lfs/objects/{}/{}/{id}", &id[..2], &id[2..4]), "contents\n");
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{id}\nsize 9\n");
    project.commit(&[(".gitattributes", "*.bin filter=lfs -text\n"), ("data.bin", &pointer)]);
    let agent = format!("git diff --quiet && cp data.bin new.bin; touch data.bin; {DONE}");
    project.agent(&agent, &["--check", "cmp data.bin new.bin", "--branch", "result"]).exits(0);
    assert_eq!(
        (project.git("diff --name-only main result"), project.git("show result:new.bin") + "\n"),
        ("new.bin".into(), pointer)
    );
}

#[test]
fn odd_names_in_the_checkout_and_recent_tags_arrive() {
    let project = Project::new();
    project.sh(r#"git tag -a v1 -m v1; echo x >"$(printf 'a b\n\377')"; git add .; git commit -qm odd; echo y >"$(printf 'new\n\376')""#);
    let agent = format!(
        r#"rm "$(printf 'a b\n\377')" "$(printf 'new\n\376')" && echo '[broken' >~/.gitconfig; {DONE}"#
    );
    project
        .agent(
            &steps(&[&agent.replace(DONE, "true"), DONE]),
            &["--check", "git describe | grep ^v1-", "--apply"],
        )
        .exits(0);
    assert_eq!(project.sh("ls | wc -l"), "2");
}

#[test]
fn a_plain_folder_gains_nothing_until_apply() {
    let project = Project::without_repository();
    project.write("PROMPT.md", "Work.");
    project.write("a.txt", "one\n");
    let before = project.files();
    let result = project
        .agent(&format!("echo two >>a.txt; {DONE}"), &["--no-git"])
        .exits(0)
        .says("for `apply` to bring in")
        .json();
    assert_eq!((&result["branch"], &result["checked"]), (&Value::Null, &Value::Bool(true)));
    assert!(before == project.files());
    project.ralphbox(&["clean"]).exits(0).says("Kept");
    project.ralphbox(&["apply"]).exits(0);
    assert_eq!((project.read("a.txt"), project.files().len()), ("one\ntwo\n".into(), 2));
}
