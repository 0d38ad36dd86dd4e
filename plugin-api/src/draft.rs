//! A model's own guesses at the token after the next.

use serde::{Deserialize, Serialize};

use crate::{Builder, Error, Graph, Header, Id, Layer, Op, Result, Trunk, Value};

/// A small graph from a token, and the hidden state that led to it, to logits for the token after it. It only ever
/// guesses, so it cannot change a reply.
///
/// It is either one layer with state of its own, for every token of the sequence, or has no state and reads the
/// model's through [`Op::Recall`]. In the second kind, all guesses of a chain stand at the position of the first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Draft {
    /// The first is the model's embedding, the second [`Op::Hidden`], and the last gives the logits.
    pub ops: Vec<Op>,
    /// The op of the model whose result, at the token before, is the hidden state: the residual between two layers, or
    /// one of the head. Before the first token it is zero.
    pub hidden: Id,
    /// The op among `ops` that stands in for that in a further guess. Of the ops up to it, those after it read only
    /// one: this, or the one before it if this reads no other.
    pub carry: Id,
}

impl Graph {
    /// The last [`Op::RmsNorm`] over runs of `size` values, and its input: the usual hidden states of a [`Draft`].
    pub fn last_norm(&self, size: usize) -> Result<[Id; 2]> {
        let found = self.ops.iter().enumerate().rev().find_map(|(id, op)| match *op {
            Op::RmsNorm { x, size: own, .. } if own == size => Some([id, x]),
            _ => None,
        });
        found.ok_or_else(|| Error(format!("the model has no norm over {size} values")))
    }
}

impl Trunk {
    /// Gives a graph that ends in [`Trunk::logits`] the multi-token prediction block of a file, if that has one. `block`
    /// is that layer's work on the residual stream.
    pub fn with_draft(
        &self,
        file: &Header,
        graph: Graph,
        block: impl for<'g> FnOnce(&Layer, Value<'g>) -> Result<Value<'g>>,
    ) -> Result<Graph> {
        let (layer, g) = (file.layer(self.layers), Builder::default());
        let Some(x) = self.draft_input(&g, &layer, 1)? else { return Ok(graph) };
        let ([hidden, _], carry) = (graph.last_norm(self.width)?, self.draft_norm(&layer, block(&layer, x)?)?);
        Ok(Graph { draft: Some(g.finish_draft(hidden, carry, carry.linear(self.output.clone()))), ..graph })
    }

    /// Begins a multi-token prediction block, if `layer` is one: joins the token to each stream of the hidden state.
    pub fn draft_input<'g>(&self, g: &'g Builder, layer: &Layer, streams: usize) -> Result<Option<Value<'g>>> {
        let width = self.width;
        let Some(join) = layer.optional_weight("nextn.eh_proj", [2 * width, width])? else { return Ok(None) };
        let (token, hidden) = (g.embed(self.embedding.clone()), g.hidden());
        let token = self.norm(layer, "nextn.enorm", token)?.linear(join.columns(0..width));
        // The streams may share the norm's weight.
        let norm = layer.weight("nextn.hnorm", [streams * width]).or_else(|error| {
            [1, streams].into_iter().find_map(|rows| layer.weight("nextn.hnorm", [width, rows]).ok()).ok_or(error)
        })?;
        let (hidden, join) = (hidden.rms_norm(width, norm, self.epsilon), join.columns(width..2 * width));
        Ok(Some(match streams {
            1 => token + hidden.linear(join),
            _ => token.repeat(streams, width) + hidden.linear_each(join),
        }))
    }

    /// The norm between such a block and the head.
    pub fn draft_norm<'g>(&self, layer: &Layer, x: Value<'g>) -> Result<Value<'g>> {
        let own = layer.optional_weight("nextn.shared_head_norm", [self.width])?;
        Ok(x.rms_norm(self.width, own.unwrap_or(self.output_norm.clone()), self.epsilon))
    }
}
