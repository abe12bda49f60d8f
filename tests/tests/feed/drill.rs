//! Three processes of the blog, written to by `psql` under faults. Every answer is checked.

use mtc_tests::{PATIENCE, Postgres, Redis};
use parking_lot::{Mutex, RwLock};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{scope, sleep, spawn},
    time::{Duration, Instant},
};

use crate::{MAX_STALENESS, alone, apply_fixes};

struct Blog {
    process: Mutex<Child>,
    address: String,
}

impl Blog {
    fn command(postgres: &Postgres, redis: &Redis) -> Command {
        let mut blog = Command::new(env!("CARGO"));
        blog.args(["run", "--quiet", "-p", "mtc-blog"]).env("LISTEN", "127.0.0.1:0");
        blog.env("DATABASE_URL", postgres.url())
            .env("FEED_URL", postgres.url())
            .env("REDIS_URL", redis.url());
        blog
    }

    fn start(postgres: &Postgres, redis: &Redis) -> Arc<Self> {
        let mut process = Self::command(postgres, redis).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let address =
            lines.find_map(|line| Some(line.strip_prefix("listening on http://")?.to_owned()));
        spawn(|| lines.count());
        Arc::new(Self { process: process.into(), address: address.unwrap() })
    }

    /// `None` from a process that has ended, or stays stopped for long.
    fn get(&self, path: &str) -> Option<Value> {
        let mut socket = TcpStream::connect(&self.address).ok()?;
        socket.set_read_timeout(Some(2 * MAX_STALENESS)).unwrap();
        write!(socket, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
        serde_json::from_str(std::io::read_to_string(socket).ok()?.split_once("\r\n\r\n")?.1).ok()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.lock()), signal).unwrap();
    }
}

impl Drop for Blog {
    fn drop(&mut self) {
        let _ = (self.process.get_mut().kill(), self.process.get_mut().wait());
    }
}

struct Drill {
    blogs: [RwLock<Arc<Blog>>; 3],
    postgres: Postgres,
    redis: Redis,
    /// When each write had returned. Write `n` names user 1, and titles their article, `n`.
    writes: Mutex<Vec<Instant>>,
    is_over: AtomicBool,
}

impl Drill {
    fn blog(&self, place: usize) -> Arc<Blog> {
        Arc::clone(&self.blogs[place].read())
    }

    fn write(&self) {
        for number in (1..).take_while(|_| !self.is_over.load(Relaxed)) {
            self.postgres.psql(&format!("UPDATE users SET name = '{number}' WHERE id = 1; UPDATE articles SET title = '{number}'"));
            self.writes.lock().push(Instant::now());
            sleep(Duration::from_millis(100));
        }
    }

    /// Gives the number of answers.
    fn check(&self, place: usize) -> usize {
        let reads = [
            ("/users/1", "/name"),
            ("/articles/a", "/title"),
            ("/users/1/articles", "/0/title"),
            ("/articles", "/0/title"),
        ];
        let mut answers = 0;
        for (path, field) in reads.iter().cycle().take_while(|_| !self.is_over.load(Relaxed)) {
            sleep(Duration::from_millis(5));
            let due =
                self.writes.lock().partition_point(|returned| returned.elapsed() >= MAX_STALENESS);
            let Some(answer) = self.blog(place).get(path) else { continue };
            let seen: usize =
                answer.pointer(field).and_then(Value::as_str).unwrap().parse().unwrap();
            assert!(seen >= due, "{path} gave write {seen}, past the bound of write {due}");
            answers += 1;
        }
        answers
    }

    /// Waits until all three are current and two of them follow. Gives the place of the one that invalidates.
    fn recover(&self) -> usize {
        let began = Instant::now();
        loop {
            let feeds = [0, 1, 2]
                .map(|place| self.blog(place).get("/ready").unwrap_or_default()["feed"].take());
            let place_of = |role| feeds.iter().position(|feed| feed["role"] == role);
            if let (Some(active), Some(_)) = (place_of("active"), place_of("standby"))
                && feeds.iter().all(|feed| feed["behind"] == false)
            {
                return active;
            }
            assert!(began.elapsed() < PATIENCE, "no recovery: {feeds:?}");
            sleep(Duration::from_millis(20));
        }
    }

    fn replace(&self, place: usize, signal: Signal) {
        let old = self.blog(place);
        old.signal(signal);
        *self.blogs[place].write() = Blog::start(&self.postgres, &self.redis);
        old.process.lock().wait().unwrap();
    }

    fn faults(&self) {
        for signal in [Signal::KILL, Signal::TERM] {
            let active = self.recover();
            self.blog(active).get("/users/2").unwrap();
            self.replace(active, signal);
            self.recover();
            // User 2 is never written. The new process has to get them from Redis, as the table is locked.
            let lock = ["-Xq", "-c", "BEGIN; LOCK users", "-c", "\\echo locked", "-f", "-"];
            let mut locker =
                self.postgres.client("psql", &lock).stdin(Stdio::piped()).spawn().unwrap();
            BufReader::new(locker.stdout.take().unwrap()).lines().next().unwrap().unwrap();
            let kept = self.blog(active).get("/users/2");
            locker.wait().unwrap();
            assert_eq!(kept.unwrap_or_default()["name"], "kept", "after {signal:?}");
        }
        let stopped = self.blog(self.recover());
        stopped.signal(Signal::STOP);
        sleep(MAX_STALENESS * 3 / 2);
        stopped.signal(Signal::CONT);
        self.recover();
        self.postgres.psql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'mtc'",
        );
        sleep(MAX_STALENESS * 3 / 2);
        self.recover();
        self.redis.freeze();
        sleep(MAX_STALENESS * 3 / 2);
        self.redis.thaw();
        self.recover();
        self.redis.run("FLUSHALL");
        sleep(MAX_STALENESS * 3 / 2);
        self.recover();
    }
}

#[test]
fn no_answer_of_the_blog_is_older_than_the_bound() {
    let (_alone, postgres, redis) =
        (pollster::block_on(alone()), Postgres::start_logical(), Redis::start());
    let refusal = String::from_utf8(
        Blog::command(&postgres, &redis).env("RUST_BACKTRACE", "0").output().unwrap().stderr,
    );
    apply_fixes(&postgres, refusal.unwrap().trim());
    postgres.psql(
        "INSERT INTO users (email, name) VALUES ('a@example.com', '0'), ('b@example.com', 'kept');
        INSERT INTO articles (slug, author, title) VALUES ('a', 1, '0')",
    );
    let blogs = [(); 3].map(|()| Blog::start(&postgres, &redis).into());
    let drill = &Drill { blogs, postgres, redis, writes: Mutex::default(), is_over: false.into() };
    let answers = scope(|threads| {
        threads.spawn(|| drill.write());
        let readers = [0, 1, 2].map(|place| threads.spawn(move || drill.check(place)));
        let faults = threads.spawn(|| drill.faults()).join();
        drill.is_over.store(true, Relaxed);
        faults.unwrap();
        readers.map(|reader| reader.join().unwrap())
    });
    println!("{answers:?} answers, {} writes", drill.writes.lock().len());
    assert!(answers.iter().all(|answers| *answers > 100));

    (0..3).for_each(|place| drill.blog(place).signal(Signal::KILL));
    let began = Instant::now();
    while drill.postgres.psql("SELECT count(*) FROM pg_replication_slots") != "0" {
        assert!(began.elapsed() < PATIENCE, "a slot is left");
    }
}
