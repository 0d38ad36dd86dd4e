//! Finds out whether a compiled grammar has a way in that has no way out.
//!
//! llguidance refuses a schema whose keywords contradict each other, but not one that contains itself without end.

use ahash::AHashMap;
use llguidance::earley::{CSymIdx, Parser};

/// Whether the grammar can reach a symbol that no finite text matches.
pub fn exist(parser: &mut Parser) -> bool {
    let grammar = parser.grammar();
    // Each rule's symbol, and the number of its parts that are not yet known to end.
    let mut rules: Vec<(CSymIdx, usize)> = Vec::new();
    let mut uses = AHashMap::from([(grammar.start(), Vec::new())]);
    let (mut open, mut ending, mut lexemes) = (vec![grammar.start()], Vec::new(), Vec::new());
    while let Some(symbol) = open.pop() {
        let data = grammar.sym_data(symbol);
        lexemes.extend(data.lexeme);
        if data.lexeme.is_some() || data.is_nullable || !data.cond_nullable.is_empty() {
            ending.push(symbol);
        }
        for &rule in &data.rules {
            let (parts, ..) = grammar.rule_rhs(rule);
            for &part in parts {
                open.extend((!uses.contains_key(&part)).then_some(part));
                uses.entry(part).or_default().push(rules.len());
            }
            rules.push((symbol, parts.len()));
        }
    }
    while let Some(symbol) = ending.pop() {
        for rule in uses.remove(&symbol).unwrap_or_default() {
            let (symbol, unknown) = &mut rules[rule];
            *unknown -= 1;
            ending.extend((*unknown == 0).then_some(*symbol));
        }
    }
    let none = grammar.lexer_spec().alloc_lexeme_set();
    !uses.is_empty()
        || parser.with_recognizer(|recognizer| {
            lexemes.into_iter().any(|lexeme| {
                let mut only = none.clone();
                only.add(lexeme);
                recognizer.lexer_mut().start_state(&only).is_dead()
            })
        })
}
