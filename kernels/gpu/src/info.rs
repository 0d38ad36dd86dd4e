//! What a device is and can do.

/// A device's fixed properties.
#[derive(Clone, Debug)]
pub struct Info {
    /// The product's name.
    pub name: String,
    /// The instruction set, as in `sm_90` or `gfx1100`.
    pub arch: String,
    /// Multiprocessors.
    pub sms: usize,
    /// What kernels may use.
    pub capabilities: Capabilities,
}

/// The features that differ between cards. Kernels get them as macros, so an older card's paths can run on a newer one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Copies from global to shared memory that pass by the registers.
    pub async_copy: bool,
    /// Matrix instructions of depth 16.
    pub mma_k16: bool,
    /// Matrix instructions take their operands as kernels lay them out. Adapting them costs registers.
    pub native_mma: bool,
    /// A warp's integer reduction as one instruction.
    pub redux: bool,
    /// A kernel may start before the one before it has ended.
    pub dependent_launch: bool,
    /// The most bytes of shared memory for a block.
    pub shared_per_block: usize,
    /// Bytes of shared memory in a multiprocessor.
    pub shared_per_sm: usize,
}

impl Capabilities {
    /// RTX 20.
    pub const TURING: Self = Self::of_cuda(75, 64 << 10, 64 << 10);
    /// RTX 30 and 40.
    pub const AMPERE: Self = Self::of_cuda(86, 99 << 10, 100 << 10);
    /// H100.
    pub const HOPPER: Self = Self::of_cuda(90, 227 << 10, 228 << 10);
    /// RTX 50.
    pub const BLACKWELL: Self = Self::of_cuda(120, 99 << 10, 100 << 10);
    /// Each of those, with the number of its instruction set.
    pub const NVIDIA: [(u32, Self); 4] =
        [(75, Self::TURING), (86, Self::AMPERE), (90, Self::HOPPER), (120, Self::BLACKWELL)];
    /// Radeon RX 6000 to 9000 and Strix Halo.
    pub const RDNA: Self = Self { mma_k16: true, native_mma: false, ..Self::TURING };

    pub(crate) const fn of_cuda(arch: u32, shared_per_block: usize, shared_per_sm: usize) -> Self {
        let ampere = arch >= 80;
        let dependent_launch = arch >= 90;
        Self {
            async_copy: ampere,
            mma_k16: ampere,
            native_mma: true,
            redux: ampere,
            dependent_launch,
            shared_per_block,
            shared_per_sm,
        }
    }

    /// How many blocks with `shared` bytes each fit in a multiprocessor's shared memory.
    pub fn blocks_per_sm(&self, shared: usize) -> usize {
        // The difference between the two limits is what the driver takes from each block.
        self.shared_per_sm / (shared + self.shared_per_sm - self.shared_per_block).max(1)
    }

    pub(crate) fn intersection(self, other: Self) -> Self {
        Self {
            async_copy: self.async_copy && other.async_copy,
            mma_k16: self.mma_k16 && other.mma_k16,
            native_mma: self.native_mma && other.native_mma,
            redux: self.redux && other.redux,
            dependent_launch: self.dependent_launch && other.dependent_launch,
            shared_per_block: self.shared_per_block.min(other.shared_per_block),
            shared_per_sm: self.shared_per_sm.min(other.shared_per_sm),
        }
    }

    pub(crate) fn macros(&self) -> String {
        let macros = [
            ("HAS_ASYNC_COPY", self.async_copy.into()),
            ("HAS_MMA_K16", self.mma_k16.into()),
            ("HAS_REDUX", self.redux.into()),
            ("HAS_DEPENDENT_LAUNCH", self.dependent_launch.into()),
            ("SHARED_LIMIT", self.shared_per_block),
        ];
        macros.map(|(name, value)| format!("#define {name} {value}\n")).concat()
    }
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// What no process uses.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

/// What a compiled kernel takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resources {
    /// Registers for a thread.
    pub registers: usize,
    /// Bytes of stack for a thread: spilled registers, and arrays that are indexed at run time.
    pub stack: usize,
    /// Bytes of static shared memory for a block.
    pub shared: usize,
}
