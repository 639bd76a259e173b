//! A stand-in for a container: a network namespace behind a veth pair, and root with Docker's
//! default capabilities.

use std::ffi::OsStr;
use std::io::{BufRead as _, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, Result};

use crate::sandbox::{Sandbox, run};

/// Where `api.openai.com` is, in a sandbox that has guests.
pub const PROVIDER: &str = "203.0.113.1";
pub const RESOLVER: &str = "203.0.113.53";

const DOCKERS_CAPABILITIES: &str = "--bounding-set=-all,+chown,+dac_override,+fowner,+fsetid,+kill,\
    +setgid,+setuid,+setpcap,+net_bind_service,+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap";

impl Sandbox {
    /// A sandbox that stands for the internet too, at `203.0.113.0/24`, `198.18.0.0/16` and
    /// `2001:db8:1::/64`. It still has no route out.
    pub fn for_guests() -> Result<Self> {
        let sandbox = Self::new()?;
        sandbox.shell(
            "ip address add 203.0.113.1/24 dev lo; ip address add 198.18.0.1/16 dev lo
             ip route add local 2001:db8:1::/64 dev lo",
        )?;
        sandbox.serve_dns_at(RESOLVER)?;
        sandbox.resolve("api.openai.com", &[PROVIDER]);
        Ok(sandbox)
    }
}

pub struct Guest<'a> {
    sandbox: &'a Sandbox,
    pub cgroup: String,
    /// The host's end of its interface.
    pub interface: String,
    number: u8,
    holder: Child,
}

impl<'a> Guest<'a> {
    /// It has the addresses `10.0.NUMBER.2` and `2001:db8:2:NUMBER::2`. Those that end in 3 lead to it
    /// too, for a client that brings its own TCP.
    pub fn new(sandbox: &'a Sandbox, cgroup: &str, number: u8) -> Result<Self> {
        sandbox.make_cgroup(cgroup)?;
        let mut holder = sandbox.command(cgroup, "unshare");
        holder.args(["--net", "setpriv", DOCKERS_CAPABILITIES, "sh", "-c", "echo; read _"]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        BufReader::new(holder.stdout.take().context("no output")?).lines().next();
        let (interface, pid) = (format!("host{number}"), holder.id());
        let (v4, v6, own) =
            (format!("10.0.{number}"), format!("2001:db8:2:{number}:"), "02:00:00:00:00:02");
        sandbox.shell(&format!(
            "ip link add {interface} address 02:00:00:00:00:01 type veth peer name eth0 address {own} netns {pid}
             ip -batch - <<END
             address add {v4}.1/24 dev {interface}
             address add {v6}:1/64 dev {interface} nodad
             link set {interface} up
             neighbour add {v4}.3 lladdr {own} dev {interface}
             neighbour add {v6}:3 lladdr {own} dev {interface}\nEND
             nsenter --target {pid} --net ip -batch - <<END
             link set lo up
             link set eth0 up
             address add {v4}.2/24 dev eth0
             address add {v6}:2/64 dev eth0 nodad
             route add default via {v4}.1
             route add default via {v6}:1\nEND"
        ))?;
        Ok(Self { sandbox, cgroup: cgroup.into(), interface, number, holder })
    }

    /// `program`, in the guest's cgroup.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_in(&self.cgroup, program)
    }

    /// `program`, in the guest's network but in any cgroup.
    pub fn command_in(&self, cgroup: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.sandbox.command(cgroup, "nsenter");
        command.arg(format!("--net={}", self.namespace())).args(["setpriv", DOCKERS_CAPABILITIES]);
        command.arg(program).env("PROVIDER", PROVIDER).env("GUEST", self.number.to_string());
        command
    }

    /// Runs a script in the guest's network with every right, as a network plug-in would.
    pub fn administer(&self, script: &str) -> Result<String> {
        let mut command = self.sandbox.tool("nsenter");
        run(command.arg(format!("--net={}", self.namespace())).args(["sh", "-ec", script]))
    }

    pub fn namespace(&self) -> String {
        format!("/proc/{}/ns/net", self.holder.id())
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
