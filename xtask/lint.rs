use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{chart, ebpf, setup};

const TOOLS: [&str; 2] = ["ruff==0.17.8", "mypy==2.5.0"];
/// The rest of the Python is test clients, which need no types.
const EXAMPLES: &str = "deploy/examples";

pub(crate) fn run(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    setup::python(sh)?;
    chart::lint(sh)?;
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --all-features -- --deny warnings")
        .run()?;
    ebpf::cargo(sh, "clippy")?.args(["--", "--deny", "warnings"]).run()?;

    let bin = setup::venv(sh).join("bin");
    cmd!(sh, "{bin}/pip install --quiet {TOOLS...}").run()?;
    cmd!(sh, "{bin}/mypy --strict --cache-dir /dev/null {EXAMPLES}").run()?;
    cmd!(sh, "{bin}/ruff check --no-cache --line-length 100 tests/clients {EXAMPLES}").run()?;
    Ok(cmd!(sh, "{bin}/ruff format --check --no-cache --line-length 100 tests/clients {EXAMPLES}")
        .run()?)
}
