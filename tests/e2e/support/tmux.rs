//! A real terminal.

use std::time::{Duration, Instant};

use super::Project;

/// 80 by 24. After the command it says whether the terminal is as it was.
pub struct Tmux<'a> {
    project: &'a Project,
    /// Its own, since a server that was killed still takes connections for a moment.
    socket: String,
}

impl<'a> Tmux<'a> {
    /// `arguments` are ralphbox's, as shell text.
    pub fn start(project: &'a Project, arguments: &str) -> Self {
        Self::run(project, &format!("{} {arguments}", env!("CARGO_BIN_EXE_ralphbox")))
    }

    pub fn run(project: &'a Project, command: &str) -> Self {
        let script = format!(
            "echo before; stty -g >../modes; sh -c 'echo $$ >../pid; exec \"$@\"' - {command}
            echo left with $?; stty -g | cmp - ../modes && echo restored; sleep 120"
        );
        project.write("../session", script);
        let tmux = Self { project, socket: format!("../tmux-{:x}", fastrand::u32(..)) };
        tmux.ask("new-session -d -x 80 -y 24 'sh ../session'");
        tmux
    }

    pub fn ask(&self, command: &str) -> String {
        self.project.sh(&format!(
            "LANG=C.UTF-8 SHELL=/bin/sh tmux -f /dev/null -u -S {} {command}",
            self.socket
        ))
    }

    pub fn press(&self, keys: &str) -> &Self {
        self.ask(&format!("send-keys {keys}"));
        self
    }

    /// Waits for a screen that has all of these, and returns it.
    #[track_caller]
    pub fn shows(&self, parts: &[&str]) -> String {
        let start = Instant::now();
        loop {
            let screen = self.ask("capture-pane -p");
            let Some(part) = parts.iter().find(|part| !screen.contains(**part)) else {
                return screen;
            };
            assert!(start.elapsed() < Duration::from_secs(90), "no `{part}` in:\n{screen}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    #[track_caller]
    pub fn exits(&self, code: i32) {
        self.shows(&[&format!("left with {code}\nrestored")]);
        assert_eq!(self.ask("display -p '#{alternate_on} #{cursor_flag}'"), "0 1");
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        let _ = self.project.command("tmux").args(["-S", &self.socket, "kill-server"]).output();
    }
}
