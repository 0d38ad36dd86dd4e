//! Works out a constraint's next mask on a thread of its own, while the model computes the logits that it is for.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::{io, thread};

use hearth_engine::Constraint;

type Mask = Result<Option<Vec<u32>>, String>;

/// A constraint whose work overlaps the engine's step. Its thread ends when it is dropped.
pub struct Ahead {
    tokens: Sender<u32>,
    masks: Receiver<Mask>,
    /// The masks that have been ordered and not yet fetched: one at the start, and one for each token.
    due: usize,
    mask: Option<Vec<u32>>,
}

impl Ahead {
    pub fn new(mut inner: impl Constraint + 'static) -> io::Result<Self> {
        let ((tokens, accepted), (results, masks)) = (channel(), channel());
        thread::Builder::new().name("grammar".into()).spawn(move || {
            let mut state = Ok(());
            while results.send(state.and_then(|()| Ok(inner.allowed()?.map(<[u32]>::to_vec)))).is_ok() {
                let Ok(token) = accepted.recv() else { break };
                state = inner.accept(token);
            }
        })?;
        Ok(Self { tokens, masks, due: 1, mask: None })
    }
}

impl Constraint for Ahead {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        for _ in 0..std::mem::take(&mut self.due) {
            self.mask = self.masks.recv().map_err(|_| "the grammar's thread has ended")??;
        }
        Ok(self.mask.as_deref())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.due += 1;
        self.tokens.send(token).map_err(|_| "the grammar's thread has ended".into())
    }
}
