//! Gemma's draft model: a few narrow dense layers, in a file of their own, that attend over the model's keys and values.

use hearth_plugin::{Builder, Draft, Graph, Header, Op, Result, Trunk, refuse};

use crate::attention::Attentions;

pub fn draft(header: &Header, graph: &Graph, file: &Header) -> Result<Draft> {
    let (model, width) = (Trunk::read(header)?, file.size("embedding_length")?);
    let (theirs, serves) = (model.width, file.size("embedding_length_out")?);
    if serves != theirs {
        refuse!("it is for a model of width {serves}, and this one's is {theirs}");
    }
    let (layers, vocabulary) = (file.size("block_count")?, header.tensors[&model.embedding.tensor].shape.get(1));
    if layers > file.tensors.len() {
        refuse!("block_count is {layers}, in a file of {} tensors", file.tensors.len());
    }
    let (model_attentions, attentions) = (Attentions::read(header, model.layers)?, Attentions::read(file, layers)?);
    let trunk = Trunk {
        layers,
        width,
        epsilon: file.get("attention.layer_norm_rms_epsilon")?,
        output_norm: file.weight("output_norm", [width])?,
        output: file.weight("token_embd", [width, vocabulary.copied().unwrap_or(1)])?,
        ..model
    };
    let ids = Vec::from_iter((0..graph.ops.len()).filter(|&id| matches!(graph.ops[id], Op::Attention { .. })));

    let (g, join) = (Builder::default(), file.weight("nextn.pre_projection", [2 * theirs, width])?);
    let (token, hidden) = (g.embed(trunk.embedding.clone()), g.hidden());
    let token = (token * (theirs as f32).sqrt()).linear(join.columns(0..theirs));
    let x = token + hidden.linear(join.columns(theirs..2 * theirs));
    let x = crate::layers(&g, file, &trunk, None, None, x, |layer, index, x| {
        let source = attentions.source(index, &model_attentions)?;
        attentions.recall(&trunk, layer, index, x, ids[source])
    })?;
    let normed = x.rms_norm(width, trunk.output_norm.clone(), trunk.epsilon);
    let carry = normed.linear(file.weight("nextn.post_projection", [width, theirs])?);
    Ok(g.finish_draft(graph.last_norm(theirs)?[0], carry, normed.linear(trunk.output.clone())))
}
