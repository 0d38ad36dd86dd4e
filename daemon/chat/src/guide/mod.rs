//! Steers a reply token by token: ends its thinking when the budget is spent, and holds its answer to a grammar.

mod ahead;
mod compile;
mod dead_ends;
mod grammar;
mod lark;
mod lexicon;
mod matcher;
mod relax;
mod shortcut;
mod steer;

use std::sync::Arc;

use hearth_engine::Constraint;
use hearth_plugin::Calls;
use serde_json::json;

use self::ahead::Ahead;
use self::compile::Compiler;
use self::grammar::Shape;
pub use self::lexicon::Lexicon;
use self::steer::{Grammar, Guide};
use crate::codec::Codec;
use crate::prompt::Start;
use crate::{Chat, Error, Format, Result, ToolChoice};

/// What a request asks of its reply.
pub struct Rules<'a> {
    pub chat: &'a Chat,
    pub calls: &'a Calls,
    pub format: &'a Format,
    pub start: Start,
    /// The most tokens of thinking.
    pub budget: usize,
}

/// The constraint that keeps these rules, if they need one.
pub fn constraint(codec: &Arc<Codec>, rules: &Rules) -> Result<Option<Box<dyn Constraint>>> {
    let Rules { chat, calls, start, budget, .. } = *rules;
    let thinking = codec.dialect.thinking.as_ref().filter(|_| start != Start::Answer);
    let (shape, lazy) = shape(rules)?.unzip();
    let lazy = lazy == Some(true);
    let opens = thinking.filter(|_| start == Start::Open && budget > 0 && !lazy);
    let header = thinking.and_then(|thinking| thinking.headers.first()).map_or("", String::as_str);
    let compile = |shape| {
        Compiler { lexicon: codec.lexicon()?, tokenizer: &codec.tokenizer }.compile(Shape {
            thinking: opens,
            header,
            ..shape
        })
    };
    let mut matcher = shape.map(compile).transpose()?;
    if let (Some(matcher), Some(prefill), false) = (&mut matcher, &chat.prefill, lazy) {
        let fits = matcher.consume(&codec.lexicon()?.spell(prefill.as_bytes()));
        fits.map_err(|_| Error::Invalid("the prefill does not fit the form that the answer must have".into()))?;
    }
    if matcher.is_none() && thinking.is_none() {
        return Ok(None);
    }

    let has_grammar = matcher.is_some();
    let grammar = matcher.map(|matcher| Grammar {
        matcher,
        triggers: if lazy { calls.openers().into_iter().map(String::from).collect() } else { Vec::new() },
        has_thinking: opens.is_some(),
    });
    let guide = Guide::new(codec.clone(), rules, grammar)?;
    if !has_grammar {
        return Ok(Some(Box::new(guide)));
    }
    let ahead = Ahead::new(guide).map_err(|error| Error::Engine(format!("cannot start a thread: {error}")))?;
    Ok(Some(Box::new(ahead)))
}

/// The grammar that the answer needs, if any, and whether it is lazy: in force only from a call's marker on.
fn shape<'a>(&Rules { chat, calls, format, .. }: &Rules<'a>) -> Result<Option<(Shape<'a>, bool)>> {
    let mut json = match format {
        Format::Text => None,
        Format::Json => Some((json!({"type": "object"}), true)),
        Format::Schema { schema, strict } => Some((schema.clone(), *strict)),
    };
    let choice = &chat.tool_choice;
    let forced = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
    let free = json.is_none() && !forced;
    if free && (*choice == ToolChoice::None || !chat.tools.iter().any(|tool| tool.strict || tool.grammar.is_some())) {
        return Ok(None);
    }
    let mut tools = chat.tools.clone();
    match choice {
        ToolChoice::None => tools.clear(),
        ToolChoice::Named(name) => tools.retain(|tool| tool.name == *name),
        ToolChoice::Auto | ToolChoice::Required => {}
    }
    if forced && tools.is_empty() {
        return Err(Error::Invalid(match choice {
            ToolChoice::Named(name) => format!("tool_choice names {name:?}, which is not among the tools"),
            _ => "tool_choice asks for a call, but there are no tools".into(),
        }));
    }
    json.take_if(|_| forced);
    let (bare, single) = (calls.open.is_empty(), chat.single_call || matches!(choice, ToolChoice::Named(_)));
    Ok(Some((Shape { thinking: None, header: "", json, text: free && bare, tools, calls, single }, free && !bare)))
}
