#include "format/json.h"

#include "base/checked.h"
#include "base/error.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

const char *wp_real_format(double value, char text[32]) {
    char local[40];
    if (!isfinite(value)) {
        (void)snprintf(text, 32, "%s%s", value < 0 ? "-" : "", isnan(value) ? "nan" : "inf");
        return text;
    }
    for (int digits = 15; digits <= 17; digits++) {
        (void)snprintf(local, sizeof local, "%.*g", digits, value);
        if (strtod(local, NULL) == value) {
            break;
        }
    }
    size_t size = 0;
    for (const char *at = local; *at; at++) {
        if (strchr("0123456789+-e", *at)) {
            text[size++] = *at;
        } else if (size == 0 || text[size - 1] != '.') {
            text[size++] = '.'; /* whatever the locale uses for a point */
        }
    }
    text[size] = '\0';
    if (!strpbrk(text, ".e")) {
        memcpy(text + size, ".0", 3);
    }
    return text;
}

void wp_json_write_string(wp_buffer *out, const char *text) {
    size_t size = strlen(text);
    size_t written = 0;
    wp_buffer_text(out, "\"");
    for (size_t at = 0; at < size;) {
        unsigned char byte = (unsigned char)text[at];
        size_t length = wp_utf8_read(text + at, size - at, &(uint32_t){0});
        if (length && byte >= ' ' && byte != '"' && byte != '\\') {
            at += length;
            continue;
        }
        wp_buffer_add(out, text + written, at - written);
        wp_buffer_text(out, length ? "\\u00" : "\\\\x");
        wp_buffer_hex(out, &byte, 1);
        written = ++at;
    }
    wp_buffer_add(out, text + written, size - written);
    wp_buffer_text(out, "\"");
}

void wp_json_write_dims(wp_buffer *out, int ndim, const int64_t *dims) {
    wp_buffer_text(out, "[");
    for (int d = 0; d < ndim; d++) {
        wp_buffer_text(out, d ? "," : "");
        wp_buffer_integer(out, dims[d]);
    }
    wp_buffer_text(out, "]");
}

void wp_json_write_real(wp_buffer *out, double value) {
    char text[32];
    uint64_t bits = 0;
    if (isfinite(value)) {
        wp_buffer_text(out, wp_real_format(value, text));
        return;
    }
    memcpy(&bits, &value, sizeof bits);
    bits = __builtin_bswap64(bits);
    wp_buffer_text(out, "{\"real\":\"");
    wp_buffer_hex(out, &bits, sizeof bits);
    wp_buffer_text(out, "\"}");
}

void wp_json_write_hash(wp_buffer *out, wp_hash hash) {
    wp_buffer_text(out, "\"");
    wp_buffer_hex(out, hash.bytes, sizeof hash.bytes);
    wp_buffer_text(out, "\"");
}

void wp_json_write_metrics(wp_buffer *out, const wp_metric *metrics, size_t count) {
    wp_buffer_text(out, "{");
    for (size_t i = 0; i < count; i++) {
        wp_buffer_text(out, i ? "," : "");
        wp_json_write_string(out, metrics[i].name);
        wp_buffer_text(out, ":");
        wp_json_write_real(out, metrics[i].value);
    }
    wp_buffer_text(out, "}");
}

static int append_dumped(const char *text, size_t size, void *out) {
    wp_buffer_add(out, text, size);
    return 0;
}

void wp_json_write_value(wp_buffer *out, const json_t *value) {
    if (json_dump_callback(value, append_dumped, out, JSON_COMPACT | JSON_ENCODE_ANY) != 0) {
        out->failed = true;
    }
}

wp_status wp_json_malformed(const char *label, const char *what, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: its %s is malformed.", label, what);
}

/* Jansson's lexer ignores a failure to grow its token buffer, and then drops a character, reads
 * past the buffer or aborts. The buffer never shrinks, so the text is fed as `["xx...x", TEXT]`: it
 * does all its growing in the first string, where the parse can still be stopped safely. */
typedef struct feed {
    const char *parts[4]; /* NULL is padding */
    size_t sizes[4];
    size_t part;
    size_t done;
    bool closed;
} feed;

static size_t feed_parser(void *buffer, size_t room, void *context) {
    feed *from = context;
    while (from->part < WP_COUNT(from->parts) && from->done == from->sizes[from->part]) {
        from->part++;
        from->done = 0;
    }
    if (from->part == 2 && errno == ENOMEM) {
        return 0;
    }
    if (from->part == WP_COUNT(from->parts)) {
        *(char *)buffer = ']';
        from->closed = !from->closed;
        return from->closed;
    }
    size_t size = wp_min(room, from->sizes[from->part] - from->done);
    if (from->parts[from->part]) {
        memcpy(buffer, from->parts[from->part] + from->done, size);
    } else {
        memset(buffer, 'x', size);
    }
    from->done += size;
    return size;
}

/* Longer than any token, and clear of the powers of two at which the buffer grows. */
static size_t padding_for(const char *text, size_t size) {
    size_t padding = 48;
    bool quoted = false;
    bool escaped = false;
    for (size_t at = 0, start = 0; at < size; at++) {
        quoted ^= text[at] == '"' && !escaped;
        escaped = quoted && text[at] == '\\' && !escaped;
        padding *= at - start + 8 > padding ? 2 : 1;
        start = !quoted && (text[at] == ',' || text[at] == ' ') ? at : start;
    }
    return padding;
}

wp_status wp_json_parse(const char *text, size_t size, const char *label, json_t **out,
                        wp_error *error) {
    json_error_t problem;
    feed from = {{"[\"", NULL, "\",", text}, {2, padding_for(text, size), 2, size}, 0, 0, false};
    errno = 0;
    json_t *pair = json_load_callback(feed_parser, &from, JSON_REJECT_DUPLICATES, &problem);
    bool extra = json_array_size(pair) > 2;
    *out = extra ? NULL : json_incref(json_array_get(pair, 1));
    json_decref(pair);
    if (extra) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: text follows its end.", label);
    }
    /* Jansson reports a failed allocation as bad syntax, which must not pass for damage. */
    if (errno == ENOMEM) {
        json_decref(*out);
        *out = NULL;
        return WP_OUT_OF_MEMORY(error);
    }
    if (!*out) {
        return problem.text[0]
                   ? WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s.", label, problem.text)
                   : WP_OUT_OF_MEMORY(error);
    }
    return WP_OK;
}

static bool read_hex(const char *text, void *data, size_t size) {
    unsigned char *bytes = data;
    for (size_t i = 0; i < 2 * size; i++) {
        bool digit = text[i] >= '0' && text[i] <= '9';
        if (!digit && (text[i] < 'a' || text[i] > 'f')) {
            return false;
        }
        unsigned nibble = (unsigned)(digit ? text[i] - '0' : text[i] - 'a' + 10);
        bytes[i / 2] = (unsigned char)(i % 2 ? bytes[i / 2] | nibble : nibble << 4U);
    }
    return true;
}

bool wp_json_read_hex(const json_t *value, void *data, size_t size) {
    return json_is_string(value) && json_string_length(value) == 2 * size &&
           read_hex(json_string_value(value), data, size);
}

bool wp_json_read_real(const json_t *value, double *real) {
    uint64_t bits = 0;
    if (json_is_real(value)) {
        *real = json_real_value(value);
        return true;
    }
    if (!wp_json_read_hex(json_object_get(value, "real"), &bits, sizeof bits)) {
        return false;
    }
    bits = __builtin_bswap64(bits);
    memcpy(real, &bits, sizeof bits);
    return true;
}

bool wp_json_read_count(const json_t *value, uint64_t *count) {
    *count = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && *count <= INT64_MAX;
}

wp_status wp_json_read_metrics(const json_t *value, const char *label, wp_arena *arena,
                               const wp_metric **metrics, size_t *count, wp_error *error) {
    wp_metric *read;
    const char *name = NULL;
    json_t *number = NULL;
    WP_TRY(WP_ALLOCATE(arena, read, json_object_size(value), error));
    if (!json_is_object(value)) {
        return wp_json_malformed(label, "list of metrics", error);
    }
    *metrics = read;
    *count = json_object_size(value);
    json_object_foreach((json_t *)value, name, number) {
        WP_TRY(wp_arena_keep(arena, name, &read->name, error));
        if (!wp_json_read_real(number, &read++->value)) {
            return wp_json_malformed(label, "list of metrics", error);
        }
    }
    return WP_OK;
}

/* No version may change these two, or the place of the hash between them. */

#define VERSION_KEY "\",\"version\":"
enum { HASH_AT = sizeof WP_ENVELOPE_OPENING - 1, HASHED_FROM = HASH_AT + 2 * sizeof(wp_hash) };

void wp_envelope_begin(wp_buffer *out) {
    wp_buffer_printf(out, WP_ENVELOPE_OPENING "%032d" VERSION_KEY "%d,\n", 0, WP_FORMAT_VERSION);
}

wp_status wp_envelope_seal(wp_buffer *out, wp_error *error) {
    WP_TRY(wp_buffer_check(out, error));
    wp_hash hash = wp_hash_bytes(out->data + HASHED_FROM, out->size - HASHED_FROM);
    wp_hex_write(out->data + HASH_AT, hash.bytes, sizeof hash.bytes);
    return WP_OK;
}

bool wp_envelope_resembles(const char *text, size_t size) {
    static const char wiped[HASH_AT];
    size_t start = size < HASH_AT ? size : HASH_AT;
    return memcmp(text, WP_ENVELOPE_OPENING, start) == 0 || memcmp(text, wiped, start) == 0 ||
           (size >= HASHED_FROM + strlen(VERSION_KEY) &&
            memcmp(text + HASHED_FROM, VERSION_KEY, strlen(VERSION_KEY)) == 0);
}

wp_status wp_envelope_open(const char *text, size_t size, const char *label, size_t *body,
                           wp_hash *hash, wp_error *error) {
    size_t at = HASHED_FROM + strlen(VERSION_KEY);
    if (size == 0) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: it is empty.", label);
    }
    if (size <= at || memcmp(text, WP_ENVELOPE_OPENING, HASH_AT) != 0 ||
        !read_hex(text + HASH_AT, hash->bytes, sizeof hash->bytes) ||
        !wp_hash_equal(*hash, wp_hash_bytes(text + HASHED_FROM, size - HASHED_FROM)) ||
        memcmp(text + HASHED_FROM, VERSION_KEY, strlen(VERSION_KEY)) != 0) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: its checksum does not match.", label);
    }
    int version = 0;
    for (; at < size && text[at] >= '0' && text[at] <= '9' && version < 1000000; at++) {
        version = version * 10 + (text[at] - '0');
    }
    if (version > WP_FORMAT_VERSION) {
        return WP_FAIL(error, WP_TOO_NEW,
                       "%s has format version %d, and Waypost %s reads up to version %d. "
                       "Upgrade Waypost to read it.",
                       label, version, WP_VERSION, WP_FORMAT_VERSION);
    }
    if (version == 0 || size - at < 2 || memcmp(text + at, ",\n", 2) != 0) {
        return wp_json_malformed(label, "version", error);
    }
    *body = at + 2;
    return WP_OK;
}
