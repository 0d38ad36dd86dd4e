//! Turns a request into what the engine needs and the reader of its reply, or refuses it.

use std::collections::HashMap;
use std::sync::Arc;

use hearth_engine::Constraint;
use hearth_plugin::Calls;

use crate::codec::Codec;
use crate::guide::{self, Rules};
use crate::parse::{CallParser, Parser};
use crate::prompt::memory::{Thread, separate};
use crate::prompt::{Options, Prompt, Start};
use crate::reader::Reader;
use crate::text::Stops;
use crate::{Chat, Error, Format, Input, Message, ModelSettings, Request, Result, Role, ToolChoice};

/// A request that is ready to run.
pub struct Prepared {
    pub prompt: Prompt,
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub sampling: hearth_engine::Sampling,
    pub constraint: Option<Box<dyn Constraint>>,
    pub score_prompt: bool,
    pub reader: Reader,
}

/// Prepares requests for one model.
pub struct Preparer<'a> {
    pub codec: &'a Arc<Codec>,
    pub settings: &'a ModelSettings,
    /// The most tokens in prompt and reply together.
    pub context: usize,
}

/// A request's input, with all that its fields and the settings decide about it.
#[derive(Default)]
struct Settled {
    /// Empty for a completion.
    chat: Chat,
    options: Options,
    thread: Option<Thread>,
    prompt: Prompt,
}

impl Preparer<'_> {
    /// The whole prompt, however long.
    pub fn prompt(&self, input: Input) -> Result<Prompt> {
        Ok(self.settle(input)?.prompt)
    }

    pub fn prepare(&self, request: Request) -> Result<Prepared> {
        let codec = self.codec;
        let (stops, is_chat) = (Stops::new(request.stop)?, matches!(request.input, Input::Chat(_)));
        let mut settled = self.settle(request.input)?;
        let wanted = request.max_tokens.unwrap_or(usize::MAX);
        let maximum = self.context;
        if settled.prompt.tokens.len() > maximum && is_chat && self.settings.drop_oldest {
            let shorter = self.drop_oldest(&settled, self.context - wanted.min(self.context / 4))?;
            settled.prompt = if shorter.tokens.len() <= maximum { shorter } else { settled.prompt };
        }
        let Settled { chat, options, thread, prompt } = settled;
        if prompt.tokens.len() > maximum {
            return Err(Error::Overflow { prompt: prompt.tokens.len(), maximum });
        }
        let max_tokens = wanted.min(self.context - prompt.tokens.len());

        let calls = if is_chat { &codec.prompter()?.calls } else { &Calls::default() };
        let budget = if options.thinking == Some(false) { 0 } else { self.budget(&chat, max_tokens) };
        let rules = Rules { chat: &chat, calls, format: &request.format, start: prompt.start, budget };
        let constraint = guide::constraint(codec, &rules)?;

        let mut logit_bias = request.logit_bias;
        // A model that has called tools may call again when there are none, and that is markup too.
        let expects_calls = !chat.tools.is_empty() || chat.messages.iter().any(|message| !message.calls.is_empty());
        let barred = chat.tools.is_empty() || chat.tool_choice == ToolChoice::None;
        if expects_calls && barred {
            let opener = codec.tokenizer.split(calls.open.as_bytes()).find_map(|(_, special)| special);
            // Where thinking starts with the same token, calls can only be dropped.
            let thinks = |id: &u32| {
                codec
                    .dialect
                    .thinking
                    .iter()
                    .any(|it| it.open.as_bytes().starts_with(codec.tokenizer.vocabulary.bytes(*id)))
            };
            logit_bias.extend(opener.filter(|id| !thinks(id)).map(|id| (id, f32::NEG_INFINITY)));
        }
        let mut reader = Reader::new(codec.clone(), stops, &prompt.tokens, request.echo && !is_chat);
        let score_prompt = request.echo && !is_chat && request.logprobs.is_some();
        reader.score_from(prompt.tokens.first().copied().filter(|_| score_prompt));
        if is_chat {
            let single = chat.single_call || matches!(chat.tool_choice, ToolChoice::Named(_));
            let most_calls = if barred {
                0
            } else if single {
                1
            } else {
                usize::MAX
            };
            let parses_calls = expects_calls && !(barred && calls.open.is_empty());
            let calls = parses_calls.then(|| CallParser::new(calls.clone(), chat.tools));
            let parser =
                Parser::new(codec.dialect.thinking.clone(), calls, prompt.start, request.format != Format::Text);
            reader.converse(parser, most_calls, thread, prompt.start != Start::Answer);
        }

        let chosen = request.sampling.or(self.settings.sampling).or(codec.sampling);
        let neutral = hearth_engine::Sampling::default();
        let sampling = hearth_engine::Sampling {
            temperature: chosen.temperature.unwrap_or(neutral.temperature),
            top_k: chosen.top_k.unwrap_or(neutral.top_k),
            top_p: chosen.top_p.unwrap_or(neutral.top_p),
            min_p: chosen.min_p.unwrap_or(neutral.min_p),
            repeat_penalty: chosen.repeat_penalty.unwrap_or(neutral.repeat_penalty),
            presence_penalty: chosen.presence_penalty.unwrap_or(neutral.presence_penalty),
            frequency_penalty: chosen.frequency_penalty.unwrap_or(neutral.frequency_penalty),
            seed: request.seed,
            logit_bias,
            ..neutral
        };
        let endless = request.ignore_eos && request.format == Format::Text && !expects_calls;
        let stop_tokens = if endless { Vec::new() } else { codec.tokenizer.stops.clone() };
        Ok(Prepared { prompt, max_tokens, stop_tokens, sampling, constraint, score_prompt, reader })
    }

    fn settle(&self, input: Input) -> Result<Settled> {
        let tokenizer = &self.codec.tokenizer;
        let raw = |tokens| Settled { prompt: Prompt { tokens, ..Prompt::default() }, ..Settled::default() };
        let mut chat = match input {
            Input::Chat(chat) => chat,
            Input::Text(text) => return Ok(raw(tokenizer.begin(tokenizer.encode(&text)?))),
            Input::Tokens(tokens) => return Ok(raw(tokens)),
        };
        let options = self.options(&chat);
        order_results(&mut chat.messages);
        if let Some(markers) = &self.codec.dialect.thinking {
            chat.messages.iter_mut().for_each(|message| separate(message, markers));
        }
        let thread = options.preserve_thinking.then(|| self.codec.memory.recall(&mut chat.messages));
        let messages: Vec<&Message> = chat.messages.iter().collect();
        let prompt = self.codec.prompter()?.prompt(tokenizer, &chat, &messages, &options)?;
        Ok(Settled { chat, options, thread, prompt })
    }

    /// A request's own fields come first, then its template variables, then the model's settings.
    fn options(&self, chat: &Chat) -> Options {
        let (asked, settings) = (&chat.thinking, self.settings);
        let mut variables = settings.template_kwargs.clone();
        variables.extend(chat.template_kwargs.clone());
        let markers = self.codec.dialect.thinking.as_ref();
        let switches = [markers.and_then(|markers| markers.switch.as_deref()), Some("enable_thinking")];
        let switched =
            |given: &serde_json::Map<_, _>| switches.iter().flatten().find_map(|&name| given.get(name)?.as_bool());
        let none = asked.budget == Some(0) || asked.effort.as_deref() == Some("none");
        let thinking = if none { Some(false) } else { asked.enabled.or(switched(&chat.template_kwargs)) };
        let thinking = thinking.or(settings.thinking).or(switched(&settings.template_kwargs));
        // Some templates think at any effort, whatever their switch says.
        let effort = asked.effort.clone().filter(|_| thinking != Some(false));
        let preserve = variables.get("preserve_thinking").and_then(|flag| flag.as_bool());
        let preserve_thinking = markers.is_some() && preserve.unwrap_or(settings.preserve_thinking);
        Options { thinking, effort, preserve_thinking, variables }
    }

    /// The most tokens of thinking in a reply of `max_tokens`.
    fn budget(&self, chat: &Chat, max_tokens: usize) -> usize {
        let by_effort = match chat.thinking.effort.as_deref() {
            Some("minimal") => Some(256),
            Some("low") => Some(2048),
            Some("medium") => Some(8192),
            _ => None,
        };
        let answer = (max_tokens / 4).clamp(256, 8192).min(max_tokens.div_ceil(2));
        let asked = chat.thinking.budget.or(by_effort.into_iter().chain(self.settings.thinking_budget).min());
        asked.unwrap_or(usize::MAX).min(max_tokens - answer)
    }

    /// Drops the oldest turns until the prompt has at most `target` tokens, or only the last turn is left. A turn
    /// is a user's message and all up to the next; the leading system messages stay.
    fn drop_oldest(&self, Settled { chat, options, .. }: &Settled, target: usize) -> Result<Prompt> {
        let messages = &chat.messages;
        let head = messages.iter().take_while(|message| message.role == Role::System).count();
        let last = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(head);
        // Each new cut costs a reading of the whole prompt. So cuts lie about a quarter of the context apart, at
        // places that do not move as the conversation grows.
        let (mut cuts, mut bytes) = (Vec::new(), 0);
        for (index, message) in messages.iter().enumerate().take(last).skip(head) {
            if message.role == Role::User && bytes >= self.context {
                cuts.push(index);
                bytes = 0;
            }
            bytes += message.text.len() + message.calls.iter().map(|call| call.arguments.len()).sum::<usize>();
        }
        let from = |cut: usize| {
            let kept: Vec<&Message> = messages[..head].iter().chain(&messages[cut..]).collect();
            self.codec.prompter()?.prompt(&self.codec.tokenizer, chat, &kept, options)
        };
        let fitting = cuts.partition_point(|&cut| from(cut).is_ok_and(|prompt| prompt.tokens.len() > target));
        from(cuts.get(fitting).copied().unwrap_or(last))
    }
}

/// Agents send the results of parallel calls as they finish, but most templates pair results with calls by position.
fn order_results(messages: &mut [Message]) {
    for run in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let [Message { calls, .. }, results @ ..] = run else { continue };
        let places: HashMap<&str, usize> = calls.iter().map(|call| call.id.as_str()).zip(0..).collect();
        // Where ids repeat, the order is all there is to go by.
        if places.len() == calls.len() {
            results.sort_by_key(|result| places.get(result.call_id.as_deref()?).copied());
        }
    }
}
