use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{chart, ebpf, setup};

const RUFF: &str = "ruff==0.17.8";

pub(crate) fn run(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    chart::lint(sh)?;
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --all-features -- --deny warnings")
        .run()?;
    ebpf::cargo(sh, "clippy")?.args(["--", "--deny", "warnings"]).run()?;

    // All of the Python is test clients, so there is none for mypy.
    setup::python(sh)?;
    let bin = setup::venv(sh).join("bin");
    cmd!(sh, "{bin}/pip install --quiet {RUFF}").run()?;
    cmd!(sh, "{bin}/ruff check --no-cache --line-length 100 tests/clients").run()?;
    Ok(cmd!(sh, "{bin}/ruff format --check --no-cache --line-length 100 tests/clients").run()?)
}
