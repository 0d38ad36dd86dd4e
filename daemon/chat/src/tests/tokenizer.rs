//! The tokenizer on vocabularies small enough to work out by hand.

use super::*;
use crate::text::Utf8;
use crate::tokenizer::Tokenizer;

fn pieces(tokenizer: &Tokenizer, text: &str) -> String {
    let pieces =
        tokenizer.encode(text).unwrap().into_iter().map(|id| tokenizer.piece(id).bytes.escape_ascii().to_string());
    pieces.collect::<Vec<_>>().join("|")
}

/// Seeded text of letters, marks, digits, signs, emoji and odd white space.
pub fn odd_text(random: &mut fastrand::Rng, parts: usize) -> String {
    let alphabet = "a|he|ll|Zoo|'s|'LL|é|e\u{301}|ß|字|漢字|かな|한|नमस्ते|ก็|😀|👩‍👩‍👧|🇩🇪|\
        7|2024|٣|½|.|...|();|->|_|\\|\"| | |  |    |\t|\n|\n\n|\r\n|\u{a0}|\u{3000}|\u{2028}|\u{200b}|\u{feff}|\u{b}";
    let alphabet: Vec<&str> = alphabet.split('|').collect();
    (0..parts).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
}

#[test]
fn bytes_merge_by_rank_within_words() {
    let tokenizer = &Model::with_template("").codec.tokenizer;
    assert_eq!(pieces(tokenizer, "hello lll"), "hell|o| |ll|l");
    assert_eq!(pieces(tokenizer, "a   b\n\n  "), r"a|  | |b|\n\n|  ");
    assert_eq!(pieces(tokenizer, "h<think>e<|im_end|>é"), r"h|<think>|e|<|im_end|>|\xc3|\xa9");
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_on_bytes() {
    let tokens = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"];
    let scores = [0., 0., 0., -9., -9., -9., -9., -2., -1., -3.].map(Meta::Float);
    let header = header([
        ("ggml.model", Meta::Text("llama".into())),
        ("ggml.tokens", texts(tokens)),
        ("ggml.token_type", Meta::List([3, 6, 6].map(Meta::Int).into())),
        ("ggml.scores", Meta::List(scores.into())),
    ]);
    let tokenizer = Tokenizer::new(&header, &llama::dialect(&header)).unwrap();
    assert_eq!(pieces(&tokenizer, "abc ab<s>é"), r" a|bc| |ab|<s>| |\xc3|\xa9");
    assert_eq!(tokenizer.decode(&tokenizer.encode("abc ab<s>é").unwrap()), "abc ab<s>é");
}

#[test]
fn any_text_comes_back_from_its_tokens() {
    let (model, mut random) = (Model::with_template(""), fastrand::Rng::with_seed(3));
    let tokenizer = &model.codec.tokenizer;
    let long = "é".repeat(40_000);
    assert_eq!(tokenizer.decode(&tokenizer.encode(&long).unwrap()), long);
    for parts in 0..200 {
        let text = odd_text(&mut random, parts);
        let tokens = tokenizer.encode(&text).unwrap();
        assert_eq!(tokenizer.encode(&text).unwrap(), tokens, "from the cache");
        assert_eq!(tokenizer.decode(&tokens), text);
    }
}

#[test]
fn streamed_bytes_decode_like_whole_ones() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..500 {
        let mut bytes = odd_text(&mut random, 8).into_bytes();
        bytes.retain(|_| random.u8(..8) > 0);
        let mut utf8 = Utf8::default();
        let streamed: String = bytes.chunks(random.usize(1..4)).map(|piece| utf8.push(piece)).collect();
        assert_eq!(streamed + &utf8.finish(), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn an_unknown_tokenizer_still_serves_ids() {
    let model = Model::new(&bytes_header(""), Dialect::default());
    assert!(model.prepare(Request { input: Input::Tokens(vec![1, 2]), ..Request::default() }).is_ok());
    assert!(model.refusal(Request { input: Input::Text("a".into()), ..Request::default() }).contains("\"qwen2\""));
}
