//! The client of a benchmark, which runs as a process in the cgroup under test.

use std::io::Read as _;
use std::time::{Duration, Instant};

use anyhow::Result;
use enforcer_tests::client::{Connection, chat, trusting};
use enforcer_tests::sandbox::{self, Sandbox};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) const FRESH_IDS: u32 = 250_000;
const CHAT: &str = "/v1/chat/completions";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Work {
    KeepAlive,
    NewConnections,
    Bulk,
    /// One for each of `threads`. It prints a line once all are open, and holds them until its input ends.
    Streams,
    /// So many calls in all, each with an id and a prompt of its own.
    FreshIds,
}

#[derive(clap::Args)]
pub struct Load {
    work: Work,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long, default_value_t = 443)]
    port: u16,
    #[arg(long, default_value_t = 0.4)]
    seconds: f64,
    #[arg(long, default_value = "a")]
    key: String,
    /// In bytes
    #[arg(long, default_value_t = 4000)]
    prompt: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Figures {
    /// Calls a second.
    pub(super) rate: f64,
    pub(super) p50_ms: f64,
    pub(super) p99_ms: f64,
}

pub(super) fn figures(sandbox: &Sandbox, cgroup: &str, arguments: &[&str]) -> Result<Figures> {
    let mut load = sandbox.command(cgroup, std::env::current_exe()?);
    Ok(serde_json::from_str(&sandbox::run(load.arg("load").args(arguments))?)?)
}

pub(super) fn measure(sandbox: &Sandbox, cgroup: &str, arguments: &[&str]) -> Result<f64> {
    figures(sandbox, cgroup, arguments).map(|figures| figures.rate)
}

impl Load {
    pub fn run(self) -> Result<()> {
        let (config, request) = (trusting(&crate::ca_file())?, chat(self.prompt, 100));
        let (host, path) = if self.work == Work::Bulk {
            ("files.example.com", "/bulk")
        } else {
            ("api.openai.com", CHAT)
        };
        let open = || Connection::open_at(&config, host, self.port);
        if self.work == Work::Streams {
            return hold_streams(self.threads, &request, open);
        }

        // Each connection has made one call before the clock starts.
        let warm = |_| {
            open().and_then(|mut connection| {
                connection.post(path, &self.key, &request).map(|_| connection)
            })
        };
        let connections = (0..self.threads).map(warm).collect::<Result<Vec<_>>>()?;
        let (began, slice) = (Instant::now(), Duration::from_secs_f64(self.seconds));
        let call_in_a_loop = |mut connection: Connection| {
            for _ in (0..FRESH_IDS / self.threads as u32).filter(|_| self.work == Work::FreshIds) {
                let id = fastrand::u128(..).to_string();
                connection.headers = format!("X-Task-Id: {id}\r\n");
                connection.post(path, &self.key, &chat(4, 1).replace("word", &id))?;
            }
            let mut times = Vec::new();
            while times.is_empty() || began.elapsed() < slice {
                let sent = Instant::now();
                if self.work == Work::NewConnections {
                    connection = open()?;
                }
                connection.post(path, &self.key, &request)?;
                times.push(sent.elapsed());
            }
            anyhow::Ok(times)
        };
        let times: Result<Vec<_>> = std::thread::scope(|scope| {
            let threads =
                Vec::from_iter(connections.into_iter().map(|c| scope.spawn(|| call_in_a_loop(c))));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let (took, mut times) = (began.elapsed(), times?.concat());
        times.sort_unstable();
        let [p50_ms, p99_ms] =
            [50, 99].map(|at| times[(times.len() - 1) * at / 100].as_secs_f64() * 1e3);
        print!(
            "{}",
            serde_json::to_string(&Figures {
                rate: times.len() as f64 / took.as_secs_f64(),
                p50_ms,
                p99_ms
            })?
        );
        Ok(())
    }
}

fn hold_streams(count: usize, request: &str, open: impl Fn() -> Result<Connection>) -> Result<()> {
    let mut request: Value = serde_json::from_str(request)?;
    (request["stream"], request["interval_ms"]) = (true.into(), 5000.into());
    let request = request.to_string();
    let begin = |_| open().and_then(|mut it| it.begin_stream(CHAT, "a", &request).map(|()| it));
    let _streams = (0..count).map(begin).collect::<Result<Vec<_>>>()?;
    println!();
    Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}
