/* Blackman and Vigna's xoshiro256**, seeded through SplitMix64 as they advise. */
#include "base/checked.h"
#include "order/mix.h"
#include "waypost.h"

static uint64_t rotate(uint64_t bits, unsigned by) {
    return bits << by | bits >> (64 - by);
}

void wp_random_seed(wp_random *random, uint64_t seed) {
    for (size_t i = 0; i < WP_COUNT(random->state); i++) {
        random->state[i] = wp_mix(seed, i);
    }
}

uint64_t wp_random_next(wp_random *random) {
    uint64_t *state = random->state;
    /* A struct that was zeroed and never seeded would give zeros for ever. */
    if ((state[0] | state[1] | state[2] | state[3]) == 0) {
        wp_random_seed(random, 0);
    }
    uint64_t result = rotate(state[1] * 5, 7) * 9;
    uint64_t shifted = state[1] << 17U;
    state[2] ^= state[0];
    state[3] ^= state[1];
    state[1] ^= state[2];
    state[0] ^= state[3];
    state[2] ^= shifted;
    state[3] = rotate(state[3], 45);
    return result;
}

/* Lemire's method: scale by multiplying, and draw again in the rare cases that would be biased. */
uint64_t wp_random_below(wp_random *random, uint64_t bound) {
    __uint128_t scaled = (__uint128_t)wp_random_next(random) * bound;
    if ((uint64_t)scaled < bound) {
        uint64_t biased = (0 - bound) % bound;
        while ((uint64_t)scaled < biased) {
            scaled = (__uint128_t)wp_random_next(random) * bound;
        }
    }
    return (uint64_t)(scaled >> 64U);
}

double wp_random_uniform(wp_random *random) {
    return (double)(wp_random_next(random) >> 11U) * 0x1p-53;
}
