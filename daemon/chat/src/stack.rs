//! A large stack for work that recurses as deep as its input nests: templates and grammars.

use std::thread;

use crate::{Error, Result};

/// Its pages cost nothing until they are used.
const STACK: usize = 256 << 20;

/// Does `work` on a thread named `what`, and waits for it.
pub fn roomy<T: Send>(what: &str, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name(what.into()).stack_size(STACK).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| Error::Engine(format!("cannot start a thread: {error}")))?;
        thread.join().map_err(|_| Error::Model(format!("the {what} made its interpreter fail")))?
    })
}
