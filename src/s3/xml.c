#include "s3/xml.h"

#include "base/checked.h"
#include "base/code_point.h"

#include <stdlib.h>
#include <string.h>

typedef enum tag_kind { TAG_OPEN, TAG_CLOSE, TAG_EMPTY, TAG_OTHER } tag_kind;

typedef struct tag {
    tag_kind kind;
    const char *start;
    wp_xml name;
} tag;

static const struct {
    const char *entity;
    char letter;
} entities[] = {{"&amp;", '&'}, {"&lt;", '<'}, {"&gt;", '>'}, {"&quot;", '"'}, {"&apos;", '\''}};

static size_t size_of(wp_xml text) {
    return (size_t)(text.end - text.at);
}

static bool take(wp_xml *text, const char *word) {
    size_t size = strlen(word);
    if (size_of(*text) < size || memcmp(text->at, word, size) != 0) {
        return false;
    }
    text->at += size;
    return true;
}

static bool skip_past(wp_xml *text, const char *word) {
    for (; text->at < text->end; text->at++) {
        if (*text->at == *word && take(text, word)) {
            return true;
        }
    }
    return false;
}

static bool is_named(const tag *found, const char *name) {
    wp_xml rest = found->name;
    return take(&rest, name) && rest.at == rest.end;
}

static bool read_tag(wp_xml *text, tag *found) {
    if (!skip_past(text, "<")) {
        return false;
    }
    *found = (tag){.kind = TAG_OTHER, .start = text->at - 1};
    if (take(text, "?")) {
        return skip_past(text, "?>");
    }
    if (take(text, "!--")) {
        return skip_past(text, "-->");
    }
    if (take(text, "!")) {
        return skip_past(text, take(text, "[CDATA[") ? "]]>" : ">");
    }
    found->kind = take(text, "/") ? TAG_CLOSE : TAG_OPEN;
    found->name.at = text->at;
    while (text->at < text->end && !strchr(" \t\r\n/>", *text->at)) {
        text->at++;
    }
    found->name.end = text->at;
    while (text->at < text->end) {
        if (take(text, "/>")) {
            found->kind = TAG_EMPTY;
            return true;
        }
        const char letter[] = {*text->at++, '\0'};
        if (*letter == '>') {
            return true;
        }
        if ((*letter == '"' || *letter == '\'') && !skip_past(text, letter)) {
            return false;
        }
    }
    return false;
}

bool wp_xml_next(wp_xml *rest, const char *name, wp_xml *child) {
    size_t depth = 0;
    const char *content = NULL;
    tag found;
    while (read_tag(rest, &found)) {
        if (depth == 0 && found.kind == TAG_EMPTY && is_named(&found, name)) {
            *child = (wp_xml){rest->at, rest->at};
            return true;
        }
        if (found.kind == TAG_OPEN && depth++ == 0 && is_named(&found, name)) {
            content = rest->at;
        }
        if (found.kind == TAG_CLOSE && depth == 0) {
            return false;
        }
        if (found.kind == TAG_CLOSE && --depth == 0 && content) {
            *child = (wp_xml){content, found.start};
            return is_named(&found, name);
        }
    }
    return false;
}

bool wp_xml_child(wp_xml parent, const char *name, wp_xml *child) {
    return wp_xml_next(&parent, name, child);
}

static bool decode_entity(wp_xml *text, wp_buffer *out) {
    for (size_t i = 0; i < WP_COUNT(entities); i++) {
        if (take(text, entities[i].entity)) {
            wp_buffer_add(out, &entities[i].letter, 1);
            return true;
        }
    }
    bool hexadecimal = take(text, "&#x");
    if (!hexadecimal && !take(text, "&#")) {
        return false;
    }
    char digits[12] = {0};
    memcpy(digits, text->at, wp_min(size_of(*text), sizeof digits - 1));
    char *end = NULL;
    long code = strtol(digits, &end, hexadecimal ? 16 : 10);
    if (*end != ';' || code <= 0 || code > 0x10ffff) {
        return false;
    }
    text->at += end + 1 - digits;
    wp_code_point_write(out, (uint32_t)code);
    return true;
}

static bool decode(wp_xml text, wp_buffer *out) {
    if (memchr(text.at, '\0', size_of(text))) {
        return false;
    }
    while (text.at < text.end) {
        if (take(&text, "<![CDATA[")) {
            const char *start = text.at;
            if (!skip_past(&text, "]]>")) {
                return false;
            }
            wp_buffer_add(out, start, (size_t)(text.at - start) - strlen("]]>"));
        } else if (*text.at != '&' && *text.at != '<') {
            wp_buffer_add(out, text.at++, 1);
        } else if (!decode_entity(&text, out)) {
            return false;
        }
    }
    return true;
}

bool wp_xml_text(wp_xml parent, const char *name, wp_buffer *out) {
    wp_xml child;
    wp_buffer_truncate(out, 0);
    if (wp_xml_child(parent, name, &child) && decode(child, out) && !out->failed) {
        return true;
    }
    wp_buffer_truncate(out, 0);
    return false;
}

wp_xml wp_xml_document(const wp_buffer *bytes) {
    const char *text = wp_buffer_string(bytes);
    return (wp_xml){text, text + bytes->size};
}

void wp_xml_escape(wp_buffer *out, const char *text) {
    for (; *text; text++) {
        if (strchr("&<>", *text)) {
            wp_buffer_printf(out, "&#%d;", *text);
        } else {
            wp_buffer_add(out, text, 1);
        }
    }
}
