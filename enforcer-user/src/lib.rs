//! The `enforcer` daemon and command line. Its interface is the command line; the only public
//! function is [`main`].
//!
//! Each module uses only those above it:
//!
//! | Module | Job |
//! |---|---|
//! | `policy` | YAML, labels and flags to one validated policy |
//! | `quota` | holds, the queue, shares, leases, orders, tasks, breakers, calendar windows and usage, with no I/O |
//! | `provider` | wire formats and prices, with no I/O |
//! | `kernel` | programs, maps, links, cgroups, sockets and processes; all the `unsafe` code |
//! | `discovery` | which cgroup is which agent, and which address which provider |
//! | `ledger` | SQLite |
//! | `fleet` | Valkey or Redis, between hosts |
//! | `parked` | refused requests, in SQLite |
//! | `books` | the ledger and the maps, kept as one |
//! | `telemetry` | events, metrics, alerts and reports |
//! | `containers` | which labelled container is which agent |
//! | `proxy` | metered connections: TLS, HTTP, WebSocket and pass-through |
//! | `cluster` | what the daemon asks of Kubernetes besides its pods |
//! | `control` | the Unix socket |
//! | `daemon`, `cli` | wiring |

mod books;
mod cli;
mod cluster;
mod containers;
mod control;
mod daemon;
mod discovery;
mod fleet;
mod folders;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod kernel;
mod ledger;
mod parked;
mod policy;
mod provider;
mod proxy;
mod quota;
mod telemetry;
mod text;

pub use cli::main;
