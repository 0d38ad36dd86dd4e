//! The decoders against PyPI's `gguf` and llama.cpp, and the tools that other crates' checks stand on.

use hearth_quant::{Check, Format, encode_q8_0, random};

/// The records that `blocks.py` writes.
fn records() -> Vec<(Format, &'static [u8], Vec<f32>)> {
    let (mut rest, mut records) = (&include_bytes!("blocks.bin")[..], vec![]);
    while let Some(id) = rest.split_off(..4) {
        let format = Format::from_id(bytemuck::pod_read_unaligned(id)).unwrap();
        let blocks = rest.split_off(..format.bytes(512)).unwrap();
        records.push((format, blocks, bytemuck::pod_collect_to_vec(rest.split_off(..4 * 512).unwrap())));
    }
    records
}

#[test]
fn decoders_match_gguf_exactly() {
    let records = records();
    for &format in Format::ALL {
        let (_, blocks, want) = records.iter().find(|record| record.0 == format).unwrap();
        let mut got = vec![f32::NAN; 512];
        format.decode(blocks, &mut got);
        assert_eq!(&got, want, "{format:?}");
    }
}

#[test]
fn the_encoder_matches_gguf_exactly() {
    let (_, blocks, source) = records().pop().unwrap();
    assert_eq!(encode_q8_0(&source), blocks);
}

#[test]
fn random_matrices_keep_a_product_at_its_inputs_size() {
    for &format in Format::ALL {
        let mut values = vec![0.0; 64 * 256];
        format.decode(&random::matrix(format, 64, 256, 1).data, &mut values);
        let gain = values.iter().map(|value| value * value).sum::<f32>() / 64.0;
        assert!((0.6..1.6).contains(&gain), "{format:?}: {gain}");
    }
}

#[test]
fn the_comparison_sees_each_kind_of_fault() {
    let passes = |got: &[f32]| Check::compare("", got, &[1.0, 2.0]).passed();
    assert!(passes(&[1.001, 2.0]));
    for wrong in [&[1.0][..], &[1.0, f32::NAN], &[1.1, 2.0], &[2.0, 4.0], &[0.0, 0.0]] {
        assert!(!passes(wrong), "{wrong:?}");
    }
}

#[test]
fn tables_of_integers_are_read_exactly() {
    let mut values = [0.0; 3];
    Format::from_id(26).unwrap().decode(bytemuck::bytes_of(&[0, -7, 129_279]), &mut values);
    assert_eq!(values, [0.0, -7.0, 129_279.0]);
}
