//! Bounding the number of the agent's processes, so that a fork loop does not take the machine down.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Once ids have wrapped round, the kernel gives out none below this.
const RESERVED_IDS: u32 = 300;

/// The limit, if the kernel does not hold the agent to it.
pub struct Unenforced(Option<u32>);

/// Call it in the new namespaces, while /proc/sys is writable.
pub fn bound(limit: u32) -> Unenforced {
    // This counts for each user namespace, but does not apply to root.
    let most = Some(getrlimit(Resource::Nproc).maximum.map_or(limit.into(), |most| most.min(limit.into())));
    setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most }).ok();
    // Before Linux 6.14 this is the whole machine's setting, which root would change.
    let is_set = kernel_version() >= Some((6, 14))
        && fs::write("/proc/sys/kernel/pid_max", limit.saturating_add(RESERVED_IDS).to_string()).is_ok();
    Unenforced((!is_set).then_some(limit))
}

impl Unenforced {
    pub fn is_exceeded(&self) -> bool {
        self.0.is_some_and(|limit| {
            let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
            entries.filter(|it| it.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit)).count()
                > limit as usize
        })
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let system = rustix::system::uname();
    let mut numbers = system.release().to_str().ok()?.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
