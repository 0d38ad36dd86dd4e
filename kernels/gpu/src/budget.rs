//! What Windows' display driver lets this process keep on a card, and pin for it.
//!
//! Beyond that an allocation still succeeds, and the card's own driver may still report free memory, but Windows pages
//! it to RAM without a word.

use windows::Win32::Foundation::LUID;
use windows::Win32::Graphics::Dxgi::{
    CreateDXGIFactory1, DXGI_MEMORY_SEGMENT_GROUP, DXGI_MEMORY_SEGMENT_GROUP_LOCAL,
    DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL, DXGI_QUERY_VIDEO_MEMORY_INFO, IDXGIAdapter3, IDXGIFactory4,
};

use crate::Memory;

/// One card's budgets, which change as other programs come and go.
#[derive(Clone)]
pub(crate) struct Budget(IDXGIAdapter3);

impl Budget {
    /// `None` for a card that the display driver does not manage, such as one in TCC mode.
    pub fn of(luid: [u8; 8]) -> Option<Budget> {
        let luid = i64::from_le_bytes(luid);
        let luid = LUID { LowPart: luid as u32, HighPart: (luid >> 32) as i32 };
        // SAFETY: neither call takes a pointer of ours.
        let adapter = unsafe { CreateDXGIFactory1::<IDXGIFactory4>().and_then(|all| all.EnumAdapterByLuid(luid)) };
        adapter
            .inspect_err(|error| log::info!("the display driver has no budget for the card: {error}"))
            .map(Budget)
            .ok()
    }

    /// Counts as free only what the budget has left.
    pub fn bound(&self, memory: Memory) -> Memory {
        let left = self.query(DXGI_MEMORY_SEGMENT_GROUP_LOCAL).map(|it| it.Budget.saturating_sub(it.CurrentUsage));
        Memory { free: left.map_or(memory.free, |left| memory.free.min(left as usize)), ..memory }
    }

    /// The most RAM that may be pinned. An integrated GPU has no such figure.
    pub fn pinnable(&self) -> Option<usize> {
        self.query(DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL).map(|it| it.Budget as usize).filter(|&bytes| bytes > 0)
    }

    fn query(&self, group: DXGI_MEMORY_SEGMENT_GROUP) -> Option<DXGI_QUERY_VIDEO_MEMORY_INFO> {
        let mut info = DXGI_QUERY_VIDEO_MEMORY_INFO::default();
        // SAFETY: the pointer is to a local of the right type.
        unsafe { self.0.QueryVideoMemoryInfo(0, group, &mut info) }.ok().map(|()| info)
    }
}
