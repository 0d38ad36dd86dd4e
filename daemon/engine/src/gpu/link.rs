//! Copies from the model's file to the card, on a stream of their own.

use std::sync::Arc;

use hearth_cpu::Pool;
use hearth_gpu::{Device, Event, HostBuffer, Stream};

use super::pins::Pins;
use crate::runner::Result;

const CHUNK: usize = 8 << 20;
const CHUNKS: usize = 4;

/// Pinned bytes go as they lie. Others go through a ring of pinned chunks, which all workers fill together.
pub struct Link {
    stream: Stream,
    pins: Arc<Pins>,
    pool: Arc<Pool>,
    ring: HostBuffer,
    /// For each chunk, when its last bytes have left.
    drained: Vec<Event>,
    chunk: usize,
    filled: usize,
}

impl Link {
    pub fn new(device: &Device, pins: Arc<Pins>, pool: Arc<Pool>) -> Result<Link> {
        let drained = (0..CHUNKS).map(|_| device.event()).collect::<Result<_, _>>()?;
        Ok(Link {
            stream: device.stream()?,
            pins,
            pool,
            ring: device.alloc_host(CHUNKS * CHUNK)?,
            drained,
            chunk: 0,
            filled: 0,
        })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn set_pins(&mut self, pins: Arc<Pins>) {
        self.pins = pins;
    }

    /// Queues a copy of `bytes` to the device address `to`.
    pub fn send(&mut self, mut to: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let pinned = match self.pins.prefix(bytes) {
                Some((pinned, _)) => pinned as *const [u8],
                None => self.stage(bytes)?,
            };
            // SAFETY: pinned pages stay mapped, and a chunk stays unchanged, until the stream has passed this copy:
            // `stage` waits for that, and so does `drop`.
            unsafe { self.stream.upload(to, pinned) }?;
            (to, bytes) = (to + pinned.len() as u64, &bytes[pinned.len()..]);
        }
        Ok(())
    }

    /// Whether it has sent all that the workers have copied, but for the last two chunks.
    pub fn keeps_up(&self) -> Result<bool> {
        Ok(self.drained[(self.chunk + CHUNKS - 2) % CHUNKS].is_done()?)
    }

    /// Copies a start of `bytes` into the ring.
    fn stage(&mut self, bytes: &[u8]) -> Result<*const [u8]> {
        const PIECE: usize = 32 << 10;
        if self.filled + bytes.len().min(CHUNK) > CHUNK {
            self.stream.record(&self.drained[self.chunk])?;
            (self.chunk, self.filled) = ((self.chunk + 1) % CHUNKS, 0);
            self.drained[self.chunk].sync()?;
        }
        let (start, len) = (self.chunk * CHUNK + self.filled, bytes.len().min(CHUNK));
        self.filled += len.next_multiple_of(64);
        // SAFETY: the range lies in the ring, and no queued copy reads it.
        let room = unsafe { std::slice::from_raw_parts_mut(self.ring.host().cast::<u8>().add(start), len) };
        let whole = len / PIECE * PIECE;
        self.pool
            .rows(&mut room[..whole], PIECE, &|index, piece| piece.copy_from_slice(&bytes[index * PIECE..][..PIECE]));
        room[whole..].copy_from_slice(&bytes[whole..len]);
        Ok(room)
    }

    /// Measures the seconds that a byte takes, by overwriting some of the `room` bytes at `to`.
    pub fn measure(&self, to: u64, room: usize) -> Result<f64> {
        let sample = std::ptr::slice_from_raw_parts(self.ring.host().cast::<u8>(), room.min(2 * CHUNK));
        let mut best = f64::INFINITY;
        for _ in 0..3 {
            self.stream.sync()?;
            let start = std::time::Instant::now();
            // SAFETY: the ring is borrowed until the stream is idle.
            unsafe { self.stream.upload(to, sample) }?;
            self.stream.sync()?;
            best = best.min(start.elapsed().as_secs_f64());
        }
        Ok(best / sample.len() as f64)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        _ = self.stream.sync();
    }
}
