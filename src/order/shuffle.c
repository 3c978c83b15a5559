/* A shuffle that is computed one position at a time, and the seeds that go with it. */
#include "order/mix.h"
#include "waypost.h"

/* A Feistel network on a few bits is measurably uneven, so small sets get an exact shuffle. */
enum { EXACT_LIMIT = 64, ROUNDS = 16 };

enum purpose { SHUFFLING, SEEDING };

static uint64_t epoch_key(enum purpose purpose, uint64_t seed, uint64_t epoch) {
    return wp_mix(wp_mix(wp_mix(seed, 0), purpose), epoch);
}

/* Follows one element through the swaps of a Fisher-Yates shuffle, which needs no table. */
static uint64_t shuffle_exactly(uint64_t key, uint64_t count, uint64_t at) {
    for (uint64_t i = at ? at : 1; i < count; i++) {
        uint64_t other = (uint64_t)((__uint128_t)wp_mix(key, i) * (i + 1) >> 64U);
        if (at == i) {
            at = other;
        } else if (at == other) {
            at = i;
        }
    }
    return at;
}

/* Permutes the numbers of `bits` bits. The halves are combined by addition: with exclusive or, only
 * even permutations would ever come out. */
static uint64_t feistel(uint64_t key, unsigned bits, uint64_t value) {
    unsigned low_bits = bits / 2;
    uint64_t low_mask = (UINT64_C(1) << low_bits) - 1;
    uint64_t high_mask = (UINT64_C(1) << (bits - low_bits)) - 1;
    uint64_t low = value & low_mask;
    uint64_t high = value >> low_bits;
    for (uint64_t round = 0; round < ROUNDS; round += 2) {
        high = (high + wp_mix(key, round << 32U | low)) & high_mask;
        low = (low + wp_mix(key, (round + 1) << 32U | high)) & low_mask;
    }
    return high << low_bits | low;
}

uint64_t wp_order_index(uint64_t seed, uint64_t epoch, uint64_t count, uint64_t position) {
    if (count == 0) {
        return 0;
    }
    uint64_t key = wp_mix(epoch_key(SHUFFLING, seed, epoch), count);
    uint64_t at = position < count ? position : position % count;
    if (count <= EXACT_LIMIT) {
        return shuffle_exactly(key, count, at);
    }
    /* Walking the cycle until it comes back into range takes under two turns on average. */
    unsigned bits = 64 - (unsigned)__builtin_clzll(count - 1);
    do {
        at = feistel(key, bits, at);
    } while (at >= count);
    return at;
}

uint64_t wp_order_seed(uint64_t seed, uint64_t epoch, uint64_t position, uint32_t stream) {
    return wp_mix(wp_mix(epoch_key(SEEDING, seed, epoch), stream), position);
}
