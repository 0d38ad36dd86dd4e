//! Requests, switches and faults.

use super::device::{LOSE, PANIC, POISON};
use super::*;

#[test]
fn bad_requests_are_refused_before_any_load() {
    let mut bench = Bench::new(NO_CARD);
    bench.set(|it| it.model.context = Some(50));
    let model = bench.model("plain");
    let refusal =
        |prompt, sampling| bench.engine.submit(Request { sampling, ..Request::new(model.clone(), prompt) }).err();
    let (plain, unknown) = (Sampling::default, EngineError::UnknownToken { token: 300, vocabulary: 300 });
    assert_eq!(refusal(vec![], plain()), Some(EngineError::EmptyPrompt));
    assert_eq!(refusal(vec![1; 51], plain()), Some(EngineError::TooLong { tokens: 51, maximum: 50 }));
    assert_eq!(refusal(vec![1, 300], plain()), Some(unknown.clone()));
    assert_eq!(refusal(vec![1], Sampling { logit_bias: vec![(300, 1.0)], ..plain() }), Some(unknown));
    let refused = refusal(vec![1], Sampling { top_p: f32::NAN, ..plain() });
    assert_eq!(refused.unwrap().to_string(), "top_p must be from 0 to 1");
    assert!(bench.loaded().is_empty());
    assert_eq!([45, 50].map(|len| bench.ask(&model, &text(0, len), usize::MAX).done().1.written), [5, 0]);
}

#[test]
fn a_context_that_the_card_limits_is_refused_at_once_when_it_is_known() {
    let bench = Bench::new(40);
    let (model, error) = (bench.model("narrow"), EngineError::TooLong { tokens: 101, maximum: 100 });
    assert_eq!(bench.ask(&model, &[1; 101], 1).result(), Err(error.clone()));
    assert_eq!(bench.engine.submit(Request::new(model.clone(), vec![1; 101])).err(), Some(error));
    assert_eq!(bench.ask(&model, &[1; 90], 50).done().1.written, 10);
}

#[test]
fn a_stop_token_ends_the_reply_unsent() {
    let bench = Bench::new(NO_CARD);
    let model = bench.model("plain");
    let (all, _) = bench.ask(&model, &[1, 2], 4).done();
    let (stopped, usage) = bench.send(Request { stop_tokens: vec![all[5]], ..Request::new(model, vec![1, 2]) }).done();
    assert_eq!((&stopped[..], usage.written), (&all[..5], 4));
}

#[test]
fn a_scored_prompt_gives_each_token_once_even_if_it_is_cached() {
    let bench = Bench::new(NO_CARD);
    let (model, prompt) = (bench.model("recurrent"), text(0, 800));
    bench.cached(&model, &prompt);
    let request =
        Request { score_prompt: true, logprobs: Some(1), max_tokens: 0, ..Request::new(model, prompt.clone()) };
    let (mut events, mut scored) = (bench.send(request).events, 1);
    while let Some(event) = events.blocking_recv() {
        if let Event::Scored(Token { id, logprobs }) = event {
            assert_eq!((id, logprobs.unwrap().top[0].0), (prompt[scored], device::next(&prompt[..scored])));
            scored += 1;
        }
    }
    assert_eq!(scored, 800);
}

#[test]
fn a_constraint_binds_the_reply_and_its_failure_costs_one_request() {
    struct Counting([u32; 1]);
    impl Constraint for Counting {
        fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
            Ok(Some(&self.0))
        }
        fn accept(&mut self, token: u32) -> Result<(), String> {
            self.0[0] = 2 << token;
            if token < 3 { Ok(()) } else { Err("enough".into()) }
        }
    }
    let bench = Bench::new(NO_CARD);
    let model = bench.model("plain");
    let other = bench.ask(&model, &[5], 50);
    let mut events =
        bench.send(Request { constraint: Some(Box::new(Counting([1]))), ..Request::new(model, vec![1]) }).events;
    let events: Vec<_> = std::iter::from_fn(|| events.blocking_recv()).collect();
    assert_eq!(events[1..4], [0, 1, 2].map(|id| Event::Token(Token { id, logprobs: None })));
    assert_eq!(events[4..], [Event::Failed(EngineError::Constraint("enough".into()))]);
    other.done();
}

#[test]
fn chats_share_steps_and_the_queue_is_bounded() {
    let mut bench = Bench::new(60);
    bench.set(|it| it.queue = 4);
    let model = bench.model("recurrent");
    let gate = bench.gate(&model, 1);
    let asked: Vec<_> = (0..4).map(|seed| bench.ask(&model, &text(seed, 64), 50)).collect();
    let refused = bench.engine.submit(Request::new(model, vec![1])).err();
    assert_eq!((refused, bench.engine.status().waiting), (Some(EngineError::QueueFull { waiting: 4 }), 4));
    assert!(bench.engine.stalled() > Duration::ZERO);
    gate.release().done();
    asked.into_iter().for_each(|asked| drop(asked.done()));
    assert_eq!(bench.engine.status().counters.steps, 1 + 50);
    bench.until(|_| bench.engine.stalled() == Duration::ZERO);
}

#[test]
fn a_switch_lets_replies_finish_and_serves_waiters_in_groups() {
    let bench = Bench::new(40);
    let (a, b) = (bench.model("a"), bench.model("b"));
    let gate = bench.gate(&a, 30);
    let mut asked = [&b, &a, &b, &a].map(|model| bench.ask(model, &[7], 5));
    (0..20).for_each(|_| gate.step());
    assert!(asked.iter_mut().all(|asked| asked.events.is_empty()), "a later request overtook the switch");
    assert_eq!(gate.release().done().1.written, 30);
    assert_eq!(asked.map(|asked| asked.done().1.written), [5; 4]);
    assert_eq!((bench.engine.status().counters.loads, bench.loaded()), (3, vec!["a".into()]));
    assert!(bench.holds_card());
    (0..100).for_each(|turn| _ = bench.cached([&b, &a][turn % 2], &[turn as u32]));
}

#[test]
fn models_that_fit_stay_together_and_the_least_recently_used_yields() {
    let bench = Bench::new(80);
    let [a, b, c] = ["a", "b", "c"].map(|name| bench.model(name));
    let gate = bench.gate(&a, 30);
    let beside = bench.ask(&b, &[1], 1);
    while beside.events.len() < 3 {
        gate.step();
    }
    gate.release().done();
    wait(bench.engine.load(c, None)).unwrap();
    assert_eq!(bench.loaded(), ["a", "c"]);
}

#[test]
fn a_failed_load_fails_only_its_waiters() {
    let bench = Bench::new(80);
    let (good, broken) = (bench.model("plain"), bench.model("broken"));
    let running = bench.ask(&good, &[1], 500);
    let error = wait(bench.engine.load(broken.clone(), None)).unwrap_err();
    assert_eq!(error.to_string(), "cannot load broken: it is broken");
    assert_eq!(bench.ask(&broken, &[1], 1).result(), Err(error));
    running.done();
    bench.cached(&good, &[1]);
    assert_eq!((bench.loaded(), bench.engine.status().fault), (vec!["plain".into()], None));
}

#[test]
fn a_load_that_hangs_fails_its_waiters_and_leaves_the_rest_serving() {
    let mut bench = Bench::new(200);
    let (good, hung) = (bench.model("plain"), bench.model("hung"));
    bench.cached(&good, &[1]);
    bench.set(|it| it.load_limit = Duration::from_millis(50));
    let disk = device::DISK.lock();
    let (waiter, other) = (bench.ask(&hung, &[1], 1), bench.ask(&good, &[1], 500));
    let error = waiter.result().unwrap_err().to_string();
    assert!(error.starts_with("cannot load hung: it took more than 50ms (`load_limit`)"), "{error}");
    other.done();
    drop(disk);
    bench.set(|it| it.load_limit = Duration::MAX);
    bench.cached(&hung, &[1]);
}

#[test]
fn a_stall_is_told_to_running_waiting_and_later_requests() {
    let bench = Bench::new(60);
    let model = bench.model("plain");
    let Gate { asked, open: _holds_the_engine, .. } = bench.gate(&model, 30);
    let (waiting, error) = (bench.ask(&model, &[2], 5), EngineError::Stalled("it hangs".into()));
    bench.engine.give_up("it hangs".into());
    assert_eq!([asked.result(), waiting.result()], [Err(error.clone()), Err(error.clone())]);
    assert_eq!(bench.engine.status().fault, Some(error.to_string()));
    assert_eq!(bench.engine.submit(Request::new(model, vec![1])).err(), Some(error));
}

#[test]
fn the_budget_follows_other_programs_and_drops_no_request() {
    let bench = Bench::new(60);
    let (model, prompt) = (bench.model("recurrent"), text(0, 300));
    let take = |regions| device::TAKEN.lock().unwrap().insert(bench.settings.cache_dir.clone(), regions);
    let has_room = |regions: usize| {
        let budget = |model: &ModelStatus| model.placement.card.as_ref().map(|card| card.budget_bytes);
        bench.until(|status| status.models.first().and_then(budget) == Some(regions << 25));
    };
    bench.cached(&model, &prompt);
    let gate = bench.gate(&model, 30);
    take(20);
    std::thread::sleep(Duration::from_millis(5));
    gate.step();
    // It does not wait for the running reply to end.
    has_room(40);
    let later = bench.ask(&model, &[2], 5);
    assert_eq!([gate.release(), later].map(|asked| asked.done().1.written), [30, 5]);
    // An idle model comes back by itself.
    take(0);
    has_room(60);
    assert_eq!((bench.cached(&model, &prompt), bench.engine.status().counters.loads), (299, 3));
}

#[test]
fn idle_models_unload_and_give_the_card_back() {
    let mut bench = Bench::new(60);
    let (model, prompt) = (bench.model("recurrent"), text(0, 300));
    let keep_alive = Some(Duration::from_millis(20));
    bench.send(Request { keep_alive, max_tokens: 2, ..Request::new(model.clone(), prompt.clone()) }).done();
    bench.until(|status| status.models.is_empty() && status.cache.gpu_bytes == 0);
    assert!(!bench.holds_card());
    bench.set(|it| it.model.keep_alive = Duration::MAX);
    assert_eq!(bench.cached(&model, &prompt), 299);
    assert_eq!(bench.engine.status().models[0].expires, None);

    let running = bench.ask(&model, &prompt, 300);
    bench.until(|status| status.waiting == 0);
    assert_eq!([0, 1].map(|_| wait(bench.engine.unload("recurrent"))), [true, false]);
    assert!(running.done().1.written == 300 && bench.loaded().is_empty());
}

#[test]
fn a_new_budget_drops_no_request_and_other_changes_reload_nothing() {
    let mut bench = Bench::new(60);
    let model = bench.model("plain");
    let gate = bench.gate(&model, 30);
    bench.set(|it| it.vram_mib = Some(NO_CARD));
    let later = bench.ask(&model, &[2], 5);
    assert_eq!(gate.release().done().1.written, 30);
    later.done();
    bench.set(|it| (it.parallel, it.cache.ram_mib) = (2, Some(9)));
    bench.cached(&model, &[3]);
    let status = bench.engine.status();
    assert!(!status.models[0].on_card && status.counters.loads == 2);
}

#[test]
fn a_panic_or_broken_logits_cost_a_request_and_restart_the_model() {
    let panic = EngineError::Step("a bug".into());
    for (token, error) in [(PANIC, panic), (POISON, EngineError::NotFinite)] {
        let bench = Bench::new(60);
        let (model, start) = (bench.model("recurrent"), text(0, 3000));
        assert_eq!(bench.ask(&model, &[&start[..], &[token], &start].concat(), 5).result(), Err(error.clone()));
        assert_eq!(bench.engine.status().fault, Some(error.to_string()));
        assert_eq!(bench.cached(&model, &start), 0);
        let status = bench.engine.status();
        assert_eq!((status.fault, status.counters.loads, status.counters.failed), (None, 2, 1));
    }
}

#[test]
fn a_file_that_changes_under_a_step_fails_its_requests() {
    let bench = Bench::new(NO_CARD);
    let model = bench.model("plain");
    let gate = bench.gate(&model, 30);
    std::fs::File::options().append(true).open(model.gguf.path()).unwrap().set_len(1 << 16).unwrap();
    assert!(matches!(gate.release().result(), Err(EngineError::Step(_))));
    assert!(matches!(bench.ask(&model, &[1], 1).result(), Err(EngineError::Load { .. })));
    bench.cached(&bench.model("plain"), &[1]);
}

#[test]
fn a_withdrawn_model_goes_once_its_requests_have_ended() {
    let bench = Bench::new(80);
    let (model, other) = (bench.model("plain"), bench.model("other"));
    bench.cached(&other, &[1]);
    let (gate, file) = (bench.gate(&model, 30), model.gguf.presence());
    let waiting = bench.ask(&model, &[2], 5);
    model.gguf.withdraw();
    drop(model);
    assert_eq!([gate.release(), waiting].map(|asked| asked.done().1.written), [30, 5]);
    bench.until(|_| file.strong_count() == 0 && bench.loaded() == ["other"]);
    device::SWEPT.lock().unwrap().remove(&bench.settings.cache_dir);
    bench.until(|_| device::SWEPT.lock().unwrap().contains(&bench.settings.cache_dir));
    assert_eq!(bench.engine.status().counters.loads, 2);
}

#[test]
fn neither_idle_nor_running_state_starves_the_reading_of_room() {
    let mut bench = Bench::new(40);
    let model = bench.model("dense");
    (0..20).for_each(|seed| _ = bench.cached(&model, &text(seed, 600)));
    let steps = bench.engine.status().counters.steps;
    bench.cached(&model, &text(20, 2000));
    assert!(bench.engine.status().counters.steps - steps < 20);

    // Each takes a block and soon a page, which leaves none.
    bench.set(|it| it.parallel = 20);
    let (gate, steps) = (bench.gate(&model, 1), bench.engine.status().counters.steps);
    let asked = Vec::from_iter((30..50).map(|seed| bench.ask(&model, &text(seed, 250), 1)));
    gate.release().done();
    asked.into_iter().for_each(|asked| _ = asked.done());
    assert!(bench.engine.status().counters.steps - steps < 100, "{:?}", bench.engine.status());
}

#[test]
fn a_lost_device_fails_all_requests_and_says_so() {
    let bench = Bench::new(40);
    let (model, other) = (bench.model("plain"), bench.model("other"));
    let gate = bench.gate(&model, 30);
    let asked = [bench.ask(&model, &[LOSE], 1), bench.ask(&other, &[1], 1), gate.release()];
    let error = EngineError::DeviceLost("it fell off the bus".into());
    asked.into_iter().for_each(|asked| assert_eq!(asked.result(), Err(error.clone())));
    assert_eq!(wait(bench.engine.lost()), error.to_string());
    assert_eq!(bench.engine.submit(Request::new(model, vec![1])).err(), Some(error));
    wait(bench.engine.stop(Duration::MAX));
}

#[test]
fn a_stop_drains_for_as_long_as_it_may() {
    let mut bench = Bench::new(NO_CARD);
    let model = bench.model("plain");
    bench.set(|it| it.parallel = 1);
    let asked = [1, 2].map(|token| bench.ask(&model, &[token], 200));
    wait(bench.engine.stop(Duration::MAX));
    assert_eq!(asked.map(|asked| asked.done().1.written), [200; 2]);
    assert_eq!(bench.engine.submit(Request::new(model.clone(), vec![1])).err(), Some(EngineError::Stopping));

    bench.restart();
    let endless = bench.ask(&model, &[3], CONTEXT);
    bench.restart();
    assert_eq!(endless.result(), Err(EngineError::Stopping));
}

#[test]
fn a_draft_blocks_guesses_change_no_reply_in_a_batch_or_on_a_full_card() {
    let bench = Bench::new(9);
    let model = bench.model("recurrent-drafting");
    let asked = [(1, 250), (2, 500), (3, 10)].map(|(seed, len)| bench.ask(&model, &text(seed, len), 600));
    let replies = asked.map(|asked| asked.done().0);
    let Counters { guessed_tokens, accepted_tokens, parked, .. } = bench.engine.status().counters;
    assert!(parked > 0 && accepted_tokens > 0 && guessed_tokens > accepted_tokens, "{:?}", bench.engine.status());
    assert_eq!(bench.cached(&model, &replies[1]), replies[1].len() - 1);
}
