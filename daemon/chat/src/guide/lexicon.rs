//! A vocabulary as llguidance needs it. Building one takes a while, so it waits for the first grammar.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::tokenizer::{Kind, Tokenizer};
use crate::{Error, Result};

/// Compiles grammars for one model.
pub struct Lexicon(ParserFactory);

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
        let mut factory = ParserFactory::new_simple(&environment)
            .map_err(|error| Error::Model(format!("the model's vocabulary cannot serve grammars: {error}")))?;
        // Verbose errors would quote the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// Compiles a grammar in llguidance's Lark syntax.
    pub fn compile(&self, grammar: String) -> Result<Matcher, String> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(grammar));
        Ok(Matcher::new(Ok(parser.map_err(brief)?)))
    }

    /// Tokens that spell `text`, which need not be whole characters.
    pub fn spell(&self, text: &[u8]) -> Vec<u32> {
        self.0.tok_env().tok_trie().greedy_tokenize(text)
    }
}

/// After its first line, an error of llguidance shows the generated grammar, which the client has never seen.
pub fn brief(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}
