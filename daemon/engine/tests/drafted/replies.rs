//! The engine's replies with guesses against those without.

use std::sync::Arc;
use std::time::Duration;

use hearth_engine::{
    CacheLimits, Constraint, Engine, Event, Events, Finish, ModelSettings, Request, Sampling, Settings,
};
use hearth_models::{Gguf, Model, Plugins};
use hearth_plugin::Meta;
use hearth_reference::{DRAFTED, NAMES};

use super::Files;

/// Bars nothing, and offers guesses from a known reply, of which each `wrong`th is spoiled.
struct Prompter {
    reply: Vec<u32>,
    wrong: usize,
    written: usize,
}

impl Constraint for Prompter {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.written += 1;
        Ok(())
    }

    fn forced(&mut self) -> Vec<u32> {
        (self.written..self.reply.len()).map(|at| self.reply[at] ^ u32::from((at + 1) % self.wrong == 0)).collect()
    }
}

fn prompted(request: Request, reply: &[u32], wrong: usize) -> Request {
    Request { constraint: Some(Box::new(Prompter { reply: reply.into(), wrong, written: 0 })), ..request }
}

fn engine(dir: &tempfile::TempDir, draft: bool) -> Engine {
    let (model, cache) =
        (ModelSettings { draft, ..ModelSettings::default() }, CacheLimits { disk_mib: 0, ..CacheLimits::default() });
    let settings = Settings { threads: Some(1), vram_mib: Some(0), model, cache, ..Settings::new(dir.path().into()) };
    Engine::start(settings).unwrap()
}

fn request(model: &Arc<Model>, prompt: &[u32], max_tokens: usize) -> Request {
    Request { max_tokens, ..Request::new(model.clone(), prompt.into()) }
}

/// The reply, its end, and the prompt's tokens that were cached.
fn finish(mut events: Events) -> (Vec<u32>, Finish, usize) {
    let mut reply = vec![];
    loop {
        match events.blocking_recv().unwrap() {
            Event::Token(token) => reply.push(token.id),
            Event::Finished(finish, usage) => return (reply, finish, usage.cached),
            Event::Failed(error) => panic!("{error}"),
            _ => {}
        }
    }
}

/// The reply, and its guesses that were checked and that were right.
fn run(engine: &Engine, request: Request) -> (Vec<u32>, u64, u64) {
    let before = engine.status().counters;
    let (reply, after) = (finish(engine.submit(request).unwrap()).0, engine.status().counters);
    (reply, after.guessed_tokens - before.guessed_tokens, after.accepted_tokens - before.accepted_tokens)
}

#[test]
fn greedy_replies_are_the_same_with_right_wrong_and_mixed_guesses() {
    for name in NAMES {
        let (files, expected) = (Files::of(name), hearth_reference::expected(name));
        check_greedy(name, &files.open(), &expected.prompt, &expected.greedy);
    }
}

#[test]
#[ignore = "needs a trained model, such as Granite 3.1 1B-A400M, in HEARTH_MODEL"]
fn a_trained_model_s_greedy_reply_is_the_same() {
    let path = std::env::var_os("HEARTH_MODEL").expect("HEARTH_MODEL names a GGUF file");
    let model = Arc::new(Model::open("model", path, &Plugins::load(&[])).unwrap());
    let Meta::List(tokens) = &model.gguf.header().metadata["tokenizer.ggml.tokens"] else { panic!("no vocabulary") };
    let id = |word: &str| tokens.iter().position(|token| *token == Meta::Text(word.into())).unwrap() as u32;
    let prompt = ["The", "Ġhistory", "Ġof", "Ġthe", "Ġcomputer", "Ġbegins", "Ġwith"].map(id);
    let dir = tempfile::tempdir().unwrap();
    check_greedy("model", &model, &prompt, &run(&engine(&dir, false), request(&model, &prompt, 96)).0);
}

fn check_greedy(name: &str, model: &Arc<Model>, prompt: &[u32], greedy: &[u32]) {
    let [right, mixed, wrong] = [usize::MAX, 4, 1].map(|wrong| {
        // A new engine has measured nothing, so its first step takes the guesses however busy the machine is.
        let (dir, request) = (tempfile::tempdir().unwrap(), request(model, prompt, greedy.len()));
        let (reply, guessed, right) = run(&engine(&dir, true), prompted(request, greedy, wrong));
        assert_eq!(reply, greedy, "{name}, {wrong}");
        (right, guessed - right)
    });
    println!("{name}, right and wrong guesses: {right:?}, {mixed:?}, {wrong:?}");
    assert!(right.0 >= 4 && mixed.0 > 0 && mixed.1 > 0 && wrong.1 >= 4, "{name}");
}

#[test]
fn a_draft_s_own_guesses_leave_a_batch_and_the_cache_alone() {
    for name in DRAFTED {
        let (files, dir, expected) = (Files::of(name), tempfile::tempdir().unwrap(), hearth_reference::expected(name));
        let (model, engine, greedy) = (files.open(), engine(&dir, true), &expected.greedy);
        let from = |at: usize, len| request(&model, &[&expected.prompt, &greedy[..at]].concat(), len);
        let replies = [from(0, 7), from(2, 9)].map(|request| engine.submit(request).unwrap()).map(finish);
        assert_eq!(replies.map(|(reply, ..)| reply), [&greedy[..7], &greedy[2..11]], "{name}");
        assert!(engine.status().counters.guessed_tokens > 0, "{name}");
        let (reply, _, cached) = finish(engine.submit(from(11, 5)).unwrap());
        assert_eq!((&*reply, cached), (&greedy[11..], expected.prompt.len() + 10), "{name}");
    }
}

#[test]
fn saved_state_is_not_shared_between_drafts() {
    let (files, dir) = (Files::split("glm5-next"), tempfile::tempdir().unwrap());
    let (expected, away) = (hearth_reference::expected("glm5-next"), dir.path().join("away"));
    let is_cached = || {
        let engine =
            Engine::start(Settings { threads: Some(1), vram_mib: Some(0), ..Settings::new(dir.path().into()) });
        let engine = engine.unwrap();
        let (reply, _, cached) = finish(engine.submit(request(&files.open(), &expected.prompt, 16)).unwrap());
        assert_eq!(reply, expected.greedy);
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(engine.stop(Duration::ZERO));
        cached > 0
    };
    assert_eq!([is_cached(), is_cached()], [false, true]);
    std::fs::rename(files.draft(), &away).unwrap();
    assert_eq!([is_cached(), is_cached()], [false, true]);

    // The same shapes with other weights, which are not even numbers.
    let draft = Gguf::open(&away).unwrap();
    let mut tensors = draft.tensors().clone();
    tensors.values_mut().for_each(|tensor| tensor.data = vec![0xff; tensor.data.len()].into());
    Gguf::write(files.draft(), &draft.header().metadata, &tensors).unwrap();
    assert_eq!([is_cached(), is_cached()], [false, true]);
}

#[test]
fn a_reply_that_stops_among_its_guesses_leaves_the_right_state_in_the_cache() {
    let (model, expected) = (hearth_reference::model("qwen35moe"), hearth_reference::expected("qwen35moe"));
    let (dir, prompt, greedy) = (tempfile::tempdir().unwrap(), &expected.prompt, &expected.greedy);
    let (engine, stop) = (engine(&dir, true), (4..12).find(|&at| !greedy[..at].contains(&greedy[at])).unwrap());
    let stopping = Request { stop_tokens: vec![greedy[stop]], ..request(&model, prompt, 16) };
    let (reply, end, _) = finish(engine.submit(prompted(stopping, greedy, usize::MAX)).unwrap());
    assert_eq!((&*reply, end), (&greedy[..stop], Finish::Stop(greedy[stop])));
    assert!(engine.status().counters.guessed_tokens > engine.status().counters.accepted_tokens);

    let next = request(&model, &[prompt, &greedy[..=stop]].concat(), 15 - stop);
    let (reply, _, cached) = finish(engine.submit(next).unwrap());
    assert_eq!((&*reply, cached), (&greedy[stop + 1..], prompt.len() + stop));
}

/// Few tokens are likely, so the text repeats itself and the lookup guesses.
fn sampled(model: &Arc<Model>, seed: u64, max_tokens: usize) -> Request {
    let logit_bias = vec![(3, 30.0), (4, 30.0), (5, 30.0)];
    let sampling =
        Sampling { temperature: 0.8, frequency_penalty: 0.02, logit_bias, seed: Some(seed), ..Sampling::default() };
    Request { sampling, ..request(model, &[3, 4, 5, 3, 4, 5, 3, 4, 5, 3, 4], max_tokens) }
}

#[test]
fn seeded_replies_with_penalties_are_the_same_in_a_batch() {
    let (model, dir) = (hearth_reference::model("qwen35moe"), tempfile::tempdir().unwrap());
    let [plain, drafted] = [false, true].map(|draft| engine(&dir, draft));
    let wanted = [1, 2, 3].map(|seed| run(&plain, sampled(&model, seed, 60)).0);
    let requests = [sampled(&model, 1, 60), prompted(sampled(&model, 2, 60), &wanted[1], 5), sampled(&model, 3, 60)];
    assert_eq!(requests.map(|request| drafted.submit(request).unwrap()).map(|events| finish(events).0), wanted);
    assert!(plain.status().counters.guessed_tokens == 0 && drafted.status().counters.accepted_tokens > 0);
}

#[test]
fn sampling_has_the_same_distribution() {
    check_sampling("qwen35");
}

#[test]
#[ignore = "slow"]
fn sampling_has_the_same_distribution_in_every_family() {
    NAMES.into_iter().for_each(check_sampling);
}

fn check_sampling(name: &str) {
    const DRAWS: u64 = 300;
    let (files, dir) = (Files::of(name), tempfile::tempdir().unwrap());
    let model = files.open();
    // The two engines get different seeds. A cell counts one pair of second and third tokens, which are those guessed.
    let [plain, drafted] = [false, true].map(|draft| {
        let (engine, mut cells) = (engine(&dir, draft), [0.0f64; 9]);
        for seed in (0..DRAWS).map(|draw| 2 * draw + u64::from(draft)) {
            let reply = run(&engine, prompted(sampled(&model, seed, 4), &[3; 4], usize::MAX)).0;
            cells[(3 * (reply[1] - 3) + reply[2] - 3) as usize] += 1.0;
        }
        assert_eq!(engine.status().counters.guessed_tokens > 0, draft);
        cells
    });
    let chi_square: f64 = plain.iter().zip(drafted).map(|(a, b)| (a - b).powi(2) / (a + b).max(1.0)).sum();
    // With 8 degrees of freedom, chance exceeds this once in a thousand.
    assert!(chi_square < 26.1, "{name}: {plain:?} against {drafted:?}");
}
