//! Steers a reply token by token: ends its thinking when the budget is spent, and holds its answer to a grammar.

mod ahead;
mod grammar;
mod lexicon;
mod relax;

use std::sync::Arc;

use hearth_engine::Constraint;
use hearth_plugin::{CallForm, Calls};
use llguidance::Matcher;
use serde_json::json;

use self::ahead::Ahead;
use self::grammar::Shape;
pub use self::lexicon::Lexicon;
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
    let (lazy, offers_calls) = (lazy == Some(true), !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None);
    let opens = thinking.filter(|_| start == Start::Open && budget > 0 && !lazy);
    let compile = |shape| Shape { thinking: opens, ..shape }.compile(codec.lexicon()?, &codec.tokenizer);
    let mut matcher = shape.map(compile).transpose()?;
    if let (Some(matcher), Some(prefill), false) = (&mut matcher, &chat.prefill, lazy) {
        let fits = matcher.consume_tokens(&codec.lexicon()?.spell(prefill.as_bytes()));
        fits.map_err(|_| Error::Invalid("the prefill does not fit the form that the answer must have".into()))?;
    }
    if matcher.is_none() && thinking.is_none() {
        return Ok(None);
    }

    let (open, close) = thinking.map_or(("", ""), |markers| (markers.open.trim(), markers.close.trim_end()));
    let first_sign = match &calls.form {
        CallForm::Json { .. } => "{",
        CallForm::Tagged(tags) => &tags.call_open,
        CallForm::Named { name_open, .. } => name_open,
    };
    let guide = Guide {
        phase: match start {
            Start::Thinking => Phase::Thinking,
            _ if thinking.is_some() && (opens.is_some() || lazy || matcher.is_none()) => Phase::Start,
            _ => Phase::Answer,
        },
        open: open.into(),
        close: close.trim().into(),
        closing: codec.tokenizer.encode_with(close, false, |plain| plain.into())?,
        call: (offers_calls && !calls.open.is_empty()).then(|| format!("{}{first_sign}", calls.open)),
        trigger: lazy.then(|| calls.open.trim_end().into()),
        opened: opens.is_some(),
        codec: codec.clone(),
        seen: Vec::new(),
        spent: 0,
        mask: Vec::new(),
        budget,
        matcher,
    };
    if guide.matcher.is_none() {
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
    if free && (*choice == ToolChoice::None || !chat.tools.iter().any(|tool| tool.strict)) {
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
    Ok(Some((Shape { thinking: None, json, text: free && bare, tools, calls, single }, free && !bare)))
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// It is not yet clear whether the model thinks.
    Start,
    Thinking,
    Answer,
}

struct Guide {
    codec: Arc<Codec>,
    phase: Phase,
    /// The end of what has been written in this phase, in which markers are looked for.
    seen: Vec<u8>,
    open: String,
    close: String,
    /// The start of a call, which ends the thinking too.
    call: Option<String>,
    /// The tokens that are forced, once `spent` reaches `budget`.
    closing: Vec<u32>,
    spent: usize,
    budget: usize,
    matcher: Option<Matcher>,
    /// The marker for which the matcher waits.
    trigger: Option<String>,
    /// Whether the grammar has the markers of thinking in it.
    opened: bool,
    mask: Vec<u32>,
}

impl Guide {
    /// The matcher, if it is in force.
    fn bound(&mut self) -> Option<&mut Matcher> {
        self.matcher.as_mut().filter(|_| self.trigger.is_none())
    }

    /// Tells the matcher of text that was written while it was not looking.
    fn catch_up(&mut self, text: &[u8]) -> Result<(), String> {
        let codec = self.codec.clone();
        let Some(matcher) = self.bound() else { return Ok(()) };
        let lexicon = codec.lexicon().map_err(|error| error.to_string())?;
        let tokens =
            codec.tokenizer.split(text).flat_map(|(plain, id)| lexicon.spell(&text[plain]).into_iter().chain(id));
        matcher.consume_tokens(&tokens.collect::<Vec<_>>()).map_err(brief)
    }

    fn find(&self, marker: &str) -> Option<usize> {
        self.seen.windows(marker.len().max(1)).position(|window| window == marker.as_bytes())
    }
}

impl Constraint for Guide {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        let words = self.codec.tokenizer.vocabulary.len().div_ceil(32);
        let forced = self.spent.checked_sub(self.budget).and_then(|at| self.closing.get(at).copied());
        let thinking = self.phase == Phase::Thinking;
        match (forced.filter(|_| thinking), self.bound()) {
            (Some(token), _) => {
                self.mask = vec![0; words];
                self.mask[token as usize / 32] = 1 << (token % 32);
            }
            (None, None) => return Ok(None),
            // An answer is owed, so the reply may not end here.
            (None, Some(_)) if thinking => {
                self.mask = vec![u32::MAX; words];
                self.codec
                    .tokenizer
                    .stops
                    .iter()
                    .for_each(|&stop| self.mask[stop as usize / 32] &= !(1 << (stop % 32)));
            }
            (None, Some(matcher)) => self.mask = matcher.compute_mask_or_eos().map_err(brief)?.as_slice().into(),
        }
        Ok(Some(&self.mask))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        if self.phase == Phase::Thinking {
            self.spent += 1;
        } else if let Some(matcher) = self.bound() {
            matcher.consume_token(token).map_err(brief)?;
        }
        self.seen.extend(self.codec.tokenizer.vocabulary.bytes(token));
        if self.phase == Phase::Start {
            self.seen = self.seen.trim_ascii_start().into();
            if self.seen.starts_with(self.open.as_bytes()) {
                self.phase = Phase::Thinking;
            } else if !self.open.as_bytes().starts_with(&self.seen) {
                self.phase = Phase::Answer;
            }
        }
        if self.phase == Phase::Thinking {
            let closed = self.find(&self.close).map(|at| at + self.close.len());
            if let Some(answer) = closed.or_else(|| self.find(self.call.as_ref()?)) {
                self.phase = Phase::Answer;
                self.seen.drain(..answer);
                let close = if self.opened { self.close.as_bytes() } else { &[] };
                self.catch_up(&[close, self.seen.trim_ascii_start()].concat())?;
            }
        }
        if let Some(at) = self.trigger.as_ref().filter(|_| self.phase == Phase::Answer).and_then(|open| self.find(open))
        {
            self.trigger = None;
            let call = self.seen.split_off(at);
            self.catch_up(&call)?;
        }
        let markers = [Some(&self.open), Some(&self.close), self.call.as_ref()];
        let longest = markers.iter().flatten().map(|marker| marker.len()).max().unwrap_or(0);
        self.seen.drain(..self.seen.len().saturating_sub(longest));
        Ok(())
    }
}

fn brief(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}
