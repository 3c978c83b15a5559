#include "base/utf8.h"

#include <string.h>

/* Not mbrtowc: what a checkpoint holds must not depend on which locales a machine has. */
size_t wp_utf8_read(const char *text, size_t left, uint32_t *code) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    *code = bytes[0];
    if (bytes[0] < 0x80) {
        return bytes[0] ? 1 : 0;
    }
    size_t length = (size_t)__builtin_clz(~((unsigned)bytes[0] << 24U));
    if (length < 2 || length > 4 || length > left) {
        return 0;
    }
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0U) != 0x80) {
            return 0;
        }
        *code = *code << 6U | (bytes[i] & 0x3fU);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code >= smallest[length] && *code <= 0x10ffff && !surrogate ? length : 0;
}

bool wp_utf8_is_valid(const char *text, size_t size) {
    size_t at = 0;
    uint32_t code;
    for (size_t length; at < size && (length = wp_utf8_read(text + at, size - at, &code));) {
        at += length;
    }
    return at == size;
}

size_t wp_utf8_byte_order_mark(const char *text, size_t size) {
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

/* Controls, line separators, and the marks that make a line read in another order. */
static bool is_control(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

void wp_utf8_write(wp_buffer *out, const char *text, size_t size, const char *special) {
    size_t written = 0;
    for (size_t at = 0; at < size;) {
        uint32_t code;
        size_t length = wp_utf8_read(text + at, size - at, &code);
        bool is_special = special && length == 1 && strchr(special, text[at]);
        if (length && !is_special && !(special && is_control(code))) {
            at += length;
            continue;
        }
        wp_buffer_add(out, text + written, at - written);
        if (is_special) {
            wp_buffer_printf(out, "\\%c", code == '\n' ? 'n' : code == '\t' ? 't' : text[at]);
        } else {
            wp_buffer_printf(out, length > 1 ? "\\u%04x" : "\\x%02x",
                             length ? code : (uint8_t)text[at]);
        }
        written = at += length ? length : 1;
    }
    wp_buffer_add(out, text + written, size - written);
}

bool wp_code_point_write(wp_buffer *text, uint32_t point) {
    static const uint8_t leads[] = {0, 0xC0, 0xE0, 0xF0};
    size_t rest = (size_t)(point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    uint8_t bytes[4] = {(uint8_t)(leads[rest] | point >> (6 * rest))};
    for (size_t i = 1; i <= rest; i++) {
        bytes[i] = (uint8_t)(0x80U | (point >> (6 * (rest - i)) & 0x3FU));
    }
    wp_buffer_add(text, bytes, rest + 1);
    return point <= 0x10FFFF;
}

char *wp_text_escape(const char *text, size_t size_bytes, bool for_terminal) {
    wp_buffer out = {0};
    wp_utf8_write(&out, text, size_bytes, for_terminal ? "\n\t" : NULL);
    if (out.failed) {
        wp_buffer_free(&out);
    }
    return out.data;
}
