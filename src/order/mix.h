/* The arithmetic under every shuffle and seed. Changing any of it changes the data order, and with
 * it the result of every resumed run. */
#ifndef WP_ORDER_MIX_H
#define WP_ORDER_MIX_H

#include <stdint.h>

/* Output number `index` of Steele, Lea and Flood's SplitMix64, started from `key`. It is one to one
 * in each argument. */
static inline uint64_t wp_mix(uint64_t key, uint64_t index) {
    uint64_t bits = key + (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30U) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27U) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31U;
}

#endif
