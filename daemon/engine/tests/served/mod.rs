//! The engine's replies against transformers', whichever way their state came about.

use std::time::Duration;

use hearth_engine::{Engine, Event, Events, Request, Settings};

use super::TOLERANCE;

#[tokio::test]
async fn cold_cached_batched_and_restored_replies_are_the_same() {
    for name in ["qwen35moe", "granitemoe", "gemma4", "qwen4exp", "glm5-next", "deepseek4"] {
        let (model, expected) = (hearth_reference::model(name), hearth_reference::expected(name));
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings { threads: Some(1), vram_mib: Some(0), ..Settings::new(dir.path().into()) };
        let (tokens, len) = ([&expected.prompt[..], &expected.greedy].concat(), expected.prompt.len());
        let ask = |engine: &Engine, prompt: &[u32], max_tokens| {
            let request = Request { max_tokens, logprobs: Some(0), ..Request::new(model.clone(), prompt.to_vec()) };
            engine.submit(request).unwrap()
        };
        // Checks a reply to the first `position` tokens, and gives how many of them were cached.
        let check = async |mut events: Events, mut position: usize| loop {
            match events.recv().await.unwrap() {
                Event::Token(token) => {
                    let error = token.logprobs.unwrap().chosen - expected.top_logprobs[position - 1][0];
                    assert!(token.id == tokens[position] && error.abs() < TOLERANCE.1, "{name} at {position}: {error}");
                    position += 1;
                }
                Event::Finished(_, usage) if usage.written > 0 => break usage.cached,
                Event::Started { .. } | Event::Progress { .. } => {}
                event => panic!("{name}: {event:?}"),
            }
        };
        let reply = async |engine: &Engine, from: usize, count| check(ask(engine, &tokens[..from], count), from).await;

        let engine = Engine::start(settings.clone()).unwrap();
        let fork = [&tokens[..100], &[7; 60]].concat();
        let (_beside, first, second) =
            (ask(&engine, &fork, 99), ask(&engine, &tokens[..len], 6), ask(&engine, &[9], 99));
        check(first, len).await;
        drop(second);
        assert_eq!(reply(&engine, len, 6).await, len - 1);
        assert_eq!(reply(&engine, len + 8, 2).await, len + 5);
        assert!(engine.unload(name).await);
        assert_eq!(reply(&engine, len + 11, 2).await, len + 9);
        engine.stop(Duration::ZERO).await;

        let engine = Engine::start(settings).unwrap();
        assert_eq!(reply(&engine, len + 13, 3).await, len + 12);
        engine.clear_cache(None).await;
        assert_eq!(reply(&engine, len, 16).await, 0);
    }
}
