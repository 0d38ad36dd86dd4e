//! Follows a reply through its thinking into its answer, and says at each step which tokens may come next.
//!
//! Thinking is free text, for which masks would be costly and all alike. So the grammar sees only its markers.

use std::sync::Arc;

use hearth_engine::Constraint;
use hearth_plugin::CallForm;

use super::Rules;
use super::lexicon::brief;
use super::matcher::Matcher;
use crate::ToolChoice;
use crate::codec::Codec;
use crate::prompt::Start;

/// More forced bytes than the guesses of one step can spell.
const MOST_FORCED: usize = 128;

/// A compiled grammar.
pub struct Grammar {
    pub matcher: Matcher,
    /// The spellings of the marker that it waits for, its own first. Without any, it binds the whole answer.
    pub triggers: Vec<String>,
    /// Whether it has the markers of thinking in it.
    pub has_thinking: bool,
}

/// The constraint on one reply.
pub struct Guide {
    codec: Arc<Codec>,
    grammar: Option<Grammar>,
    phase: Phase,
    /// The end of what has been written in this phase, in which markers are looked for.
    seen: Vec<u8>,
    open: String,
    close: String,
    /// The start of a call, which ends the thinking too.
    call: String,
    /// The tokens that are forced, once `spent` reaches `budget`.
    closing: Vec<u32>,
    spent: usize,
    budget: usize,
    mask: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// It is not yet clear whether the model thinks.
    Start,
    Thinking,
    Answer,
}

impl Guide {
    pub fn new(codec: Arc<Codec>, rules: &Rules, grammar: Option<Grammar>) -> crate::Result<Self> {
        let Rules { chat, calls, start, budget, .. } = *rules;
        let markers = codec.dialect.thinking.clone().unwrap_or_default();
        let may_open = grammar.as_ref().is_none_or(|grammar| grammar.has_thinking || !grammar.triggers.is_empty());
        let may_call = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None && !calls.open.is_empty();
        let first_sign = match &calls.form {
            CallForm::Json { .. } => "{",
            CallForm::Tagged(tags) => &tags.call_open,
            CallForm::Named { name_open, .. } => name_open,
            CallForm::Python => "[",
        };
        Ok(Self {
            phase: match start {
                Start::Thinking => Phase::Thinking,
                Start::Open | Start::Closed if may_open && !markers.open.is_empty() => Phase::Start,
                _ => Phase::Answer,
            },
            seen: Vec::new(),
            open: markers.open.trim().into(),
            close: markers.close.trim().into(),
            call: if may_call { format!("{}{first_sign}", calls.open) } else { String::new() },
            closing: codec.tokenizer.encode_with(markers.close.trim_end(), false, |plain| plain.into())?,
            spent: 0,
            mask: Vec::new(),
            budget,
            grammar,
            codec,
        })
    }

    /// The matcher, if it is in force.
    fn bound(&mut self) -> Option<&mut Matcher> {
        self.grammar.as_mut().filter(|grammar| grammar.triggers.is_empty()).map(|grammar| &mut grammar.matcher)
    }

    /// Tokens that tell the matcher of `text`, which was written while it was not looking.
    fn spell(&self, text: &[u8]) -> Vec<u32> {
        let Ok(lexicon) = self.codec.lexicon() else { return Vec::new() };
        let parts = self.codec.tokenizer.split(text);
        parts.flat_map(|(plain, special)| lexicon.spell(&text[plain]).into_iter().chain(special)).collect()
    }

    /// The same for the end of the thinking, and for the start of the answer that came in the same token.
    fn spell_answer(&self, start: &[u8]) -> Vec<u32> {
        let marked = self.grammar.as_ref().is_some_and(|grammar| grammar.has_thinking);
        self.spell(&[if marked { self.close.as_bytes() } else { &[] }, start.trim_ascii_start()].concat())
    }

    /// While an answer is owed, thinking may neither end the reply, nor close with a token that runs on into
    /// something that the grammar refuses.
    fn barred_in_thinking(&mut self) -> Vec<u32> {
        let (codec, close) = (self.codec.clone(), self.close.clone().into_bytes());
        let mut barred = codec.tokenizer.stops.clone();
        let Some(begun) = (1..close.len()).rfind(|&length| self.seen.ends_with(&close[..length])) else {
            return barred;
        };
        for (id, _, bytes) in codec.tokenizer.vocabulary.iter() {
            let Some(answer) = bytes.strip_prefix(&close[begun..]) else { continue };
            let tokens = self.spell_answer(answer);
            let fitting = self.bound().and_then(|matcher| matcher.current.validate_tokens(&tokens).ok());
            barred.extend((fitting != Some(tokens.len())).then_some(id));
        }
        barred
    }

    fn find(&self, marker: &str) -> Option<usize> {
        self.seen.windows(marker.len().max(1)).position(|window| window == marker.as_bytes())
    }

    fn consume(&mut self, tokens: impl FnOnce(&Self) -> Vec<u32>) -> Result<(), String> {
        let tokens = if self.bound().is_some() { tokens(self) } else { Vec::new() };
        self.bound().map_or(Ok(()), |matcher| matcher.consume(&tokens))
    }
}

impl Constraint for Guide {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        let words = self.codec.tokenizer.vocabulary.len().div_ceil(32);
        let forced = self.spent.checked_sub(self.budget).and_then(|at| self.closing.get(at).copied());
        let thinking = self.phase == Phase::Thinking;
        let (others, exceptions) = match (forced.filter(|_| thinking), self.bound()) {
            (Some(token), _) => (0, vec![token]),
            (None, None) => return Ok(None),
            (None, Some(_)) if thinking => (u32::MAX, self.barred_in_thinking()),
            (None, Some(matcher)) => {
                self.mask = matcher.current.compute_mask_or_eos().map_err(brief)?.as_slice().into();
                return Ok(Some(&self.mask));
            }
        };
        self.mask = vec![others; words];
        for token in exceptions {
            let (word, bit) = (&mut self.mask[token as usize / 32], 1 << (token % 32));
            *word = *word & !bit | !others & bit;
        }
        Ok(Some(&self.mask))
    }

    fn forced(&mut self) -> Vec<u32> {
        if self.phase == Phase::Thinking {
            return self
                .spent
                .checked_sub(self.budget)
                .and_then(|at| self.closing.get(at..))
                .unwrap_or_default()
                .into();
        }
        let bytes = self.bound().map(Matcher::forced).unwrap_or_default();
        // The text ends at a special token, which is marked with a byte that UTF-8 lacks.
        let Some(text) = bytes[..bytes.len().min(MOST_FORCED)].utf8_chunks().next() else { return Vec::new() };
        self.codec.tokenizer.encode_with(text.valid(), false, |plain| plain.into()).unwrap_or_default()
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        if self.phase == Phase::Thinking {
            self.spent += 1;
        } else {
            self.consume(|_| vec![token])?;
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
        if self.phase == Phase::Thinking
            && let Some(answer) = self.find(&self.close).map(|at| at + self.close.len()).or(self.find(&self.call))
        {
            self.phase = Phase::Answer;
            self.seen.drain(..answer);
            self.consume(|guide| guide.spell_answer(&guide.seen))?;
        }
        let triggers = self.grammar.as_ref().map_or(&[][..], |grammar| &grammar.triggers);
        let longest = triggers.iter().chain([&self.open, &self.close, &self.call]).map(String::len).max().unwrap_or(0);
        if self.phase == Phase::Answer
            && let Some(end) = triggers.iter().find_map(|trigger| Some(self.find(trigger)? + trigger.len()))
        {
            let call = [triggers[0].as_bytes(), &self.seen[end..]].concat();
            self.grammar.iter_mut().for_each(|grammar| grammar.triggers.clear());
            self.consume(|guide| guide.spell(&call))?;
        }
        self.seen.drain(..self.seen.len().saturating_sub(longest));
        Ok(())
    }
}
