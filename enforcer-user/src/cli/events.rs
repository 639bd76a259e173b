use std::io::{self, ErrorKind, Write as _};
use std::process::ExitCode;

use anyhow::Result;

use crate::control;
use crate::folders::Folders;
use crate::kernel::host;

pub(super) fn run(folders: &Folders) -> Result<ExitCode> {
    host::require_root()?;
    // A daemon that is replaced ends its stream, and the next one carries on.
    loop {
        for event in control::events(&folders.run_dir)? {
            match writeln!(io::stdout(), "{event}") {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    return Ok(ExitCode::SUCCESS);
                }
                written => written?,
            }
        }
    }
}
