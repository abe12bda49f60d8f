//! A `redis-server` of a test's own, on a free loopback port.

use redis::{Connection, FromRedisValue};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};
use tempfile::TempDir;

/// Stopped when it is dropped.
pub struct Redis {
    pub port: u16,
    /// Ends with the option that takes the port.
    options: String,
    process: Option<Child>,
    folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), "--port")
    }

    /// Its port takes only TLS, with `ca.pem`, `server.pem` and `server.key` from `folder`.
    pub fn start_with_tls(folder: TempDir) -> Self {
        let files =
            "--tls-ca-cert-file ca.pem --tls-cert-file server.pem --tls-key-file server.key";
        Self::start_in(folder, &format!("{files} --port 0 --tls-port"))
    }

    pub fn start_in_cluster_mode() -> Self {
        let options = format!("--cluster-enabled yes --cluster-port {} --port", crate::free_port());
        Self::start_in(tempfile::tempdir().unwrap(), &options)
    }

    fn start_in(folder: TempDir, options: &str) -> Self {
        let mut redis = Self { port: 0, options: options.to_owned(), process: None, folder };
        // Another test may take the port between its release here and the server's start.
        for _ in 0..10 {
            redis.port = crate::free_port();
            if redis.launch() {
                return redis;
            }
        }
        panic!("redis-server does not start");
    }

    /// Starts it again on the same port, with what was last saved.
    pub fn restart(&mut self) {
        self.stop();
        assert!(self.launch(), "redis-server does not start again");
    }

    fn launch(&mut self) -> bool {
        let program = std::env::var("MTC_REDIS_SERVER").unwrap_or("redis-server".into());
        let mut command = Command::new(&program);
        command.args(["--bind", "127.0.0.1", "--save", ""]);
        command.args(self.options.split(' ')).arg(self.port.to_string());
        command
            .args(["--unixsocket", "redis.sock"])
            .current_dir(&self.folder)
            .stdout(Stdio::null());
        let process = command.spawn();
        self.process =
            Some(process.unwrap_or_else(|error| panic!("cannot run {program}: {error}")));
        let deadline = Instant::now() + crate::PATIENCE;
        // The socket file is this server's alone, so no other server can answer for it.
        while self.try_connect().is_none() {
            if self.process.as_mut().unwrap().try_wait().unwrap().is_some() {
                return false;
            }
            assert!(Instant::now() < deadline, "redis-server does not answer");
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }

    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Its sockets stay open, and it answers nothing.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn socket_url(&self) -> String {
        format!("unix://{}", self.folder.path().join("redis.sock").display())
    }

    fn try_connect(&self) -> Option<Connection> {
        redis::Client::open(self.socket_url()).unwrap().get_connection().ok()
    }

    pub fn connect(&self) -> Connection {
        self.try_connect().expect("connect to redis-server")
    }

    /// Runs a command whose words are separated by spaces.
    pub fn ask<T: FromRedisValue>(&self, words: &str) -> T {
        let words: Vec<_> = words.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connect()).unwrap()
    }

    pub fn run(&self, words: &str) {
        self.ask::<()>(words);
    }

    pub fn run_with(&self, words: &str, last: &[u8]) {
        let words: Vec<_> = words.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).arg(last).exec(&mut self.connect()).unwrap();
    }

    pub fn entry_keys(&self) -> Vec<String> {
        self.ask("KEYS mtc:data:*")
    }

    /// As when they expire or are evicted.
    pub fn lose_entries(&self) {
        for key in self.entry_keys() {
            self.run(&format!("DEL {key}"));
        }
    }

    /// Besides the one that asks.
    pub fn clients(&self) -> usize {
        self.ask::<String>("CLIENT LIST").lines().filter(|line| line.contains("laddr=127.")).count()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.stop();
    }
}
