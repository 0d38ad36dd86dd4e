//! Lays out all that stays on the card while a model is loaded, before any of it is allocated.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;

use super::arena::ALIGN;
use super::frame::Operand;
use crate::plan::Vector;

/// Weights and fixed buffers, at offsets in one allocation that starts out zero.
#[derive(Default)]
pub struct Dense {
    /// What is to be uploaded, and where to.
    pub contents: Vec<(usize, Bytes)>,
    /// The offset of each of those, by its address and length in RAM.
    placed: HashMap<(usize, usize), usize>,
    pub bytes: usize,
}

struct Decoded(Arc<[f32]>);

impl AsRef<[u8]> for Decoded {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Dense {
    /// The offset of `bytes` more bytes. Kernels may read a little past their end.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += (bytes + 16).next_multiple_of(ALIGN);
        offset
    }

    /// The place of these weights, which is the same however often they are asked for.
    pub fn place(&mut self, weights: &Bytes) -> Operand {
        let key = (weights.as_ptr() as usize, weights.len());
        if !self.placed.contains_key(&key) {
            let offset = self.reserve(weights.len());
            self.contents.push((offset, weights.clone()));
            self.placed.insert(key, offset);
        }
        Operand::Dense(self.placed[&key])
    }

    pub fn place_vector(&mut self, vector: &Vector) -> Operand {
        self.place(&Bytes::from_owner(Decoded(vector.clone())))
    }
}
