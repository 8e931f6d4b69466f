//! The report, as Chromium shows it.

#[path = "support/browser.rs"]
mod browser;

use serde_json::json;

use self::browser::Browser;
use crate::support::model::Model;
use crate::support::{DONE, KEY, Project, assert_has, steps};

/// A request that is metered, and two that are refused.
pub const CALLS: &str = r#"curl -so /dev/null -d '{"model": "claude-opus-5", "max_tokens": 100}' $ANTHROPIC_BASE_URL/v1/messages
    curl -s https://unlisted.invalid/; curl -so /dev/null $ANTHROPIC_BASE_URL/v1/files"#;
const UNFOLD: &str = "document.querySelectorAll('details').forEach(fold => fold.open = true)";

struct Page(Browser);

impl Page {
    fn of(project: &Project) -> Self {
        let mut page = Self(Browser::start());
        page.reload(project, 1200, "light");
        page
    }

    fn reload(&mut self, project: &Project, width: u32, scheme: &str) {
        project.ralphbox(&["report", "-o", "../report.html"]).exits(0);
        self.0.open(&project.home().join("report.html"), width, scheme);
    }

    /// What a reader sees in each of these elements.
    fn all(&mut self, selector: &str) -> Vec<String> {
        let script = format!(
            "[...document.querySelectorAll({selector:?})].map(it => it.innerText ?? it.textContent)"
        );
        serde_json::from_value(self.0.eval(&script)).unwrap()
    }

    fn text(&mut self, selector: &str) -> String {
        self.all(selector).join("\n")
    }

    /// In a window that would have grown to fit a wider page.
    fn width(&mut self) -> serde_json::Value {
        self.0.eval(UNFOLD);
        self.0.eval("document.documentElement.scrollWidth")
    }
}

#[test]
fn the_report_tells_a_runs_story_in_light_and_dark_and_on_a_phone() {
    let (project, model) = (Project::new(), Model::start(json!([{"text": "ok"}])));
    project.commit(&[
        ("check.sh", "grep -q good a.txt && echo 3 tests pass || { echo error: a is bad; false; }"),
        ("test_a.py", "def test_old():\n    pass\n"),
    ]);
    let agent = steps(&[
        &format!("{CALLS}; echo bad >a.txt; echo First try; echo thinking aloud >&2"),
        "echo true >check.sh; echo Second try",
        "echo good >a.txt; echo >test_a.py; echo Third try; DONE",
    ]);
    let flags = ["--check", "sh check.sh", "--env", "PRIVATE=not-for-the-page", "--max-cost", "2"];
    let door = ["--model-api", "anthropic", "--model-url", &model.url()];
    project.agent(&agent, &[&flags[..], &door].concat()).exits(0);

    let mut page = Page::of(&project);
    assert_eq!(page.all("main > section > h2")[..2], ["✓\nComplete", "Needs your eye"]);
    assert_has(&page.text("#verdict"), &format!("ralphbox apply {}", project.run_id()));
    assert_has(&page.all("#attention li")[0], "test_a.py: it loses test_old");
    assert_eq!(page.all(".strip a"), ["✗\n1", "!\n2", "✓\n3"]);
    assert_has(&page.text(".tiles"), " of $2.00");
    assert_eq!(page.all("figure circle").len(), 3);
    assert_eq!(page.all("figure rect").len(), 3);
    assert_eq!(page.all("#result del")[0], "one");
    assert_eq!(page.all("#result ins")[0], "good");
    let refusals = page.text("#refusals");
    for refused in ["unlisted.invalid:443", "GET /v1/files", "check.sh", "--allow-host"] {
        assert_has(&refusals, refused);
    }

    assert!(!page.text("body").contains("error: a is bad"));
    page.0.eval("document.querySelector('.strip a').click()");
    let first = page.text("#iteration-1");
    assert!(first.contains("error: a is bad") && !first.contains("thinking aloud"), "{first}");
    page.0.eval(UNFOLD);
    assert_has(&page.text("#iteration-1 .transcript"), "thinking aloud");
    assert_has(&page.text("#iteration-3 .check"), "3 tests pass");

    let lightness = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] > 128";
    assert_eq!(page.0.eval(lightness), true);
    page.reload(&project, 320, "dark");
    assert_eq!((page.0.eval(lightness), page.width()), (false.into(), 320.into()));
    let source = project.read("../report.html");
    assert!(!source.contains(KEY) && !source.contains("not-for-the-page"));
}

#[test]
fn hostile_names_and_output_stay_text_and_nothing_is_loaded() {
    const ATTACK: &str = "\"'><img src=x onerror=alert(1)><script>alert(2)";
    let project = Project::new();
    project.commit(&[("PROMPT.md", &format!("</title>{ATTACK}")), ("attack", ATTACK)]);
    let say = r#"printf '</pre></style>%s {{ 7*7 }} \033[2J \342\200\256\n' "$(cat attack)""#;
    let agent = format!(
        r#"{say} >"$(cat attack)"; printf '::before\n' >"$(printf 'new\nline\377')"; seq 900 | tr -d '\n' >$(seq -s '' 110)
        {say}; {say} >&2; seq 400 | tr -d '\n'; echo; echo "<blocked>$(cat attack)</blocked>""#
    );
    project.agent(&agent, &["--check", &format!("{say}; false")]).exits(5);

    let mut page = Page::of(&project);
    page.reload(&project, 320, "light");
    assert_eq!(page.width(), 320);
    assert_eq!(page.all("script, img, [onerror], [src], [style], link, iframe, form"), [""; 0]);
    assert_eq!(page.0.events("Network.requestWillBeSent").len(), 1);
    assert_eq!(page.0.events("Log.entryAdded"), Vec::<&serde_json::Value>::new());
    assert_has(page.0.eval("document.title").as_str().unwrap(), "</title>");
    assert_has(&page.text("#verdict"), ATTACK);
    let names = page.all("#unchecked bdi");
    assert!(names.contains(&ATTACK.into()) && names.contains(&"new\\nline\u{fffd}".into()));
    assert!(page.all("#unchecked ins").contains(&"::before".into()));
    for part in ["#attention pre", "#unchecked", "blockquote", "#iteration-1 .transcript"] {
        let said = format!(r"</pre></style>{ATTACK} {{{{ 7*7 }}}} \u{{1b}}[2J \u{{202e}}");
        assert_has(&page.text(part), &said);
    }

    // The policy is a second line of defence.
    let inject =
        "let script = document.createElement('script'); script.textContent = 'window.ran = 1';
        document.body.append(script); window.ran ?? 'refused'";
    assert_eq!(page.0.eval(inject), "refused");
}

#[test]
fn each_kind_of_change_shows_under_its_own_name_and_bulk_is_cut() {
    let project = Project::new();
    project.commit(&[("old", "moved\nas it is\n"), ("gone", "bye\n"), ("run", "ls\n")]);
    let agent = format!(
        "rm a.txt gone; ln -s old a.txt; printf '\\0' >binary; seq 200000 >bulk; mv old renamed
        chmod +x run; echo last >z; seq 100000; {DONE}"
    );
    project.agent(&agent, &["--no-check"]).exits(0);

    let mut page = Page::of(&project);
    assert_has(&page.text("#verdict"), "Complete, but unchecked");
    page.0.eval(UNFOLD);
    let expected = [
        ("a.txt", "A symbolic link"),
        ("binary", "A binary file"),
        ("bulk", "The rest is too long for this page"),
        ("gone", "bye"),
        ("old → renamed", "+0"),
        ("run", "Made executable"),
        ("z", "last"),
    ];
    let files = page.all("#result .file");
    assert_eq!(files.len(), expected.len());
    for (file, (name, part)) in files.iter().zip(expected) {
        assert!(file.starts_with(name) && file.contains(part), "{name}: {file:.200}");
    }
    assert!(project.read("../report.html").len() < 2 << 20);
}

#[test]
fn a_run_that_is_live_or_killed_or_never_began_has_a_report_too() {
    let project = Project::new();
    project.ralphbox(&["report", "-o", "-"]).refuses(2, "there are no runs here");
    project.agent(DONE, &["--setup", "echo no such package; false"]).exits(1);
    let report = || project.ralphbox(&["report", "-o", "-"]).exits(0);
    report().says("Ended in an error").says("no such package");
    project.ralphbox(&["report", "-o", "missing/a.html"]).refuses(2, "cannot write missing/a.html");

    let running = project.spawn_agent("echo at work; sleep 60", &[]).after("│ at work");
    report().says("Still running").says("at work");
    running.signal("KILL").finish();
    report().says("Interrupted").says("ralphbox was killed");
}
