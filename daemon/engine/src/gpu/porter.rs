//! Carries saved state between the card and ordinary RAM, also from other threads beside the steps.
//!
//! The driver would do that in one call, but holds up every other thread's launches meanwhile.

use hearth_gpu::{Device, Event, HostBuffer, Stream};

use crate::runner::Result;

/// Short enough that experts behind it on the link hardly wait.
const PIECE: usize = 1 << 20;

/// Two pinned pieces: the link works on one while the thread copies the other.
pub struct Porter {
    stream: Stream,
    pieces: [(HostBuffer, Event); 2],
}

impl Porter {
    pub fn new(device: &Device) -> Result<Porter> {
        let piece = || Ok::<_, hearth_gpu::Error>((device.alloc_host(PIECE)?, device.event()?));
        Ok(Porter { stream: device.stream()?, pieces: [piece()?, piece()?] })
    }

    /// The pinned bytes for the `index`th piece, once the link has done with them.
    fn piece(&mut self, index: usize, len: usize) -> Result<&mut [u8]> {
        let (memory, done) = &self.pieces[index % 2];
        done.sync()?;
        // SAFETY: no copy is under way there, and none can be queued during this borrow.
        let bytes = unsafe { &mut *memory.host() };
        Ok(&mut bytes[..len])
    }

    pub fn read(&mut self, bytes: &mut [u8], from: u64) -> Result<()> {
        let mut waiting: Option<(usize, &mut [u8])> = None;
        for next in bytes.chunks_mut(PIECE).enumerate().map(Some).chain([None]) {
            if let Some((index, to)) = &next {
                let piece = std::ptr::from_mut(self.piece(*index, to.len())?);
                // SAFETY: the piece is not touched again before its event.
                unsafe { self.stream.download(piece, from + (index * PIECE) as u64) }?;
                self.stream.record(&self.pieces[index % 2].1)?;
            }
            if let Some((index, to)) = std::mem::replace(&mut waiting, next) {
                to.copy_from_slice(self.piece(index, to.len())?);
            }
        }
        Ok(())
    }

    pub fn write(&mut self, to: u64, bytes: &[u8]) -> Result<()> {
        for (index, from) in bytes.chunks(PIECE).enumerate() {
            let piece = self.piece(index, from.len())?;
            piece.copy_from_slice(from);
            let piece = std::ptr::from_ref(piece);
            // SAFETY: the piece is not touched again before its event.
            unsafe { self.stream.upload(to + (index * PIECE) as u64, piece) }?;
            self.stream.record(&self.pieces[index % 2].1)?;
        }
        Ok(self.stream.sync()?)
    }
}
