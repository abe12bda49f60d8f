//! A PostgreSQL server of a test's own, on a free loopback port.

use rustix::process::{Pid, Signal, geteuid, kill_process};
use std::{
    fs::Permissions,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};
use tempfile::TempDir;

/// PostgreSQL refuses to run as root.
pub(crate) const NOBODY: u32 = 65534;

/// Stopped when it is dropped.
pub struct Postgres {
    pub(crate) port: u16,
    process: Child,
    folder: TempDir,
}

/// Debian keeps the server's programs off the `PATH`.
fn program(name: &str, folder: &Path) -> Command {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let debian = versions
        .map(|version| version.path().join("bin"))
        .filter(|bin| bin.join("initdb").exists());
    let mut command = Command::new(debian.max().map_or(PathBuf::from(name), |bin| bin.join(name)));
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(folder).stdout(Stdio::null());
    command
}

fn new_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    give_to_server(folder.path());
    folder
}

fn give_to_server(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

impl Postgres {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// With a log that can be followed.
    pub fn start_logical() -> Self {
        Self::start_with(&["-c", "wal_level=logical"])
    }

    pub fn start_with(options: &[&str]) -> Self {
        let folder = new_folder();
        let arguments = "-D data -U test -A trust -E UTF8 --no-locale --no-sync".split(' ');
        let status = program("initdb", folder.path()).args(arguments).status();
        assert!(status.expect("cannot run initdb").success());
        Self::run(folder, options)
    }

    /// Copies the data now. The standby starts, under this `name`, when the result is called.
    pub fn prepare_standby(&self, name: &str) -> impl FnOnce() -> Self + use<> {
        let (folder, name) = (new_folder(), format!("cluster_name={name}"));
        let mut copy = program("pg_basebackup", folder.path());
        copy.args("-D data -R -N -c fast -h 127.0.0.1 -U test -p".split(' '))
            .arg(self.port.to_string());
        assert!(copy.status().expect("cannot run pg_basebackup").success());
        move || Self::run(folder, &["-c", &name])
    }

    fn run(folder: TempDir, options: &[&str]) -> Self {
        let port = crate::free_port();
        let mut server = program("postgres", folder.path());
        server.args(["-D", "data", "-F", "-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        let process =
            server.args(options).stderr(Stdio::null()).spawn().expect("cannot run postgres");
        let mut postgres = Self { port, process, folder };
        let deadline = Instant::now() + crate::PATIENCE;
        // The file is this server's alone, so no other server can answer for it.
        let status = postgres.folder.path().join("data/postmaster.pid");
        while !std::fs::read_to_string(&status).is_ok_and(|status| status.contains("ready")) {
            assert!(postgres.process.try_wait().unwrap().is_none(), "postgres has ended");
            assert!(Instant::now() < deadline, "postgres does not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        postgres
    }

    /// Creates a database, and gives its URL.
    pub fn database(&self, name: &str) -> String {
        let mut create = program("createdb", self.folder.path());
        create.args(["-h", "127.0.0.1", "-U", "test", "-p", &self.port.to_string(), name]);
        assert!(create.status().expect("cannot run createdb").success());
        format!("postgres://test@127.0.0.1:{}/{name}", self.port)
    }

    /// The URL of the database that every server has.
    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port)
    }

    /// One of PostgreSQL's programs, such as `pgbench`, for the database at [`url`](Self::url).
    pub fn client(&self, name: &str, arguments: &[&str]) -> Command {
        let mut client = program(name, self.folder.path());
        client.args(arguments).arg(self.url()).stdout(Stdio::piped());
        client
    }

    /// Runs `sql` there, as one transaction, and gives what it prints.
    pub fn psql(&self, sql: &str) -> String {
        let output = self.client("psql", &["-XqAt", "-c", sql]).output().expect("cannot run psql");
        assert!(output.status.success(), "{sql}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Changes a setting that needs no restart, and waits until new sessions have it.
    pub fn set(&self, name: &str, value: &str) {
        self.psql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.psql("SELECT pg_reload_conf()");
        let deadline = Instant::now() + crate::PATIENCE;
        while self.psql(&format!("SHOW {name}")) != value {
            assert!(Instant::now() < deadline, "postgres does not take {name}");
        }
    }

    /// Writes a file that only the server may read into its data directory, and gives its path.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder.path().join("data").join(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        give_to_server(&path);
        path
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // An immediate shutdown, which ends the server's own processes too.
        let _ = kill_process(Pid::from_child(&self.process), Signal::QUIT);
        let _ = self.process.wait();
    }
}
