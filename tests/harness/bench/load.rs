//! The client of a benchmark, which runs as a process in the cgroup under test.

use std::time::{Duration, Instant};

use anyhow::Result;
use enforcer_tests::client::{Connection, chat, trusting};
use enforcer_tests::sandbox::{self, Sandbox};
use serde_json::Value;

const SLICE: Duration = Duration::from_millis(400);
pub(super) const FRESH_IDS: u32 = 250_000;
const CHAT: &str = "/v1/chat/completions";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Work {
    KeepAlive,
    NewConnections,
    Bulk,
    FirstByte,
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
}

/// Calls a second, or for `first-byte` the median in milliseconds.
pub(super) fn measure(sandbox: &Sandbox, cgroup: &str, arguments: &[&str]) -> Result<f64> {
    let mut load = sandbox.command(cgroup, std::env::current_exe()?);
    Ok(sandbox::run(load.arg("load").args(arguments))?.parse()?)
}

impl Load {
    pub fn run(self) -> Result<()> {
        let (config, request) = (trusting(&crate::ca_file())?, chat(4000, 100));
        let (host, path) = if self.work == Work::Bulk {
            ("files.example.com", "/bulk")
        } else {
            ("api.openai.com", CHAT)
        };
        let open = || Connection::open_at(&config, host, self.port);
        if self.work == Work::FirstByte {
            print!("{}", first_byte(open()?)?);
            return Ok(());
        }

        // Each connection has made one call before the clock starts.
        let warm = |_| {
            open()
                .and_then(|mut connection| connection.post(path, "a", &request).map(|_| connection))
        };
        let connections = (0..self.threads).map(warm).collect::<Result<Vec<_>>>()?;
        let began = Instant::now();
        let call_in_a_loop = |mut connection: Connection| {
            let mut calls = 0;
            while self.work == Work::FreshIds && calls < FRESH_IDS / self.threads as u32 {
                let id = fastrand::u128(..).to_string();
                connection.headers = format!("X-Task-Id: {id}\r\n");
                connection.post(path, "a", &chat(4, 1).replace("word", &id))?;
                calls += 1;
            }
            while began.elapsed() < SLICE {
                if self.work == Work::NewConnections {
                    connection = open()?;
                }
                connection.post(path, "a", &request)?;
                calls += 1;
            }
            anyhow::Ok(calls)
        };
        let calls: Result<u32> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                connections.into_iter().map(|c| scope.spawn(|| call_in_a_loop(c))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        print!("{}", f64::from(calls?) / began.elapsed().as_secs_f64());
        Ok(())
    }
}

/// The stream does not ask for its usage, so the enforcer has to edit the request and the reply.
fn first_byte(mut connection: Connection) -> Result<f64> {
    let mut request: Value = serde_json::from_str(&chat(4000, 1))?;
    (request["stream"], request["interval_ms"]) = (true.into(), 0.into());
    let (request, began, mut times) = (request.to_string(), Instant::now(), Vec::new());
    while began.elapsed() < SLICE {
        times.push(
            connection.first_byte("/stream/v1/chat/completions", "a", &request)?.as_secs_f64()
                * 1e3,
        );
    }
    Ok(super::quartiles(times.into_iter())[1])
}
