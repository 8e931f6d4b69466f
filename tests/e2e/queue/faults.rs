//! Kills and failing services.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::services::{Api, Fault, Service};
use super::team::Team;
use crate::support::{assert_has, wait_until};

/// Restarts the queue until it gets through, and kills it each time right after its first write.
fn kill_after_each_write(team: &Team, source: &str, between: impl Fn()) -> usize {
    let victim = Arc::new(AtomicU32::new(0));
    let killer = || {
        let victim = victim.clone();
        let kill = move || {
            wait_until("its id", Duration::from_secs(5), || victim.load(Ordering::SeqCst) != 0);
            let id = rustix::process::Pid::from_raw(victim.swap(0, Ordering::SeqCst) as i32);
            rustix::process::kill_process(id.unwrap(), rustix::process::Signal::KILL).unwrap();
        };
        Some(Box::new(kill) as Box<dyn FnMut() + Send>)
    };
    team.clickup.weather(|weather| weather.after_write = killer());
    team.github.weather(|weather| weather.after_write = killer());
    for kills in 0..20 {
        let running = team.spawn(source, &["--once"]);
        victim.store(running.child.id(), Ordering::SeqCst);
        let ran = running.finish();
        if ran.code.is_some() {
            ran.exits(0);
            return kills;
        }
        between();
    }
    panic!("it never got through")
}

#[test]
fn a_kill_after_any_write_loses_nothing_and_doubles_nothing() {
    let team = Team::new();
    team.task("a1", "date +%N >work");
    assert_eq!(kill_after_each_write(&team, "clickup", || ()), 5);
    assert_eq!((team.status("a1"), team.said("a1").len()), ("in review".into(), 2));
    assert_eq!((team.pulls().len(), team.project.run_folders().len()), (1, 1));
    assert_eq!(team.history("a1")["status"], "in-review");
}

#[test]
fn nor_does_it_when_the_state_is_lost_with_each_kill() {
    let team = Team::new();
    team.github.with(|github| {
        github.open_issue("stranger", "Do it", "RUN date +%N >work");
        github.label(1, "maintainer", "ralphbox");
    });
    assert_eq!(kill_after_each_write(&team, "github", || team.lose_state()), 9);
    let (labels, said) = team.github.with(|github| (github.labels_of(1), github.said(1)));
    assert_eq!((labels, said.len()), (vec!["ralphbox: in review".to_owned()], 2));
    assert_eq!(
        (team.pulls().len(), team.remote("rev-list --count main..ralphbox/issue-1-do-it")),
        (1, "1".into())
    );
}

/// Every few requests one fails, in each way by turns. Writes fail more often than reads.
fn storm(service: &Service<impl Api>) {
    let (mut reads, mut writes) = (0, 0);
    let fault = move |call: &super::services::Call| {
        let kinds = [Fault::LostReply, Fault::Error, Fault::Empty, Fault::Cut, Fault::RateLimit];
        let (count, every) = if call.method == "GET" { (&mut reads, 19) } else { (&mut writes, 2) };
        *count += 1;
        (*count % every == 0).then(|| kinds[(*count / every - 1) % kinds.len()])
    };
    service.weather(|weather| weather.fault = Some(Box::new(fault)));
}

fn through_a_storm(tasks: usize, kills: usize) {
    let team = Team::new();
    let ids: Vec<String> = (0..tasks).map(|number| format!("t{number}")).collect();
    ids.iter().for_each(|id| team.task(id, &format!("sleep 0.5; echo {id} >{id}.txt")));
    storm(&team.clickup);
    storm(&team.github);
    let flags = ["--once", "--jobs", "4"];
    for kill in 1..=kills {
        let mut running = team.spawn("clickup", &flags);
        let due = (kill * tasks / (kills + 2)).max(kill);
        let is_due = || team.pulls().len() >= due || running.child.try_wait().unwrap().is_some();
        wait_until("more pull requests", Duration::from_secs(300), is_due);
        assert_eq!(running.after("").signal("KILL").finish().code, None);
    }
    team.spawn("clickup", &flags).finish().exits(0);

    let pulls = team.pulls();
    assert_eq!(pulls.len(), tasks);
    for id in &ids {
        let branch = format!("clickup/CU-{id}-do-{id}");
        let pull = pulls.iter().find(|pull| pull["head"]["ref"] == branch).unwrap();
        assert_eq!((team.status(id), team.said(id).len()), ("in review".into(), 2), "{id}");
        assert_has(&team.last_said(id), &format!("{}\n", pull["html_url"].as_str().unwrap()));
        assert_eq!(pull["body"].as_str().unwrap().matches("### Round").count(), 1);
        assert_eq!(team.remote(&format!("diff --name-only main {branch}")), format!("{id}.txt"));
    }
    let count = |weather: &mut super::services::Weather| (weather.faults, weather.too_early);
    for (faults, too_early) in [team.clickup.weather(count), team.github.weather(count)] {
        // A new process cannot know of a limit that the last one met.
        assert!(
            faults >= tasks / 2 && too_early <= kills,
            "{faults} faults, {too_early} too early"
        );
    }
    assert_eq!(team.project.branches(), "main");
}

#[test]
fn a_few_tasks_get_through_api_faults_and_a_kill() {
    through_a_storm(5, 1);
}

#[test]
#[ignore = "takes four minutes"]
fn fifty_tasks_get_through_api_faults_and_three_kills_as_fifty_pull_requests() {
    through_a_storm(50, 3);
}

#[test]
fn a_refused_push_blocks_its_task_and_keeps_the_work() {
    let mut team = Team::new();
    team.set("POLL_INTERVAL_MS", "100");
    team.task("a1", "touch work");
    team.project.sh("cd ../team/app.git/hooks; printf '#!/bin/sh\\necho No entry; exit 1' >update; chmod +x update");
    team.once("clickup", &[]).refuses(1, "No entry");
    assert_eq!(team.status("a1"), "blocked");
    assert_has(&team.last_said("a1"), "No entry");
    assert_eq!((team.project.run_folders().len(), team.project.landed("work")), (1, String::new()));
}
