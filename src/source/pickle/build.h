/* Making values, within the limits: the parts of the pickle reader behind machine.c. */
#ifndef WP_SOURCE_PICKLE_BUILD_H
#define WP_SOURCE_PICKLE_BUILD_H

#include "source/pickle/pickle.h"

/* ---- value.c --------------------------------------------------------------------------------- */

wp_status wp_value_new(wp_pickle *pickle, wp_value_kind kind, wp_value **out, wp_error *error);
wp_status wp_value_new_string(wp_pickle *pickle, wp_value_kind kind, const void *data, size_t size,
                              wp_value **out, wp_error *error);
/* For a long string, which stays where it is. */
wp_status wp_value_new_stored(wp_pickle *pickle, wp_value_kind kind, const wp_region *stored,
                              wp_value **out, wp_error *error);
wp_status wp_value_new_object(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                              wp_error *error);
wp_status wp_values_extend(wp_pickle *pickle, wp_values *list, wp_value *const *items, size_t count,
                           wp_error *error);

/* ---- literal.c ------------------------------------------------------------------------------- */

/* From little-endian two's complement. */
wp_status wp_literal_binary(wp_pickle *pickle, const uint8_t *data, size_t size, wp_value **out,
                            wp_error *error);

/* The lines of protocol 0. Each may change the line. */
typedef wp_status wp_literal_fn(wp_pickle *pickle, wp_buffer *line, wp_value **out,
                                wp_error *error);
wp_literal_fn wp_literal_integer, wp_literal_real, wp_literal_string, wp_literal_unicode;

/* ---- latin1.c -------------------------------------------------------------------------------- */

/* The bytes that a text stands for. Reads it once, and keeps a small index of it in `arena`. */
wp_status wp_region_latin1(const wp_region *text, wp_arena *arena, wp_region *out, wp_error *error);

/* ---- call.c ---------------------------------------------------------------------------------- */

/* A plain value where the call is only an older protocol's way to write one; else an object. */
wp_status wp_pickle_call(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                         wp_error *error);

#endif
