// Cuts each part of a step into runs of LEN tokens, and numbers them without a table.
//
// Part p's runs count from first_row / LEN + p. With the parts in the order of their rows, no number is used twice and
// all are below (tokens − 1) / LEN + parts. Parts without rows may stand at the end.
#pragma once
#include "step.cuh"

template <int LEN> DEVICE int first_run(const Part& part, int index) { return part.first_row / LEN + index; }

// Tokens start .. start + len of `part`.
struct Run {
    Part part;
    int start, len;
};

// Its `len` is 0 where no run has that number.
template <int LEN> DEVICE Run find_run(const Part* parts, int count, int number) {
    for (int index = min(count - 1, number); index >= 0; index--) {
        const Part part = parts[index];
        const int start = (number - first_run<LEN>(part, index)) * LEN;
        if (0 <= start && start < part.len) return {part, start, min(LEN, part.len - start)};
    }
    return {};
}
