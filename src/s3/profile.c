#include "s3/profile.h"

#include "base/error.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define BLANKS " \t\r"

typedef struct wp_profile_entry {
    const char *kind;
    const char *section;
    const char *group; /* the setting that this one is indented under, or NULL */
    const char *name;  /* NULL in the entry that stands for the section itself */
    const char *value;
} entry;

typedef struct parser {
    bool is_config;
    entry current;
    const char *outer; /* the section's last setting that was not indented under another */
    size_t outer_indent;
} parser;

static char *trim(char *text) {
    text += strspn(text, BLANKS);
    size_t size = strlen(text);
    while (size && strchr(BLANKS, text[size - 1])) {
        text[--size] = '\0';
    }
    return text;
}

static char *unquote(char *text) {
    size_t size = strlen(text);
    if (size >= 2 && strchr("\"'", text[0]) && text[size - 1] == text[0]) {
        text[size - 1] = '\0';
        return text + 1;
    }
    return text;
}

static bool read_section(parser *state, char *line) {
    char *end = strchr(line, ']');
    if (!end) {
        return false;
    }
    *end = '\0';
    char *title = trim(line + 1);
    state->current = (entry){.kind = "profile", .section = title};
    state->outer = NULL;
    if (state->is_config && strcmp(title, "default") != 0) {
        char *name = title + strcspn(title, BLANKS);
        if (*name) {
            *name++ = '\0';
        }
        state->current.kind = title;
        state->current.section = unquote(trim(name));
    }
    return true;
}

static bool read_setting(parser *state, char *line, size_t indent) {
    bool nested = state->outer && indent > state->outer_indent;
    char *value = line + strcspn(line, "=:");
    /* An indented line with no name continues a value, which no setting read here has. */
    if (!state->current.section || (!*value && !nested)) {
        return false;
    }
    if (*value) {
        *value++ = '\0';
    }
    state->current.group = nested ? state->outer : NULL;
    state->current.name = trim(line);
    state->current.value = trim(value);
    if (!nested) {
        state->outer = state->current.name;
        state->outer_indent = indent;
    }
    return true;
}

wp_status wp_profiles_parse(wp_profiles *profiles, const char *text, size_t size, bool is_config,
                            const char *path, wp_error *error) {
    const wp_hash hashes[] = {profiles->text_hash, wp_hash_bytes(text, size)};
    profiles->text_hash = wp_hash_bytes(hashes, sizeof hashes);
    char *rest = wp_arena_copy(&profiles->arena, text, size);
    if (!rest) {
        return WP_OUT_OF_MEMORY(error);
    }
    rest += wp_utf8_byte_order_mark(text, size);
    parser state = {.is_config = is_config};
    for (size_t number = 1; rest; number++) {
        char *raw = strsep(&rest, "\n");
        char *line = trim(raw);
        if (!*line || *line == '#' || *line == ';') {
            continue;
        }
        if (!(*line == '[' ? read_section(&state, line)
                           : read_setting(&state, line, (size_t)(line - raw)))) {
            return WP_FAIL(error, WP_INVALID,
                           "Line %zu of %s is neither a [section] nor a \"name = value\" in one.",
                           number, path);
        }
        WP_TRY(WP_RESERVE(profiles->entries, profiles->capacity, profiles->count + 1, error));
        profiles->entries[profiles->count++] = state.current;
    }
    return WP_OK;
}

static bool is_in(const entry *setting, const char *kind, const char *section) {
    return strcmp(setting->kind, kind) == 0 && strcmp(setting->section, section) == 0;
}

static bool is_named(const entry *setting, const char *name) {
    if (setting->group) {
        size_t size = strlen(setting->group);
        if (strncasecmp(name, setting->group, size) != 0 || name[size] != '.') {
            return false;
        }
        name += size + 1;
    }
    return setting->name && strcasecmp(setting->name, name) == 0;
}

const char *wp_profiles_get(const wp_profiles *profiles, const char *kind, const char *section,
                            const char *name) {
    for (size_t i = profiles->count; i > 0; i--) {
        const entry *setting = &profiles->entries[i - 1];
        if (is_in(setting, kind, section) && is_named(setting, name)) {
            return *setting->value ? setting->value : NULL;
        }
    }
    return NULL;
}

bool wp_profiles_has(const wp_profiles *profiles, const char *profile) {
    for (size_t i = 0; i < profiles->count; i++) {
        if (is_in(&profiles->entries[i], "profile", profile)) {
            return true;
        }
    }
    return false;
}

void wp_profiles_free(wp_profiles *profiles) {
    free(profiles->entries);
    wp_arena_free(&profiles->arena);
    *profiles = (wp_profiles){0};
}
