//! A model's own guesses at the token after the next.

use serde::{Deserialize, Serialize};

use crate::{Builder, Graph, Header, Id, Layer, Op, Result, Trunk, Value};

/// A small graph from a token, and the hidden state that led to it, to logits for the token after it. It has state of
/// its own, for every token of the sequence. It only ever guesses, so it cannot change a reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Draft {
    /// The first is the model's embedding, the second [`Op::Hidden`], and the last gives the logits.
    pub ops: Vec<Op>,
    /// The op of the model's head whose result, at the token before, is the hidden state. Before the first it is zero.
    pub hidden: Id,
    /// The op among `ops` that stands in for that in a further guess. The ops after it read nothing earlier.
    pub carry: Id,
}

impl Trunk {
    /// Gives a graph that ends in [`Trunk::logits`] the file's multi-token prediction block, if it has one. `block` is
    /// that layer's work on the residual stream.
    pub fn with_draft(
        &self,
        header: &Header,
        graph: Graph,
        block: impl for<'g> FnOnce(&Layer, Value<'g>) -> Result<Value<'g>>,
    ) -> Result<Graph> {
        let (layer, width, g) = (header.layer(self.layers), self.width, Builder::default());
        let Some(join) = layer.optional_weight("nextn.eh_proj", [2 * width, width])? else { return Ok(graph) };
        let (token, hidden) = (g.embed(self.embedding.clone()), g.hidden());
        let x = self.norm(&layer, "nextn.enorm", token)?.linear(join.columns(0..width))
            + self.norm(&layer, "nextn.hnorm", hidden)?.linear(join.columns(width..2 * width));
        let norm = layer.optional_weight("nextn.shared_head_norm", [width])?.unwrap_or(self.output_norm.clone());
        let logits = block(&layer, x)?.rms_norm(width, norm, self.epsilon).linear(self.output.clone());
        let ops = g.finish(logits, graph.context, vec![]).ops;
        Ok(Graph { draft: Some(Draft { hidden: graph.ops.len() - 2, carry: ops.len() - 2, ops }), ..graph })
    }
}
