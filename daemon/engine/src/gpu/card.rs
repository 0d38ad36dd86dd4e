//! The card as all models share it: its memory budget, and the RAM that is pinned for it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use hearth_gpu::{Buffer, Capabilities, Device, Memory};
use hearth_models::Gguf;

use super::pins::{Pinned, Pins};
use crate::machine::{Fit, GpuOptions, MachineOptions};
use crate::ram::{self, Ram};
use crate::runner::Result;

const MIB: usize = 1 << 20;
/// Left to the desktop, which shares the card, unless a budget is set.
const MARGIN: usize = 512 * MIB;
/// What the driver takes later for kernels and graphs, and loses by rounding allocations.
const DRIVER: usize = 64 * MIB;
/// RAM that is never pinned, for the system and for Hearth's own needs.
const RAM_HEADROOM: usize = 3072 * MIB;

pub struct Card {
    pub device: Device,
    /// Set once a kernel has waited for the host in vain, after which none is made to wait.
    pub flags_failed: AtomicBool,
    pub options: GpuOptions,
    /// The most that the process may hold, and what of it the driver holds.
    pub budget: usize,
    overhead: usize,
    /// The budget that the user has set.
    limit: Option<usize>,
    allocated: Arc<AtomicUsize>,
    pins: Mutex<Pinned>,
}

/// Device memory that counts against the budget.
pub struct Allocation {
    buffer: Buffer,
    allocated: Arc<AtomicUsize>,
}

impl std::ops::Deref for Allocation {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.allocated.fetch_sub(self.buffer.bytes(), Relaxed);
    }
}

impl Card {
    pub fn new(device: &Device, options: &MachineOptions) -> Result<Card> {
        let own = device.info().capabilities;
        let limit = match options.gpu.architecture {
            Some(..80) => Capabilities::TURING,
            Some(..90) => Capabilities::AMPERE,
            Some(120..) => Capabilities::BLACKWELL,
            _ => own,
        };
        let device = device.limited_to(Capabilities {
            dependent_launch: limit.dependent_launch && !options.gpu.serial_launch,
            ..limit
        });

        // The driver does not tell this process's memory from that of others. A context grows with the multiprocessors,
        // each of which has room for its threads' stacks: 527 MiB for the 132 of an H100.
        let memory = device.memory()?;
        let unified = options.gpu.unified_memory || device.is_integrated()?;
        let context = (memory.total - memory.free).min((200 + 3 * device.info().sms) * MIB);
        let all = context + free(&device, unified)?;
        let limit = options.vram_mib.map(|mib| mib.saturating_mul(MIB));
        let budget = budget_of(all - options.spared.min(all / 2), limit);
        if options.vram_mib.is_some_and(|mib| mib > all / MIB) {
            log::warn!("vram_mib is more than the card has free: using {} MiB", budget / MIB);
        }
        let (allocated, pins) = Default::default();
        Ok(Card {
            flags_failed: AtomicBool::new(false),
            device,
            // An expert that changed places would need room in both.
            options: GpuOptions {
                unified_memory: unified,
                fixed_placement: options.gpu.fixed_placement || unified,
                ..options.gpu.clone()
            },
            budget,
            limit,
            overhead: context + DRIVER,
            allocated,
            pins,
        })
    }

    fn free(&self) -> Result<usize> {
        free(&self.device, self.options.unified_memory)
    }

    /// What one model may have when it is alone.
    pub fn capacity(&self) -> usize {
        self.budget.saturating_sub(self.overhead)
    }

    /// A budget that the user has set is never too large.
    pub fn fit(&self) -> Result<Fit> {
        // The card's page tables for pinned RAM are this process's too.
        let tables = self.pins.try_lock().map_or(0, |pinned| page_tables(pinned.planned()));
        let (allocated, free) = (self.allocated.load(Relaxed), self.free()? + tables);
        Ok(if self.limit.is_none() && allocated > 0 && free < MARGIN / 2 {
            Fit::Tight
        } else if self.options.unified_memory {
            // Free RAM comes and goes too often to reload for.
            Fit::Right
        } else if budget_of(self.overhead + allocated + free, self.limit) > self.budget + MARGIN.max(self.budget / 8) {
            Fit::Loose
        } else {
            Fit::Right
        })
    }

    /// What may still be allocated.
    pub fn available(&self) -> Result<usize> {
        let left = self.capacity().saturating_sub(self.allocated.load(Relaxed));
        Ok(left.min(self.free()?.saturating_sub(DRIVER)))
    }

    /// The same once `more` bytes of RAM are pinned too.
    pub fn available_beside_pins(&self, more: usize) -> Result<usize> {
        let pinned = self.pinned().planned();
        Ok(self.available()?.saturating_sub(page_tables(pinned + more)))
    }

    pub fn alloc(&self, bytes: usize) -> Result<Allocation> {
        let buffer = self.device.alloc(bytes)?;
        self.allocated.fetch_add(bytes, Relaxed);
        Ok(Allocation { buffer, allocated: self.allocated.clone() })
    }

    /// See [`Pinned::of`].
    pub fn pins(&self, file: &Gguf, wanted: &[&[u8]]) -> Arc<Pins> {
        // Pinned file pages still count as available, so the limit is on their sum.
        let limit = ram::measure().pinnable(&self.device, RAM_HEADROOM);
        let limit = self.options.pin_mib.map_or(limit, |mib| limit.min(mib.saturating_mul(MIB)));
        self.pinned().of(&self.device, file, wanted, limit)
    }

    /// Unpins the files that have been closed. It waits for no load.
    pub fn sweep(&self) {
        self.pins.try_lock().iter_mut().for_each(|pinned| pinned.sweep());
    }

    /// Whether any file is being pinned. The driver may then wait for kernels while it holds up other threads' calls.
    pub fn is_pinning(&self) -> bool {
        self.pins.try_lock().map_or(true, |pinned| pinned.is_under_way())
    }

    fn pinned(&self) -> MutexGuard<'_, Pinned> {
        let mut pinned = self.pins.lock().expect("pinning does not panic");
        pinned.sweep();
        pinned
    }
}

/// Each page of pinned RAM takes 8 bytes of the card's memory.
pub fn page_tables(pinned: usize) -> usize {
    pinned / 512
}

/// The budget where other programs leave `all` bytes.
fn budget_of(all: usize, limit: Option<usize>) -> usize {
    limit.map_or(all.saturating_sub(MARGIN), |limit| limit.min(all))
}

/// What the device can give now.
fn free(device: &Device, unified: bool) -> Result<usize> {
    let memory = device.memory()?;
    Ok(if unified { free_in_ram(memory, device.set_aside(), &ram::measure()) } else { memory.free })
}

/// An integrated GPU's driver offers either what the firmware has set aside, or RAM that programs use too: on Linux,
/// perhaps more than there is. Where the system does not tell which, more than all its RAM must have been set aside.
fn free_in_ram(memory: Memory, set_aside: Option<usize>, ram: &Ram) -> usize {
    let own = set_aside.map_or(memory.total > ram.total, |bytes| memory.total <= bytes);
    if own { memory.free } else { memory.free.min(ram.available.saturating_sub(RAM_HEADROOM)) }
}

#[test]
fn unified_memory_is_bounded_by_ram_unless_it_is_set_aside() {
    let free = |gpu: usize, set_aside: Option<usize>, total: usize, available: usize| {
        let ram = Ram { total: total << 30, available: available << 30 };
        free_in_ram(Memory { free: gpu << 30, total: gpu << 30 }, set_aside.map(|gib| gib << 30), &ram) >> 30
    };
    assert_eq!([free(120, None, 126, 100), free(64, None, 126, 100), free(96, None, 31, 20)], [97, 64, 96]);
    assert_eq!([free(128, Some(1), 125, 100), free(48, Some(48), 78, 20), free(8, Some(2), 16, 2)], [97, 48, 0]);
}
