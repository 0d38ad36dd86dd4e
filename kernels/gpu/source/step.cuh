// The description of a step. It lies in device memory, so that a captured graph can be replayed as positions change.
// src/step.rs holds the same types for the host.
#pragma once

// Tokens in a page of keys and values.
constexpr int PAGE = 256;

// One sequence's share of a step: rows first_row .. first_row + len, at positions from `start` on.
struct Part {
    int first_row, len, start;
    u16 tentative;    // Whether recurrent state must stay as it is. Such a part has at most 8 rows.
    u16 again;        // Whether its rows run again, for the state alone. No kernel then needs to wait for its inputs.
    u64 block;        // The address of its fixed state.
    const u64* pages; // The addresses of its pages.
};

// One row of a step.
struct Token {
    int part, position;
};
