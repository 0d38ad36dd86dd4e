//! An emulated stream: a thread that works through what is queued.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;
use std::{mem, thread};

use super::kernel::{Call, Processor, Stage};
use crate::{Error, Result};

/// When some work ended, once it has.
pub type Mark = Arc<OnceLock<Instant>>;

pub enum Work {
    Launch(Call),
    Copy { to: u64, from: u64, bytes: usize },
    Fill { to: u64, byte: u8, bytes: usize },
    Wait(Mark),
}

pub struct Queue {
    sender: mpsc::Sender<(Arc<[Work]>, Mark)>,
    /// The end of all that is queued.
    pub last: Mark,
    /// The graph so far, while one is captured.
    pub captured: Option<Vec<Work>>,
}

impl Queue {
    /// As on a card, the first failure loses the device: it goes into `lost`, and no stream works any more.
    pub fn start(lost: Arc<OnceLock<Error>>) -> Result<Queue> {
        let (sender, receiver) = mpsc::channel::<(Arc<[Work]>, Mark)>();
        let mut processors = (Processor::new()?, Processor::new()?);
        thread::spawn(move || {
            for (work, mark) in receiver {
                if lost.get().is_none()
                    && let Err(error) = run(&work, &mut processors)
                {
                    lost.get_or_init(|| error);
                }
                mark.get_or_init(Instant::now);
            }
        });
        Ok(Queue { sender, last: Arc::new(Instant::now().into()), captured: None })
    }

    pub fn push(&mut self, work: Work) {
        match &mut self.captured {
            Some(graph) => graph.push(work),
            None => _ = self.submit(Arc::new([work])),
        }
    }

    pub fn submit(&mut self, work: Arc<[Work]>) -> Mark {
        self.last = Mark::default();
        self.sender.send((work, self.last.clone())).expect("the thread lives as long as the sender");
        self.last.clone()
    }
}

/// In a graph, a dependent launch starts before the kernel before it does, so what it touches too early shows.
fn run(work: &[Work], (current, ahead): &mut (Processor, Processor)) -> Result<()> {
    let mut begun = None;
    for (index, item) in work.iter().enumerate() {
        match *item {
            Work::Launch(ref call) => {
                let (stage, turn) = begun.take().unwrap_or_else(|| (Stage::Whole, call.take_turn()));
                if let Some(Work::Launch(next)) = work.get(index + 1)
                    && next.launch.dependent
                    && (turn.is_none() || !Arc::ptr_eq(&call.module, &next.module))
                {
                    begun = Some((Stage::Rest, next.take_turn()));
                    ahead.run(next, Stage::Early)?;
                }
                current.run(call, stage)?;
                mem::swap(current, ahead);
            }
            // SAFETY: the driver checked the device's side of these two, and callers vouch for the host's.
            Work::Copy { to, from, bytes } => unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) },
            // SAFETY: as above.
            Work::Fill { to, byte, bytes } => unsafe { (to as *mut u8).write_bytes(byte, bytes) },
            Work::Wait(ref mark) => _ = mark.wait(),
        }
    }
    Ok(())
}
