// What the card and the host tell each other about experts. src/mail.rs holds these types for the host.
#pragma once

// What the host says of a step.
struct Orders {
    u32 ticket;     // Marks this step's posts and answers; 0 where the host does not listen.
    u8 by_link[28]; // Of the n experts that a layer misses, the card reads by_link[n] itself. The last stands for more.
};

// One token's choices in one layer, in mapped memory.
struct Post {
    u32 ticket;
    u32 row_ticket;      // Marks the token's row, which another block writes.
    u16 on_cpu, on_link; // Bit i stands for choice i. An expert that is fetched shows in its first token alone.
    u16 experts[16];
    float factors[16];
    u32 pad[5];
};

// The host's word in one layer, in mapped memory.
struct Answer {
    u32 ticket;
    u32 late; // Set by a kernel that gave up waiting.
};

// Windows resets a card whose kernel runs for two seconds.
constexpr u64 PATIENCE_NS = 1'500'000'000;

DEVICE void await(Answer* answer, u32 ticket, u64 patience) {
    for (const u64 start = nanoseconds(); load_volatile(&answer->ticket) != ticket;) {
        if (nanoseconds() - start > patience) return store_volatile(&answer->late, 1u);
    }
    fence_device();
}

DEVICE void announce(u32* flag, u32 ticket) {
    fence_system();
    store_volatile(flag, ticket);
}
