//! A vocabulary as llguidance needs it. Building one takes a while, so it waits for the first grammar.

use std::sync::Arc;

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, TokenParser};

use super::dead_ends;
use super::shortcut::{Groups, Shortcut};
use crate::tokenizer::{Kind, Tokenizer};
use crate::{Error, Result};

/// Begins llguidance's complaint about a schema that nothing fits, and ours.
pub const UNSATISFIABLE: &str = "Unsatisfiable schema";

/// Compiles grammars for one model.
pub struct Lexicon {
    factory: ParserFactory,
    groups: Arc<Groups>,
}

impl Lexicon {
    /// Control tokens, and the added tokens in `markup`, match no text: a grammar has to name them.
    pub fn new(tokenizer: &Tokenizer, markup: &[u32]) -> Result<Self> {
        let &end = tokenizer.stops.first().ok_or(Error::Model("the model has no token that ends a reply".into()))?;
        let word = |(id, kind, bytes): (u32, Kind, &[u8])| {
            let special = kind == Kind::Control || markup.contains(&id) || tokenizer.stops.contains(&id);
            if special { [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat() } else { bytes.to_vec() }
        };
        let words: Vec<Vec<u8>> = tokenizer.vocabulary.iter().map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(&tokenizer.stops);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new(&environment, Default::default(), &[])
            .map_err(|error| Error::Model(format!("the model's vocabulary cannot serve grammars: {error}")))?;
        // A mask that passes a limit fails its reply halfway, so a slow one is the lesser evil. llguidance's own
        // limits are passed by 500 optional properties, or by 1,000 tools.
        *factory.quiet().limits_mut() = ParserLimits {
            initial_lexer_fuel: 5_000_000,
            step_lexer_fuel: 5_000_000,
            max_items_in_row: 1 << 18,
            step_max_items: 1 << 23,
            // Verbose errors would quote the reply.
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { factory, groups: Groups::new(environment).into() })
    }

    /// Compiles a grammar in llguidance's Lark syntax.
    pub fn compile(&self, grammar: String) -> Result<Matcher, String> {
        let mut parser = self.parser(grammar)?;
        if dead_ends::exist(&mut parser.parser) {
            return Err(format!("{UNSATISFIABLE}: no finite value fits it, or some part of it"));
        }
        parser.bias_computer = Arc::new(Shortcut::new(self.groups.clone()));
        Ok(Matcher::new(Ok(parser)))
    }

    /// llguidance's own parser, which tries every token for each mask.
    pub fn parser(&self, grammar: String) -> Result<TokenParser, String> {
        self.factory.create_parser(TopLevelGrammar::from_lark(grammar)).map_err(brief)
    }

    /// Tokens that spell `text`, which need not be whole characters.
    pub fn spell(&self, text: &[u8]) -> Vec<u32> {
        self.factory.tok_env().tok_trie().greedy_tokenize(text)
    }
}

/// After its first line, an error of llguidance shows the generated grammar, which the client has never seen.
pub fn brief(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}
