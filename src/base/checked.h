/* Arithmetic on sizes that come from files or callers. */
#ifndef WP_BASE_CHECKED_H
#define WP_BASE_CHECKED_H

#include <stdbool.h>
#include <stdint.h>

#if !defined(__BYTE_ORDER__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_SIZE_T__ != 8
#error "Waypost needs a little-endian 64-bit machine."
#endif

#define WP_KIB (UINT64_C(1) << 10U)
#define WP_MIB (UINT64_C(1) << 20U)
#define WP_GIB (UINT64_C(1) << 30U)
#define WP_SECOND_NS INT64_C(1000000000)
#define WP_COUNT(array) (sizeof(array) / sizeof((array)[0]))
/* For qsort: -1, 0 or 1. */
#define WP_ORDER(a, b) (((a) > (b)) - ((a) < (b)))

/* Both return false when the result passes INT64_MAX, so that it is also a valid file offset. */
static inline bool wp_add(uint64_t a, uint64_t b, uint64_t *sum) {
    return !__builtin_add_overflow(a, b, sum) && *sum <= INT64_MAX;
}

static inline bool wp_multiply(uint64_t a, uint64_t b, uint64_t *product) {
    return !__builtin_mul_overflow(a, b, product) && *product <= INT64_MAX;
}

/* Whether [offset, offset + size) lies within `limit` bytes. */
static inline bool wp_within(uint64_t offset, uint64_t size, uint64_t limit) {
    return offset <= limit && size <= limit - offset;
}

static inline uint64_t wp_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* `a` less `b`, or 0. */
static inline uint64_t wp_less(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline uint64_t wp_max(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t wp_round_down(uint64_t value, uint64_t unit) {
    return value - value % unit;
}

static inline uint64_t wp_round_up(uint64_t value, uint64_t unit) {
    return wp_round_down(value + unit - 1, unit);
}

#endif
