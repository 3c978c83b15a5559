/* Parses other tools' JSON within limits, because a parsed tree is many times its text's size. */
#ifndef WP_SOURCE_COMMON_JSON_H
#define WP_SOURCE_COMMON_JSON_H

#include "waypost.h"

#include <jansson.h>

/* docs/formats.md states it. A tensor in a safetensors header takes about seven. */
#define WP_FOREIGN_JSON_MAX_VALUES 4000000

/* The text must be one object with distinct keys. Release `*out` with json_decref. */
wp_status wp_foreign_json_parse(const char *path, const char *text, size_t size, json_t **out,
                                wp_error *error);

#endif
