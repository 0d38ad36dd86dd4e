//! How a model's text is cut into tokens, and how it marks up thinking and tool calls.
//!
//! Everything here is plain data with a default for each field, so it grows by addition. Markers are written with
//! the white space that the template gives them: the daemon forces exactly that, and accepts any when it parses.

use serde::{Deserialize, Serialize};

use crate::{Header, Meta};

/// What the daemon needs, beside a file's vocabulary and template, to hold a conversation with its model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dialect {
    /// How text becomes tokens. `None` where the plugin does not know the file's tokenizer: only ids are served.
    pub encoding: Option<Encoding>,
    /// Whether a prompt starts with the BOS token, in a file that does not say.
    pub add_bos: bool,
    /// Tokens that end a reply, beside those that the file names. Any that the vocabulary lacks are ignored.
    pub stop_tokens: Vec<String>,
    /// How reasoning is marked, if the model reasons.
    pub thinking: Option<Thinking>,
    /// How tool calls are written, if the template teaches them.
    pub calls: Option<Calls>,
    /// The makers' advice on sampling, for a file that carries none.
    pub sampling: Sampling,
}

/// An algorithm that cuts text into tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    /// Ranked merges of bytes, in a vocabulary spelled with GPT-2's alphabet.
    Bytes(Words),
    /// Ranked merges of characters, with `▁` for a space and byte tokens for unknown characters.
    Characters(Words),
    /// SentencePiece: like `Characters`, but the pair that makes the token of the highest score merges first.
    Scores,
}

/// The pre-tokenizer: how text is cut into the words within which tokens merge.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Words {
    /// Regular expressions, applied in turn; matches and the gaps between them all become words. The only
    /// look-around allowed is the customary ending `|\s+(?!\S)`, with or without a last `|\s+`.
    pub patterns: Vec<String>,
    /// A word that is itself a token skips the merges.
    pub whole: bool,
}

/// The markers around a model's reasoning.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thinking {
    /// Starts the reasoning, at the end of the prompt or at the start of the reply.
    pub open: String,
    /// Ends it.
    pub close: String,
    /// The template variable that switches it. Without one, the daemon turns it off by closing it in the prompt.
    pub switch: Option<String>,
    /// Markers that wrap the answer after the reasoning, and are dropped.
    pub answer: Option<[String; 2]>,
    /// Where reasoning and answer are messages of their own: the header that an answer must have, and then any others
    /// that may come before text. They are dropped.
    pub headers: Vec<String>,
}

/// The syntax of tool calls: blocks of `open`, calls, `close`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Calls {
    /// Starts a block. If empty, a call has no marker, and counts only where it is the start of the answer.
    pub open: String,
    /// Other spellings of `open` that the model is known to write.
    pub variants: Vec<String>,
    /// Ends a block; may be empty.
    pub close: String,
    /// What stands between two blocks, or after text and before the first.
    pub separator: String,
    /// Whether a block holds all the calls of a reply, instead of one. JSON calls then form a list.
    pub shared: bool,
    /// How one call is written.
    pub form: CallForm,
}

/// The syntax of one tool call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallForm {
    /// A JSON object that holds the tool's name under `name`.
    Json {
        /// The key of the arguments.
        arguments: String,
    },
    /// The name and each argument stand between markers; strings are bare and other values JSON.
    Tagged(Tags),
    /// The name, then one object of arguments.
    Named {
        /// Comes before the name.
        name_open: String,
        /// Comes between the name and the object; may be empty. The model may vary all but its last tag.
        name_close: String,
        /// If given, the object is not quite JSON: keys are bare, and strings stand unescaped between two of these.
        quote: Option<String>,
    },
    /// `name(key='text', other=1)`, in a list where the block is shared.
    Python,
}

impl Default for CallForm {
    fn default() -> Self {
        Self::Json { arguments: "arguments".into() }
    }
}

/// The markers of a tagged call, in the order in which they appear. Those of the call and the name may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tags {
    /// Before the tool's name.
    pub call_open: String,
    /// After the tool's name.
    pub name_close: String,
    /// Before an argument's name.
    pub key_open: String,
    /// Between its name and its value.
    pub key_close: String,
    /// Replaces `key_close` before a value that is not a string. Without it, the tool's schema gives the type.
    pub json_key_close: Option<String>,
    /// After the value.
    pub value_close: String,
    /// After the last argument.
    pub call_close: String,
}

/// Sampling settings, each of which may be left to a default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    /// Divides the logits; 0 is greedy.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the likeliest tokens that hold this share of the probability.
    pub top_p: Option<f32>,
    /// Keeps tokens at least this fraction as likely as the likeliest.
    pub min_p: Option<f32>,
    /// Divides the logits of tokens already seen; 1 is off.
    pub repeat_penalty: Option<f32>,
    /// Subtracted once from the logits of tokens already written.
    pub presence_penalty: Option<f32>,
    /// Subtracted for each time that a token was written.
    pub frequency_penalty: Option<f32>,
}

impl Sampling {
    /// These settings, with `other`'s for those that are not given.
    pub fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repeat_penalty: self.repeat_penalty.or(other.repeat_penalty),
            presence_penalty: self.presence_penalty.or(other.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(other.frequency_penalty),
        }
    }
}

impl Dialect {
    /// The conventions that many families share, as far as the file's template shows them: `<think>` tags, and calls
    /// within `<tool_call>` tags, as JSON or as `<function=…>` elements. A plugin starts here and adds its own.
    pub fn customary(header: &Header) -> Self {
        let template = header.chat_template();
        let thinking = template.contains("</think>").then(|| Thinking {
            open: "<think>\n".into(),
            close: "\n</think>\n\n".into(),
            switch: template.contains("enable_thinking").then(|| "enable_thinking".into()),
            ..Thinking::default()
        });
        let calls = template.contains("<tool_call>").then(|| {
            if !template.contains("<function=") {
                return Calls::customary();
            }
            let tags = Tags {
                call_open: "<function=".into(),
                name_close: ">\n".into(),
                key_open: "<parameter=".into(),
                key_close: ">\n".into(),
                json_key_close: None,
                value_close: "\n</parameter>\n".into(),
                call_close: "</function>\n".into(),
            };
            Calls { close: "</tool_call>".into(), form: CallForm::Tagged(tags), ..Calls::customary() }
        });
        Self { thinking, calls, ..Self::default() }
    }
}

impl Calls {
    /// The markers that start a block: `open`, then its variants.
    pub fn openers(&self) -> Vec<&str> {
        [&self.open].into_iter().chain(&self.variants).map(|marker| marker.trim()).collect()
    }

    /// The name and then `<arg_key>` and `<arg_value>` elements, within `<tool_call>` tags.
    pub fn key_value() -> Self {
        let tags = Tags {
            key_open: "<arg_key>".into(),
            key_close: "</arg_key><arg_value>".into(),
            value_close: "</arg_value>".into(),
            ..Tags::default()
        };
        Self {
            open: "<tool_call>".into(),
            close: "</tool_call>".into(),
            form: CallForm::Tagged(tags),
            ..Self::default()
        }
    }

    /// A JSON object within `<tool_call>` tags. A model whose dialect has no calls is taught these.
    pub fn customary() -> Self {
        Self { open: "<tool_call>\n".into(), close: "\n</tool_call>".into(), separator: "\n".into(), ..Self::default() }
    }
}

impl Words {
    /// A pattern for words that end where lower case turns to upper, each with one leading sign and any English
    /// contraction.
    pub fn cased() -> String {
        let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        let (sign, contraction) = (r"[^\r\n\p{L}\p{N}]?", "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))?");
        format!("{sign}{upper}*{lower}+{contraction}|{sign}{upper}+{lower}*{contraction}")
    }

    /// The split that most byte-level vocabularies use: English contractions, runs of `letters` (the inside of a
    /// character class) with one leading sign, up to `digits` digits, runs of punctuation, and white space.
    pub fn customary(letters: &str, digits: usize) -> Self {
        let contractions = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";
        let words = format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{{1,{digits}}}");
        let signs = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*");
        Self { patterns: vec![format!(r"{contractions}|{words}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+")], whole: false }
    }
}

impl Header {
    /// The file's chat template, or nothing if it has none.
    pub fn chat_template(&self) -> &str {
        self.tokenizer("chat_template")
    }

    /// The text under the key `tokenizer.<key>`, such as `ggml.pre`, or nothing if there is none.
    pub fn tokenizer(&self, key: &str) -> &str {
        match self.metadata.get(&format!("tokenizer.{key}")) {
            Some(Meta::Text(text)) => text,
            _ => "",
        }
    }
}
