//! The sampler against the textbook: sort the whole row, cut it, and take the softmax.

use fastrand::Rng;

use super::*;
use crate::logits::maximum;

struct Case {
    values: Vec<f32>,
    maxima: Vec<f32>,
    settings: Sampling,
    prompt: Vec<u32>,
    reply: Vec<u32>,
    mask: Option<Vec<u32>>,
}

impl Case {
    fn plain(values: Vec<f32>) -> Case {
        let maxima = values.chunks(RUN).map(maximum).collect();
        Case { values, maxima, settings: Sampling::default(), prompt: vec![], reply: vec![], mask: None }
    }

    /// A few likely tokens over a long tail, with history and bias mostly among the likely ones.
    fn random(random: &mut Rng) -> Case {
        let mut values: Vec<f32> = (0..random.usize(600..1100)).map(|_| random.f32() * 4.0 - 6.0).collect();
        let likely: Vec<u32> = (0..12).map(|_| random.u32(..values.len() as u32)).collect();
        likely.iter().for_each(|&token| values[token as usize] = random.f32() * 5.0 - 1.0);
        let mut some = |count| (0..count).map(|_| *random.choice(&likely).unwrap()).collect();
        let (prompt, reply) = (some(5), some(6));
        let mut pick = |choices: &[f32]| *random.choice(choices).unwrap();
        let settings = Sampling {
            temperature: pick(&[0.5, 1.0, 1.8]),
            top_k: pick(&[0.0, 0.0, 2.0, 7.0, 40.0, 5000.0]) as usize,
            top_p: pick(&[1.0, 0.9, 0.5, 0.0]),
            min_p: pick(&[0.0, 0.0, 0.1]),
            repeat_penalty: pick(&[1.0, 1.5, 0.7]),
            repeat_last: pick(&[0.0, 4.0, 64.0]) as usize,
            presence_penalty: pick(&[0.0, 1.5, -1.0]),
            frequency_penalty: pick(&[0.0, 0.4, -0.2]),
            logit_bias: vec![(likely[0], pick(&[-1.0, f32::NEG_INFINITY])), (599, pick(&[0.0, 8.0]))],
            seed: Some(1),
        };
        let mask = random.bool().then(|| (0..random.usize(12..40)).map(|_| random.u32(..)).collect());
        Case { settings, prompt, reply, mask, ..Case::plain(values) }
    }

    fn row(&self) -> Row<'_> {
        Row { values: &self.values, maxima: &self.maxima }
    }

    fn draws(&self, count: usize) -> Result<Vec<u32>, EngineError> {
        let mut sampler = Sampler::new(self.settings.clone(), &self.prompt, self.values.len());
        self.reply.iter().for_each(|&token| sampler.accept(token));
        (0..count).map(|_| sampler.choose(self.row(), self.mask.as_deref())).collect()
    }

    /// The tokens that may be drawn, likeliest first, with their probabilities.
    fn expected(&self) -> Vec<(u32, f64)> {
        let s = &self.settings;
        let history = [&self.prompt[..], &self.reply].concat();
        let mut kept = vec![];
        for (token, mut logit) in (0u32..).zip(self.values.iter().copied()) {
            if history[history.len().saturating_sub(s.repeat_last)..].contains(&token) {
                logit = if logit > 0.0 { logit / s.repeat_penalty } else { logit * s.repeat_penalty };
            }
            let count = self.reply.iter().filter(|&&other| other == token).count() as f32;
            logit -= count * s.frequency_penalty + count.min(1.0) * s.presence_penalty;
            logit += s.logit_bias.iter().rfind(|bias| bias.0 == token).map_or(0.0, |bias| bias.1);
            let bit = |mask: &Vec<u32>| mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1);
            if self.mask.as_ref().is_none_or(bit) && logit.is_finite() {
                kept.push((token, f64::from(logit).exp()));
            }
        }
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));
        kept.truncate(if s.top_k == 0 { usize::MAX } else { s.top_k });
        let (top, total, mut above) = (kept[0].1, kept.iter().map(|kept| kept.1).sum::<f64>(), 0.0);
        kept.retain(|&(_, weight)| {
            let keep = above == 0.0 || (above < f64::from(s.top_p) * total && weight >= f64::from(s.min_p) * top);
            above += weight;
            keep
        });
        kept.iter_mut().for_each(|kept| kept.1 = kept.1.powf(f64::from(s.temperature).recip()));
        let total: f64 = kept.iter().map(|kept| kept.1).sum();
        kept.into_iter().map(|(token, weight)| (token, weight / total)).collect()
    }
}

#[test]
fn greedy_takes_the_best_changed_logit() {
    for seed in 0..200 {
        let mut case = Case::random(&mut Rng::with_seed(seed));
        let best = case.expected()[0].0;
        case.settings.temperature = 0.0;
        assert_eq!(case.draws(1), Ok(vec![best]), "seed {seed}");
    }
}

#[test]
fn draws_follow_the_distribution() {
    const DRAWS: usize = 400;
    for seed in 0..24 {
        let case = Case::random(&mut Rng::with_seed(seed));
        let (expected, draws) = (case.expected(), case.draws(DRAWS).unwrap());
        let ranks: Vec<_> = draws.iter().map(|&token| expected.iter().position(|kept| kept.0 == token)).collect();
        assert!(!ranks.contains(&None), "seed {seed}: a token outside the filters");
        // Kolmogorov and Smirnov's test, at a level of 1 in 1,000.
        let mut share = 0.0;
        for (rank, (_, probability)) in expected.iter().enumerate().take(100) {
            share += probability;
            let seen = ranks.iter().filter(|&&drawn| drawn <= Some(rank)).count() as f64 / DRAWS as f64;
            assert!((seen - share).abs() < 1.95 / (DRAWS as f64).sqrt(), "seed {seed}: {seen} for {share}");
        }
    }
}

#[test]
fn top_p_ends_exactly_where_the_whole_sum_says() {
    for seed in 0..20 {
        let mut case = Case::plain(Case::random(&mut Rng::with_seed(seed)).values);
        case.settings = Sampling { temperature: 1.0, top_p: 0.6 + seed as f32 / 52.0, ..Sampling::default() };
        let mut scores = Scores::new(case.row()).unwrap();
        let (kept, order) = (case.expected().len(), scores.best(case.values.len()));
        let inside =
            |rank: usize| scores.share_above_is_under(case.settings.top_p, order[rank].1, order[0].1, f32::MIN);
        assert!(inside(kept - 1) && !inside(kept), "seed {seed}");
    }
}

#[test]
fn a_seed_repeats_and_another_differs() {
    let mut case = Case::plain(vec![0.0; 700]);
    let mut draws = |seed| {
        case.settings = Sampling { temperature: 1.0, seed: Some(seed), ..Sampling::default() };
        case.draws(8)
    };
    assert_eq!(draws(1), draws(1));
    assert_ne!(draws(1), draws(2));
}

#[test]
fn extreme_settings_still_give_an_allowed_token() {
    let mut case = Case::random(&mut Rng::with_seed(3));
    case.mask = Some(vec![0, 0b110]);
    for temperature in [f32::from_bits(1), 1e-20, f32::MAX] {
        for (repeat_penalty, bias) in [(1e-44, 0.0), (1.0, f32::MAX), (1.0, f32::MIN / 2.0)] {
            let logit_bias = vec![(33, bias), (34, bias)];
            case.settings = Sampling { temperature, repeat_penalty, logit_bias, top_p: 0.9, ..Sampling::default() };
            case.prompt = vec![33];
            assert!(case.draws(4).unwrap().iter().all(|token| [33, 34].contains(token)));
        }
    }
}

#[test]
fn log_probabilities_are_the_softmax_of_the_raw_row() {
    let mut case = Case::plain(Case::random(&mut Rng::with_seed(5)).values);
    case.settings.temperature = 1.0;
    let expected = case.expected();
    let found = logprobs(case.row(), expected[300].0, 5).unwrap();
    assert!((f64::from(found.chosen) - expected[300].1.ln()).abs() < 1e-5);
    assert_eq!(found.top.len(), 5);
    for (found, expected) in found.top.iter().zip(expected) {
        assert!(found.0 == expected.0 && (f64::from(found.1) - expected.1.ln()).abs() < 1e-5);
    }
}

#[test]
fn broken_rows_and_empty_masks_are_errors() {
    for bad in [f32::NAN, f32::INFINITY] {
        let mut values = vec![0.0; 600];
        values[400] = bad;
        assert_eq!(Case::plain(values).draws(1), Err(EngineError::NotFinite));
    }
    assert_eq!(Case::plain(vec![f32::NEG_INFINITY; 600]).draws(1), Err(EngineError::NotFinite));
    let barred = Case { mask: Some(vec![0; 4]), ..Case::plain(vec![0.0; 600]) };
    assert!(matches!(barred.draws(1), Err(EngineError::Constraint(_))));
}
