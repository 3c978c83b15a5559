/* Finding NaN and infinities in a tensor's bytes while they are hashed. */
#ifndef WP_FORMAT_FINITE_H
#define WP_FORMAT_FINITE_H

#include "base/kernels.h"
#include "waypost.h"

/* The worst that some values hold. As bits, each includes the one before. */
enum { WP_FINITE = 0U, WP_HAS_INFINITY = 1U, WP_HAS_NAN = 3U };

/* Hashes whole elements as wp_hash_bytes does, and says what they hold. */
wp_hash wp_hash_values(wp_dtype dtype, const void *data, size_t size, unsigned *holds);

#endif
