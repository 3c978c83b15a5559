/* Python's pickles, protocols 0 to 5, read into a graph of inert values. Nothing is imported or
 * called: a call becomes a record of what would have been called, and with what. */
#ifndef WP_SOURCE_PICKLE_PICKLE_H
#define WP_SOURCE_PICKLE_PICKLE_H

#include "base/checked.h"
#include "source/input/cursor.h"

#include <string.h>

/* A tensor takes about 25 values. */
#define WP_PICKLE_MAX_VALUES 10000000
/* For the parsed graph. Long strings stay in the file and do not count. */
#define WP_PICKLE_MAX_BYTES WP_GIB
#define WP_PICKLE_SHORT_BYTES 512

typedef enum wp_value_kind {
    WP_VALUE_NONE,
    WP_VALUE_FLAG,
    WP_VALUE_INTEGER,
    WP_VALUE_REAL,
    /* Strings. */
    WP_VALUE_BIG_INTEGER, /* in hexadecimal */
    WP_VALUE_GLOBAL,      /* "module.name" */
    WP_VALUE_TEXT,
    WP_VALUE_BYTES,
    WP_VALUE_OLD_STRING, /* Python 2's str, which served as both */
    /* Lists. */
    WP_VALUE_LIST,
    WP_VALUE_TUPLE,
    WP_VALUE_SET,
    WP_VALUE_FROZENSET,
    WP_VALUE_DICT,       /* keys and values in turn */
    WP_VALUE_PERSISTENT, /* one item: the id of something that is stored outside the pickle */
    WP_VALUE_OBJECT
} wp_value_kind;

typedef struct wp_value wp_value;

typedef struct wp_values {
    wp_value **items;
    uint32_t count;
    uint32_t capacity;
} wp_values;

typedef struct wp_object {
    wp_value *callable;
    wp_value *args;   /* a tuple */
    wp_value *kwargs; /* or NULL */
    wp_value *state;  /* or NULL */
    wp_values items;  /* appended, as to a list */
    wp_values pairs;  /* set, as in a dict */
} wp_object;

/* Values may be shared, and may contain themselves. */
struct wp_value {
    wp_value_kind kind;
    bool entered; /* for walks: on the path from the root */
    bool cyclic;  /* for walks: a cycle was found below */
    /* Worked out once: a text's Latin-1 bytes, or the torch storage that this stands for. */
    void *meaning;
    union {
        int64_t integer; /* also of a flag */
        double real;
        struct {
            const char *data; /* followed by a NUL; NULL if the string is left in `stored` */
            uint64_t size;
            const wp_region *stored;
        };
        wp_values list;
        wp_object *object;
    };
};

/* What the pickles of one file share. Starts as {.path = ..., .arena = ...}. */
typedef struct wp_pickle {
    const char *path;
    wp_arena *arena;    /* holds the values */
    unsigned doublings; /* of the limits on values, opcodes and memory */
    uint64_t value_count;
    uint64_t held_bytes;
    uint64_t parsed_bytes;
    wp_values persistent; /* of the latest pickle */
    bool names_mxnet;
} wp_pickle;

static inline uint64_t wp_pickle_max_values(const wp_pickle *pickle) {
    return (uint64_t)WP_PICKLE_MAX_VALUES << pickle->doublings;
}

/* Reads one pickle, and leaves the cursor just after it. */
wp_status wp_pickle_parse(wp_pickle *pickle, wp_byte_cursor *cursor, wp_value **out);

/* "<path> is damaged: <what> in its pickle is malformed." */
#define WP_PICKLE_MALFORMED(pickle, what, error)                                                   \
    WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s in its pickle is malformed.", (pickle)->path,    \
            what)

/* These accept NULL and any kind of value, so that they can be chained. */

/* An item of a list or tuple, or NULL. */
wp_value *wp_value_at(const wp_value *sequence, size_t index);
size_t wp_value_length(const wp_value *sequence);
/* A short text, or "". */
const char *wp_value_text(const wp_value *value);
/* The name of a global, or of the global that an object calls; or "". */
const char *wp_value_name(const wp_value *value);
/* The keys and values of a dict or of an object that is filled like one. Never NULL. */
const wp_values *wp_value_pairs(const wp_value *value);
/* The value of a text key, or NULL. Takes time in proportion to the dict. */
wp_value *wp_value_get(const wp_value *dict, const char *key);
/* False unless the value is an integer that is not negative. */
bool wp_value_size(const wp_value *value, uint64_t *size);
/* Reads a tuple of up to WP_MAX_DIMS such integers. */
bool wp_value_dims(const wp_value *value, int *ndim, int64_t *dims);
/* Where the bytes of a string are. False for other kinds. */
bool wp_value_region(const wp_pickle *pickle, const wp_value *value, wp_region *region);

static inline bool wp_value_is(const wp_value *value, wp_value_kind kind) {
    return value && value->kind == kind;
}

static inline bool wp_value_is_mxnet(const wp_value *value) {
    return wp_value_is(value, WP_VALUE_OBJECT) &&
           strncmp(wp_value_name(value), "mxnet.", strlen("mxnet.")) == 0;
}

#endif
