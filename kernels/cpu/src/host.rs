//! What this machine's processor offers.

pub(crate) use system::{current_cpu, leave};

use crate::Level;

/// One thread for each physical core that the process may use, within its CPU quota. Two threads on one core would
/// only share its vector units.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    system::physical_cores().map_or(allowed, |cores| cores.clamp(1, allowed))
}

#[cfg(target_os = "linux")]
mod system {
    use std::collections::HashSet;

    fn allowed() -> Option<libc::cpu_set_t> {
        // SAFETY: a set is plain bits, and the call is told its size.
        unsafe {
            let mut set = std::mem::zeroed();
            (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0).then_some(set)
        }
    }

    pub fn physical_cores() -> Option<usize> {
        let set = allowed()?;
        // SAFETY: the index lies inside the set.
        let cpus = (0..libc::CPU_SETSIZE as usize).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) });
        let core = |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
        Some(cpus.map(core).collect::<Option<HashSet<_>>>()?.len())
    }

    /// Where the calling thread runs, or `usize::MAX`.
    pub fn current_cpu() -> usize {
        // SAFETY: the call has no arguments.
        unsafe { libc::sched_getcpu() as usize }
    }

    /// Moves the calling thread off these CPUs if it may use another, and leaves it free to come back.
    pub fn leave(cpus: impl Iterator<Item = usize>) {
        let Some(all) = allowed() else { return };
        let mut others = all;
        // SAFETY: the indices lie inside the set, and the calls are told its size. They refuse an empty one.
        unsafe {
            cpus.filter(|&cpu| cpu < libc::CPU_SETSIZE as usize).for_each(|cpu| libc::CPU_CLR(cpu, &mut others));
            libc::sched_setaffinity(0, size_of_val(&others), &others);
            libc::sched_setaffinity(0, size_of_val(&all), &all);
        }
    }
}

/// Of the process's own group of up to 64 processors, which on a PC is all of them.
#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::SystemInformation::{
        GetLogicalProcessorInformation, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION,
    };
    use windows_sys::Win32::System::Threading::{
        GetCurrentProcess, GetCurrentProcessorNumber, GetCurrentThread, GetProcessAffinityMask, SetThreadAffinityMask,
    };

    fn allowed() -> Option<usize> {
        let (mut process, mut all) = (0, 0);
        // SAFETY: both pointers are to masks.
        (unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut process, &mut all) } != 0).then_some(process)
    }

    pub fn physical_cores() -> Option<usize> {
        // It lists caches and packages too.
        let mut parts = vec![SYSTEM_LOGICAL_PROCESSOR_INFORMATION::default(); 1024];
        let (allowed, mut bytes) = (allowed()?, size_of_val(&parts[..]) as u32);
        // SAFETY: the call is told the list's size.
        let listed = unsafe { GetLogicalProcessorInformation(parts.as_mut_ptr(), &mut bytes) } != 0;
        let cores = parts.iter().filter(|part| part.Relationship == RelationProcessorCore);
        listed.then(|| cores.filter(|core| core.ProcessorMask & allowed != 0).count())
    }

    pub fn current_cpu() -> usize {
        // SAFETY: the call has no arguments.
        unsafe { GetCurrentProcessorNumber() as usize }
    }

    pub fn leave(cpus: impl Iterator<Item = usize>) {
        let Some(all) = allowed() else { return };
        let others = cpus.filter(|&cpu| cpu < usize::BITS as usize).fold(all, |mask, cpu| mask & !(1 << cpu));
        // SAFETY: the calls take plain values, and refuse an empty mask.
        unsafe {
            SetThreadAffinityMask(GetCurrentThread(), others);
            SetThreadAffinityMask(GetCurrentThread(), all);
        }
    }
}

#[cfg(not(any(target_os = "linux", windows)))]
mod system {
    pub fn physical_cores() -> Option<usize> {
        None
    }

    pub fn current_cpu() -> usize {
        usize::MAX
    }

    pub fn leave(_cpus: impl Iterator<Item = usize>) {}
}

pub(crate) fn is_amd() -> bool {
    cfg_select! {
        target_arch = "x86_64" => std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth",
        _ => false,
    }
}

/// The processor, the cores in use by default and the instructions, such as `AMD EPYC, 2 cores, AVX-512 VNNI`.
pub fn describe() -> String {
    format!("{}, {} cores, {}", name(), default_threads(), Level::best())
}

fn name() -> String {
    cfg_select! {
        target_arch = "x86_64" => {
            let leaves = [0x8000_0002, 0x8000_0003, 0x8000_0004].map(std::arch::x86_64::__cpuid);
            let brand = leaves.map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
            String::from_utf8_lossy(bytemuck::bytes_of(&brand)).trim_matches([' ', '\0']).into()
        }
        _ => std::env::consts::ARCH.into(),
    }
}
