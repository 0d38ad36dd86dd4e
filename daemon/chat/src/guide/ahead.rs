//! Works out a constraint's next mask on a thread of its own, while the model computes the logits that it is for.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use hearth_engine::Constraint;

use crate::recent::lock;

/// A constraint whose work overlaps the engine's step. Its thread ends when it is dropped.
///
/// Where all cores are busy, the thread may not have run by the step's end. The engine then does the work itself
/// instead of waiting.
pub struct Ahead<C> {
    work: Arc<Mutex<Work<C>>>,
    wake: Sender<()>,
    mask: Option<Vec<u32>>,
    /// Worked out with each token, since the next step cannot be planned without it.
    forced: Vec<u32>,
}

struct Work<C> {
    inner: C,
    /// The next mask, once it is known.
    mask: Option<Result<Option<Vec<u32>>, String>>,
}

impl<C: Constraint> Work<C> {
    fn mask(&mut self) -> &Result<Option<Vec<u32>>, String> {
        self.mask.get_or_insert_with(|| Ok(self.inner.allowed()?.map(<[u32]>::to_vec)))
    }
}

impl<C: Constraint + 'static> Ahead<C> {
    pub fn new(inner: C) -> io::Result<Self> {
        let work = Arc::new(Mutex::new(Work { inner, mask: None }));
        let ((wake, woken), shared) = (channel(), work.clone());
        let run = move || [()].into_iter().chain(woken).for_each(|()| _ = lock(&shared).mask());
        thread::Builder::new().name("grammar".into()).spawn(run)?;
        Ok(Self { work, wake, mask: None, forced: Vec::new() })
    }
}

impl<C: Constraint> Constraint for Ahead<C> {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        self.mask = lock(&self.work).mask().clone()?;
        Ok(self.mask.as_deref())
    }

    fn forced(&mut self) -> Vec<u32> {
        self.forced.clone()
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        let mut work = lock(&self.work);
        work.inner.accept(token)?;
        (self.forced, work.mask) = (work.inner.forced(), None);
        drop(work);
        self.wake.send(()).map_err(|_| "the grammar's thread has failed".into())
    }
}
