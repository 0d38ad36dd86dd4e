//! Gives an assistant's messages back the reasoning that a client left out of them, or left in their text.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::Arc;

use hearth_plugin::Thinking;

use crate::recent::Recent;
use crate::{Message, Role};

/// The reasoning of recent replies. Each is found by the whole conversation up to and including its answer, so it
/// returns only to a client that has all of that.
pub struct Memory {
    thoughts: Recent<u64, Arc<str>>,
    secret: RandomState,
}

/// The hash of a conversation so far.
#[derive(Clone)]
pub struct Thread(DefaultHasher);

impl Thread {
    /// Clients trim text and rewrite arguments, so neither white space nor arguments count.
    fn add(&mut self, message: &Message) -> u64 {
        (message.role as u8, message.text.trim(), message.calls.len()).hash(&mut self.0);
        message.calls.iter().for_each(|call| call.name.hash(&mut self.0));
        self.0.finish()
    }
}

impl Memory {
    pub fn new() -> Self {
        Self { thoughts: Recent::new(), secret: RandomState::new() }
    }

    /// Fills in what is remembered, and returns the thread that the next reply continues.
    pub fn recall(&self, messages: &mut [Message]) -> Thread {
        let mut thread = Thread(self.secret.build_hasher());
        for message in messages {
            let key = thread.add(message);
            if message.role == Role::Assistant && message.thinking.as_deref().is_none_or(str::is_empty) {
                message.thinking = Some(self.thoughts.get(&key).as_deref().unwrap_or_default().into());
            }
        }
        thread
    }

    pub fn keep(&self, mut thread: Thread, reply: &Message) {
        if let Some(thinking) = &reply.thinking {
            self.thoughts.insert(thread.add(reply), thinking.as_str().into(), thinking.len());
        }
    }
}

/// Moves reasoning that stands between its markers at the start of an assistant's text to where it belongs.
pub fn separate(message: &mut Message, markers: &Thinking) {
    if message.role == Role::Assistant
        && message.thinking.is_none()
        && let Some(rest) = message.text.trim_start().strip_prefix(markers.open.trim())
        && let Some((thinking, answer)) = rest.split_once(markers.close.trim())
    {
        message.thinking = Some(thinking.trim().into());
        message.text = answer.trim_start_matches('\n').into();
    }
}
