//! What this machine's processor offers.

use crate::Level;

/// One thread for each physical core that the process may use, within its CPU quota. Two threads on one core would
/// only share its vector units.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    physical_cores().map_or(allowed, |cores| cores.clamp(1, allowed))
}

#[cfg(target_os = "linux")]
fn physical_cores() -> Option<usize> {
    // SAFETY: a set is plain bits, the call is told its size, and the indices lie inside it.
    let cpus: Vec<usize> = unsafe {
        let mut set = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0).then_some(())?;
        (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    };
    let core = |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    Some(cpus.into_iter().map(core).collect::<Option<std::collections::HashSet<_>>>()?.len())
}

#[cfg(not(target_os = "linux"))]
fn physical_cores() -> Option<usize> {
    None
}

/// The processor, the cores in use by default and the instructions, such as `AMD EPYC, 2 cores, AVX-512 VNNI`.
pub fn describe() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let name = name.map_or(std::env::consts::ARCH, |(_, name)| name.trim());
    format!("{name}, {} cores, {}", default_threads(), Level::best())
}
