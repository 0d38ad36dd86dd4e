//! What is read again and what is not, through every tier.

use std::fs;

use super::*;

fn files(bench: &Bench) -> Vec<std::path::PathBuf> {
    fs::read_dir(bench.settings.cache_dir.join("prompts")).unwrap().map(|file| file.unwrap().path()).collect()
}

#[test]
fn the_next_turn_reads_only_what_is_new() {
    for (room, name) in [(NO_CARD, "plain"), (NO_CARD, "recurrent"), (60, "plain"), (60, "recurrent")] {
        let bench = Bench::new(room);
        let (model, mut history) = (bench.model(name), vec![]);
        // Among these, conversations end before, at and after the end of a page.
        for (turn, new) in [30, 206, 246, 247, 1024, 3].into_iter().enumerate() {
            let (all, usage) = bench.ask(&model, &[&history[..], &text(turn as u64, new)].concat(), 10).done();
            assert_eq!(usage.cached, history.len().saturating_sub(1), "{name} in {room}, turn {turn}");
            history = all;
        }
    }
}

#[test]
fn a_repeated_prompt_or_a_rewritten_reply_costs_only_its_end() {
    for room in [NO_CARD, 60] {
        let bench = Bench::new(room);
        let (model, prompt) = (bench.model("recurrent"), text(0, 900));
        let (mut all, _) = bench.ask(&model, &prompt, 40).done();
        assert_eq!(bench.cached(&model, &prompt), 899);
        all[920] += 1;
        assert_eq!(bench.cached(&model, &all), 902);

        let (prompt, boundaries) = (text(1, 100), Boundaries { stable: Some(96), ..Boundaries::default() });
        bench.send(Request { boundaries, max_tokens: 5, ..Request::new(model.clone(), prompt.clone()) }).done();
        assert_eq!(bench.cached(&model, &[&prompt[..96], &text(2, 50)].concat()), 96);
    }
}

#[test]
fn prompts_with_a_common_start_share_it() {
    let bench = Bench::new(NO_CARD);
    let variant = |start, end| [text(start, 600), vec![end; 40]].concat();
    let (plain, recurrent) = (bench.model("plain"), bench.model("recurrent"));
    assert_eq!([1, 2, 3].map(|end| bench.cached(&plain, &variant(0, end))), [0, 600, 600]);
    // Unless told, the cache learns of the fork from the second prompt.
    assert_eq!([1, 2, 3].map(|end| bench.cached(&recurrent, &variant(0, end))), [0, 0, 600]);
    let boundaries = Boundaries { system: Some(600), ..Boundaries::default() };
    bench.send(Request { boundaries, max_tokens: 1, ..Request::new(recurrent.clone(), variant(1, 1)) }).done();
    assert_eq!(bench.cached(&recurrent, &variant(1, 2)), 600);

    for model in [plain, recurrent] {
        let gate = bench.gate(&model, 1);
        let together = [1, 2, 3].map(|end| bench.ask(&model, &variant(2, end), 4));
        gate.release().done();
        assert_eq!(together.map(|asked| asked.done().1.cached), [0, 600, 600]);
    }
}

#[test]
fn a_hang_up_stops_the_reading_and_keeps_it() {
    let bench = Bench::new(NO_CARD);
    let (model, prompt) = (bench.model("recurrent"), text(0, 9000));
    let gate = bench.gate(&model, 100);
    let (reading, queued) = (bench.ask(&model, &prompt, 5), bench.ask(&model, &text(1, 500), 5));
    drop(queued);
    (0..3).for_each(|_| gate.step());
    drop(reading);
    gate.release().done();
    let Counters { cancelled, read_tokens, .. } = bench.engine.status().counters;
    assert!(cancelled == 2 && (100..2100).contains(&read_tokens), "{read_tokens}");
    assert_eq!(bench.cached(&model, &prompt) as u64, read_tokens - 1);
}

#[test]
fn a_full_card_parks_sequences_and_fails_only_one_that_can_never_fit() {
    for name in ["plain", "recurrent"] {
        let bench = Bench::new(12);
        let model = bench.model(name);
        let gate = bench.gate(&model, 1);
        let asked: Vec<_> = (0..4).map(|seed| bench.ask(&model, &text(seed, 500), 300)).collect();
        gate.release().done();
        let whole: Vec<_> = asked.into_iter().map(|asked| asked.done().0).collect();
        assert!(whole.iter().all(|tokens| tokens.len() == 800));
        let counters = bench.engine.status().counters;
        assert!(counters.parked > 0 && counters.read_tokens == 2001, "{counters:?}");
        assert_eq!(bench.ask(&model, &text(9, 4000), 1).result(), Err(EngineError::NoRoom { tokens: 4000 }));
        assert_eq!(bench.cached(&model, &whole[0]), 799);
    }
}

#[test]
fn on_a_crowded_card_only_the_latest_conversation_stays() {
    let bench = Bench::new(16);
    let model = bench.model("plain");
    let prompts = [0, 1].map(|seed| text(seed, 2500));
    prompts.iter().for_each(|prompt| assert_eq!(bench.cached(&model, prompt), 0));
    bench.until(|status| status.cache.gpu_bytes == 10 * 1024 && status.cache.ram_bytes >= 10 * 1024);
    assert_eq!(bench.cached(&model, &prompts[0]), 2499);
}

#[test]
fn state_outlives_a_switch_a_restart_and_a_kill_but_not_its_file() {
    let mut bench = Bench::new(40);
    let (model, other, prompt) = (bench.model("recurrent"), bench.model("plain"), text(0, 700));
    assert_eq!([&model, &other, &model].map(|model| bench.cached(model, &prompt)), [0, 0, 699]);
    let steps = |bench: &Bench| bench.engine.status().models[0].placement.card.as_ref().unwrap().hits;
    let before = steps(&bench);
    bench.restart();
    assert_eq!(bench.cached(&model, &prompt), 699);
    assert!(steps(&bench) > before, "the use counts were lost");

    // The first engine saves in the background, and is never told to stop.
    let (held, prompt) = (bench.engine.status().cache.disk_bytes, text(1, 300));
    bench.cached(&model, &prompt);
    bench.until(|status| status.cache.disk_bytes == held + (2 + 128) * 1024);
    let _first = std::mem::replace(&mut bench.engine, Engine::start(bench.settings.clone()).unwrap());
    assert_eq!(bench.cached(&model, &prompt), 299);
    assert_eq!(bench.cached(&bench.model("recurrent"), &prompt), 0);
}

#[test]
fn a_damaged_or_missing_file_is_recomputed() {
    let mut bench = Bench::new(NO_CARD);
    let (model, prompt) = (bench.model("recurrent"), text(0, 700));
    for (victim, missing) in (0..5).flat_map(|victim| [(victim, false), (victim, true)]) {
        bench.cached(&model, &prompt);
        bench.restart();
        wait(bench.engine.cache());
        let mut files = files(&bench);
        files.sort();
        assert_eq!(files.len(), 5);
        let mut bytes = fs::read(&files[victim]).unwrap();
        *bytes.iter_mut().nth_back(500).unwrap() ^= 1;
        if missing { fs::remove_file(&files[victim]) } else { fs::write(&files[victim], bytes) }.unwrap();
        assert!([0, 699].contains(&bench.cached(&model, &prompt)));
        wait(bench.engine.clear_cache(None));
    }
}

#[test]
fn each_tier_keeps_its_limit() {
    let mut bench = Bench::new(60);
    let model = bench.model("recurrent");
    bench.set(|it| it.cache = CacheLimits { gpu_mib: Some(0), ram_mib: Some(1), disk_mib: 2, disk_mib_per_hour: 4 });
    (0..30).for_each(|seed| _ = bench.cached(&model, &text(seed, 300)));
    bench.until(|status| {
        let CacheSize { gpu_bytes, ram_bytes, disk_bytes } = status.cache;
        gpu_bytes == 0 && ram_bytes <= 1 << 20 && (1 << 20..=2 << 20).contains(&disk_bytes)
    });
    assert_eq!(bench.cached(&model, &text(29, 300)), 299);
    assert!(bench.engine.status().counters.disk_written_bytes <= 3 << 20);
    bench.restart();
    assert!(files(&bench).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() < (2 << 20) + 100_000);
}

#[test]
fn a_folder_that_cannot_be_written_fails_nothing() {
    let mut bench = Bench::new(NO_CARD);
    fs::write(&bench.settings.cache_dir, "not a folder").unwrap();
    let (model, prompt) = (bench.model("recurrent"), text(0, 300));
    assert_eq!([0, 1].map(|_| bench.cached(&model, &prompt)), [0, 299]);
    bench.restart();
    assert_eq!(bench.cached(&model, &prompt), 0);
}

#[test]
fn the_cache_is_listed_and_cleared_by_model() {
    let mut bench = Bench::new(NO_CARD);
    let (plain, recurrent, prompt) = (bench.model("plain"), bench.model("recurrent"), text(0, 300));
    assert_eq!([&plain, &recurrent].map(|model| bench.cached(model, &prompt)), [0, 0]);
    bench.restart();
    let listed = wait(bench.engine.cache());
    let summary: Vec<_> = listed.iter().map(|it| (&*it.model, it.conversations, it.tokens, it.snapshots)).collect();
    assert_eq!(summary, [("plain", 1, 302, 0), ("recurrent", 1, 302, 2)]);
    assert_eq!(wait(bench.engine.clear_cache(Some("recurrent"))), listed[1..]);
    assert_eq!(files(&bench).len(), 2);
    assert_eq!([&plain, &recurrent].map(|model| bench.cached(model, &prompt)), [299, 0]);
}

/// Conversations grow, fork and are cut off, several at once, while models, limits and engines come and go.
#[test]
fn no_reply_ever_depends_on_another() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new([NO_CARD, 12, 20, 80][seed as usize % 4]);
        let (models, mut seen) = ([bench.model("plain"), bench.model("recurrent")], vec![vec![]]);
        for _ in 0..25 {
            let mut asked = vec![];
            for _ in 0..random.usize(1..12) {
                let mut prompt: Vec<u32> = random.choice(&seen).unwrap().clone();
                prompt.truncate([1500, 256, random.usize(..1500)][random.usize(..3)]);
                prompt.extend(text(random.u64(..3), random.usize(usize::from(prompt.is_empty())..400)));
                let mut hint = || random.bool().then(|| random.usize(..prompt.len() + 2));
                let boundaries = Boundaries { system: hint(), messages: Vec::from_iter(hint()), stable: hint() };
                let request = Request::new(random.choice(&models).unwrap().clone(), prompt);
                let (max_tokens, stop_tokens) = (random.usize(..20), (0..10).collect());
                asked.push(bench.send(Request { boundaries, max_tokens, stop_tokens, ..request }));
            }
            match random.u8(..8) {
                0 => drop(asked.swap_remove(0)),
                1 => drop(wait(bench.engine.clear_cache(None))),
                2 => _ = wait(bench.engine.unload("recurrent")),
                3 => bench.set(|it| it.parallel = random.usize(1..12)),
                4 | 5 => bench.set(|it| {
                    let (gpu_mib, ram_mib, disk_mib) =
                        (random.bool().then_some(0), random.usize(..3), random.usize(..3));
                    it.cache = CacheLimits { gpu_mib, ram_mib: Some(ram_mib), disk_mib, ..it.cache };
                }),
                _ => {}
            }
            seen.extend(asked.into_iter().map(|asked| asked.done().0));
            if random.u8(..8) == 0 {
                bench.restart();
            }
        }
    }
}
