//! Memory that a device can reach: its own, pinned RAM, and file mappings pinned in place.

use bytemuck::NoUninit;

use crate::driver::{Kind, Owned};
use crate::{Arg, Device, Result};

impl Device {
    /// Device memory of undefined content, aligned to 256 bytes.
    pub fn alloc(&self, bytes: usize) -> Result<Buffer> {
        Ok(Buffer { memory: self.own(Kind::DeviceMemory, self.driver.alloc(bytes.max(1))?), bytes })
    }

    /// Device memory that holds `values`.
    pub fn buffer_of<T: NoUninit>(&self, values: &[T]) -> Result<Buffer> {
        let buffer = self.alloc(size_of_val(values))?;
        self.stream()?.write(buffer.address(), values)?;
        Ok(buffer)
    }

    /// Zeroed, pinned RAM that kernels can read and write in place.
    pub fn alloc_host(&self, bytes: usize) -> Result<HostBuffer> {
        let memory = self.own(Kind::HostMemory, self.driver.alloc_host(bytes.max(1))?);
        // SAFETY: the driver has just allocated these bytes, and nothing else knows of them.
        unsafe { (memory.handle as *mut u8).write_bytes(0, bytes) };
        Ok(HostBuffer { address: self.driver.mapped_address(memory.handle)?, memory, bytes })
    }

    /// Pins `range`, which may be part of a read-only file mapping, so that the device reads it in place. Ranges should
    /// start and end on pages and must not overlap. One copy cannot cross the end of a registered range.
    ///
    /// # Safety
    /// `range` must stay mapped until the result is dropped.
    pub unsafe fn register(&self, range: &[u8]) -> Result<Registration> {
        let host = range.as_ptr() as u64;
        self.driver.register(host, range.len())?;
        let pin = self.own(Kind::Registration, host);
        Ok(Registration { address: self.driver.mapped_address(host)?, _pin: pin })
    }
}

/// Device memory, freed when dropped. As a kernel's argument it stands for its address.
pub struct Buffer {
    memory: Owned,
    bytes: usize,
}

impl Buffer {
    /// The device address of its first byte.
    pub fn address(&self) -> u64 {
        self.memory.handle
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Arg for Buffer {
    fn bits(&self) -> &[u8] {
        self.memory.handle.bits()
    }
}

/// Pinned RAM that is mapped into the device, freed when dropped.
pub struct HostBuffer {
    memory: Owned,
    address: u64,
    bytes: usize,
}

impl HostBuffer {
    /// Its address for kernels.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its bytes for the host: a raw pointer, since the device may be using them.
    pub fn host(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.memory.handle as *mut u8, self.bytes)
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// A range of the host's memory that stays pinned and mapped until this is dropped.
pub struct Registration {
    address: u64,
    _pin: Owned,
}

impl Registration {
    /// The range's address for kernels.
    pub fn address(&self) -> u64 {
        self.address
    }
}
