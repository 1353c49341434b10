use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::output_of;

const START_LIMIT: Duration = Duration::from_secs(180);

/// Leaves a watcher on the pipe from this process, then becomes the program. A line on the pipe stops the program.
/// So does the pipe's end, which the kernel delivers however this process dies; then the folder goes too.
const WATCHED: &str = r#"
signal=$1 folder=$2
shift 2
exec 3<&0 </dev/null
(
    read -r keep <&3
    kill -s "$signal" $$
    for _ in $(seq 100); do kill -0 $$ && sleep 0.05; done
    [ "$keep" ] || rm -rf "$folder"
    kill -s KILL 0
) 2>/dev/null &
exec "$@" 3<&-
"#;

/// A background program that ends, with its children, when this value is dropped or this process dies.
pub struct Daemon {
    name: String,
    launcher: Command,
    running: Option<Child>,
    log: PathBuf,
    /// Where in the log the latest start is.
    log_start: usize,
    pub(crate) folder: TempDir,
}

impl Daemon {
    /// Starts the command's program with its arguments and environment, in a temporary folder.
    pub fn start(command: &Command) -> Self {
        Self::start_in(new_folder(), command, "KILL", None)
    }

    pub(crate) fn start_in(folder: TempDir, command: &Command, stop_signal: &str, user: Option<u32>) -> Self {
        let mut launcher = Command::new("/bin/sh");
        launcher.args(["-c", WATCHED, "sh", stop_signal]).arg(folder.path());
        launcher.arg(command.get_program()).args(command.get_args());
        launcher.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        launcher.current_dir(&folder).process_group(0).stdin(Stdio::piped());
        if let Some(user) = user {
            launcher.uid(user).gid(user);
        }
        let name = command.get_program().to_string_lossy().into_owned();
        let log = folder.path().join("output.log");
        let mut daemon = Self { name, launcher, running: None, log, log_start: 0, folder };
        daemon.restart();
        daemon
    }

    /// Stops the program without letting it tidy up, and waits until it is gone.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.running.take() {
            // This fails only if the whole process group is gone already.
            let _ = child.stdin.take().expect("a pipe to the watcher").write_all(b"keep\n");
            child.wait().expect("waiting for a child");
        }
    }

    /// Kills the program if it runs, and starts it again in the same folder.
    pub fn restart(&mut self) {
        self.kill();
        let log = File::options().append(true).create(true).open(&self.log).expect("opening a log");
        self.log_start = log.metadata().expect("measuring a log").len() as usize;
        self.launcher.stdout(log.try_clone().expect("sharing a log")).stderr(log);
        self.running = Some(self.launcher.spawn().expect("starting a shell"));
    }

    /// The program's process ID, or `None` once it has ended.
    pub fn pid(&mut self) -> Option<u32> {
        let child = self.running.as_mut()?;
        child.try_wait().expect("polling a child").is_none().then(|| child.id())
    }

    /// Sends the program a signal, such as `STOP` or `TERM`, unless it has ended.
    pub fn signal(&mut self, name: &str) {
        if let Some(pid) = self.pid() {
            output_of(Command::new("/bin/sh").args(["-c", r#"kill -s "$0" "$1""#, name, &pid.to_string()]));
        }
    }

    /// Asks the program to stop, and waits until it has.
    pub fn terminate(&mut self) {
        self.signal("TERM");
        let deadline = Instant::now() + START_LIMIT;
        while self.pid().is_some() {
            assert!(Instant::now() < deadline, "{} did not stop:\n{}", self.name, self.log());
            sleep(Duration::from_millis(10));
        }
    }

    /// All that the program has printed since it last started.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("reading a log")[self.log_start..]).into_owned()
    }

    /// Gives the log of all its starts a second name, which outlasts it. `path` must be among the temporary files.
    pub fn keep_log(&self, path: &Path) {
        fs::hard_link(&self.log, path).expect("linking a log");
    }

    /// Waits until the program has printed `text`. Panics with its log if it exits first, or takes minutes.
    pub fn await_output(&mut self, text: &str) {
        self.await_until(&format!("print {text:?}"), |daemon| daemon.log().contains(text));
    }

    pub(crate) fn await_until(&mut self, goal: &str, reached: impl Fn(&Self) -> bool) {
        if let Some(exit) = self.await_or_end(goal, reached) {
            panic!("{} did not {goal} ({exit}):\n{}", self.name, self.log());
        }
    }

    /// Gives the exit status if the program ends first.
    pub(crate) fn await_or_end(&mut self, goal: &str, reached: impl Fn(&Self) -> bool) -> Option<ExitStatus> {
        let deadline = Instant::now() + START_LIMIT;
        while !reached(self) {
            let exit = self.running.as_mut().expect("a running program").try_wait().expect("polling a child");
            if exit.is_some() {
                return exit;
            }
            assert!(Instant::now() < deadline, "{} did not {goal}:\n{}", self.name, self.log());
            sleep(Duration::from_millis(10));
        }
        None
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(crate) fn new_folder() -> TempDir {
    TempDir::with_prefix("ackord-test-").expect("creating a temporary folder")
}
