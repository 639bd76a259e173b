//! Runs end-to-end tests on another kernel. The oldest supported one has the strictest verifier.
//!
//! The guest has no network card, and sees the host's files read-only under an overlay.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use xshell::{Shell, cmd};

use crate::{setup, target};

const NEEDS: &[setup::Need] =
    &[("qemu-system-x86_64", "qemu-system-x86"), ("cpio", "cpio"), ("modprobe", "kmod")];
const MODULES: [&str; 10] = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "tcp_diag",
    "veth",
    "sch_ingress",
    "cls_bpf",
    "nft_redir",
    "nft_chain_nat",
];

/// Between them these take every hook, every loop and each kind of limit.
const SMOKE: [&str; 8] = [
    "ipv4_ipv6_and_mapped",
    "team_org_and_provider",
    "a_hello_is_read",
    "a_listed_address",
    "pause_ends_a_call",
    "other_programs_on_the_interface",
    "run_takes_an_allowlist",
    "providers_are_metered_over",
];

const PASSED: &str = "the tests in the guest passed";

pub(crate) fn run(sh: &Shell, series: &str, tests: &Path, only: &[String]) -> Result<()> {
    setup::programs(sh, NEEDS)?;
    let (unpacked, release) = unpack_kernel(sh, series)?;
    let only = if only.is_empty() { SMOKE.join(" ") } else { only.join(" ") };
    let initramfs = initramfs(
        sh,
        &unpacked,
        &release,
        &format!("'{}' --include-ignored --color never {only}", tests.display()),
    )?;

    let log = target(sh).join("vm/console.log");
    let qemu = cmd!(
        sh,
        "timeout 1500 qemu-system-x86_64 -m 2G -smp 2 -cpu max -nic none -display none -no-reboot"
    );
    qemu.arg("-kernel")
        .arg(unpacked.join(format!("boot/vmlinuz-{release}")))
        .arg("-initrd")
        .arg(initramfs)
        .args(["-append", "console=ttyS0 quiet panic=-1"])
        .args([
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ])
        .args([
            "-chardev",
            &format!("stdio,id=console,logfile={}", log.display()),
            "-serial",
            "chardev:console",
        ])
        .run()?;
    ensure!(sh.read_file(log)?.contains(PASSED), "the tests failed on Linux {release}");
    Ok(())
}

/// Unpacks Debian 12's kernel and a static busybox, installing neither.
fn unpack_kernel(sh: &Shell, series: &str) -> Result<(PathBuf, String)> {
    let unpacked = target(sh).join("vm").join(series);
    if !unpacked.join("boot").exists() {
        setup::update_package_lists(sh)?;
        let pattern = format!(
            "^linux-image-{}[.][0-9]+(-[0-9]+|[+]deb12)-amd64$",
            series.replace('.', "[.]")
        );
        let found = cmd!(sh, "apt-cache search --names-only {pattern}").read()?;
        let names = found.lines().filter_map(|line| line.split(' ').next());
        let kernel = names
            .max_by_key(|name| (name.len(), *name))
            .with_context(|| format!("apt offers no Linux {series}; this needs Debian 12"))?;
        setup::unpack(sh, &[kernel, "busybox-static"], &unpacked)?;
    }
    let modules = sh.read_dir(unpacked.join("lib/modules"))?;
    let release = modules.first().and_then(|folder| folder.file_name()?.to_str());
    Ok((unpacked, release.context("the kernel has no modules")?.into()))
}

fn initramfs(sh: &Shell, unpacked: &Path, release: &str, command: &str) -> Result<PathBuf> {
    let (folder, archive) = (sh.create_temp_dir()?, target(sh).join("vm/initramfs"));
    let (venv, path) = (setup::venv(sh), setup::system_path(sh));
    let _path = sh.push_env("PATH", &path);
    let _there = sh.push_dir(folder.path());
    sh.copy_file(unpacked.join("bin/busybox"), "busybox")?;

    cmd!(sh, "depmod --basedir {unpacked} {release}").quiet().run()?;
    let order = cmd!(
        sh,
        "modprobe --dirname {unpacked} --set-version {release} --show-depends --all {MODULES...}"
    )
    .read()?;
    let mut loaded = Vec::new();
    for module in order.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !loaded.contains(&module) {
            sh.copy_file(module, format!("module-{:02}.ko", loaded.len()))?;
            loaded.push(module);
        }
    }
    let init = format!(
        "#!/busybox sh
/busybox mkdir -p /bin /host /scratch /guest
/busybox --install -s /bin
for module in /module-*.ko; do insmod $module; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs scratch /scratch && mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work guest /guest
mount -t proc proc /guest/proc && mount -t sysfs sys /guest/sys && mount -t devtmpfs dev /guest/dev
mount -t cgroup2 cgroup /guest/sys/fs/cgroup && cp /busybox /guest/busybox
exec switch_root /guest /bin/sh -c \"uname -r; export PATH='{path}' ENFORCER_TEST_VENV='{}'
{command} && echo {PASSED}; /busybox poweroff -f\"
",
        venv.display()
    );
    sh.write_file("init", init)?;
    cmd!(sh, "chmod +x init").quiet().run()?;
    let files = cmd!(sh, "find .").read()?;
    cmd!(sh, "cpio --create --format newc --quiet -O {archive}").stdin(files).quiet().run()?;
    Ok(archive)
}
