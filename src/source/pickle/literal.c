/* Integers of any size, and the numbers and escaped strings of the text protocol. */
#include "source/pickle/build.h"

#include "base/error.h"
#include "base/utf8.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

/* Python's own limit: converting decimal digits takes quadratic time. */
enum { MAX_DIGITS = 4300 };

static wp_status new_big_integer(wp_pickle *pickle, const uint8_t *data, size_t size,
                                 wp_value **out, wp_error *error) {
    bool negative = data[size - 1] >= 0x80;
    size_t lowest = 0;
    while (!data[lowest]) {
        lowest++;
    }
    wp_buffer text = {0};
    wp_buffer_text(&text, negative ? "-0x" : "0x");
    size_t prefix = text.size;
    for (size_t i = size; i-- > 0;) {
        /* Negating keeps the low zeros, negates the first other byte and inverts the rest. */
        uint8_t byte = !negative ? data[i] : (uint8_t)(i <= lowest ? -data[i] : ~data[i]);
        if (text.size > prefix) {
            wp_buffer_hex(&text, &byte, 1);
        } else if (byte) {
            wp_buffer_printf(&text, "%x", byte);
        }
    }
    wp_status status = wp_buffer_check(&text, error);
    if (status == WP_OK) {
        status =
            wp_value_new_string(pickle, WP_VALUE_BIG_INTEGER, text.data, text.size, out, error);
    }
    wp_buffer_free(&text);
    return status;
}

wp_status wp_literal_binary(wp_pickle *pickle, const uint8_t *data, size_t size, wp_value **out,
                            wp_error *error) {
    while (size > 1 && data[size - 1] == (data[size - 2] >= 0x80 ? 0xFF : 0)) {
        size--;
    }
    if (size > sizeof(int64_t)) {
        return new_big_integer(pickle, data, size, out, error);
    }
    WP_TRY(wp_value_new(pickle, WP_VALUE_INTEGER, out, error));
    if (size) {
        (*out)->integer = data[size - 1] >= 0x80 ? -1 : 0;
        memcpy(&(*out)->integer, data, size);
    }
    return WP_OK;
}

wp_status wp_literal_integer(wp_pickle *pickle, wp_buffer *line, wp_value **out, wp_error *error) {
    const char *text = wp_buffer_string(line);
    if (strcmp(text, "00") == 0 || strcmp(text, "01") == 0) {
        WP_TRY(wp_value_new(pickle, WP_VALUE_FLAG, out, error));
        (*out)->integer = text[1] == '1';
        return WP_OK;
    }
    bool negative = text[0] == '-';
    const char *digits = text + negative;
    size_t count = strspn(digits, "0123456789");
    if (!count || negative + count + (digits[count] == 'L') != line->size) {
        return WP_PICKLE_MALFORMED(pickle, "an integer", error);
    }
    if (count > MAX_DIGITS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has an integer past the limit of %d digits.",
                       pickle->path, MAX_DIGITS);
    }
    /* Nine digits fit a word, and arithmetic that wraps gives two's complement. */
    uint32_t words[MAX_DIGITS / 9 + 2];
    size_t word_count = count / 9 + 2;
    memset(words, 0, word_count * sizeof *words);
    for (size_t at = 0; at < count;) {
        int64_t scale = 1;
        int64_t carry = 0;
        for (; at < count && scale < 1000000000; scale *= 10) {
            carry = carry * 10 + (digits[at++] - '0');
        }
        carry = negative ? -carry : carry;
        for (size_t i = 0; i < word_count; i++) {
            carry += words[i] * scale;
            words[i] = (uint32_t)carry;
            carry = (carry - words[i]) / (INT64_C(1) << 32U);
        }
    }
    return wp_literal_binary(pickle, (const uint8_t *)words, word_count * sizeof *words, out,
                             error);
}

wp_status wp_literal_real(wp_pickle *pickle, wp_buffer *line, wp_value **out, wp_error *error) {
    /* The program's own locale may write a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) {
        return WP_OUT_OF_MEMORY(error);
    }
    char *end = NULL;
    double real = strtod_l(wp_buffer_string(line), &end, plain);
    freelocale(plain);
    if (!line->size || end != line->data + line->size) {
        return WP_PICKLE_MALFORMED(pickle, "a float", error);
    }
    WP_TRY(wp_value_new(pickle, WP_VALUE_REAL, out, error));
    (*out)->real = real;
    return WP_OK;
}

/* Reads up to `limit` digits and returns how many. */
static size_t read_digits(const char *text, size_t limit, uint32_t base, uint32_t *value) {
    static const char digits[] = "0123456789abcdef";
    size_t count = 0;
    for (*value = 0; count < limit; count++) {
        char digit = text[count];
        const char *found = memchr(digits, digit >= 'A' && digit <= 'F' ? digit + 32 : digit, base);
        if (!found) {
            break;
        }
        *value = *value * base + (uint32_t)(found - digits);
    }
    return count;
}

/* Python 2's repr of a str. It is unescaped in place, since that only shortens it. */
wp_status wp_literal_string(wp_pickle *pickle, wp_buffer *line, wp_value **out, wp_error *error) {
    static const char escapes[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char *text = line->data;
    if (line->size < 2 || text[0] != text[line->size - 1] || (*text != '\'' && *text != '"')) {
        return WP_PICKLE_MALFORMED(pickle, "a string", error);
    }
    wp_buffer_truncate(line, line->size - 1);
    size_t size = 0;
    for (size_t at = 1; at < line->size;) {
        uint32_t byte = (uint8_t)text[at++];
        if (byte == '\\') {
            const char *escape = memchr(escapes, text[at], sizeof escapes - 1);
            if (escape) {
                byte = (uint8_t)meanings[escape - escapes];
                at++;
            } else if (text[at] >= '0' && text[at] <= '7') {
                at += read_digits(text + at, 3, 8, &byte);
            } else if (text[at] == 'x' && read_digits(text + at + 1, 2, 16, &byte) == 2) {
                at += 3;
            } else {
                return WP_PICKLE_MALFORMED(pickle, "a string", error);
            }
        }
        text[size++] = (char)byte;
    }
    return wp_value_new_string(pickle, WP_VALUE_OLD_STRING, text, size, out, error);
}

/* The codec raw-unicode-escape: Latin-1, in which only \u and \U are special. */
wp_status wp_literal_unicode(wp_pickle *pickle, wp_buffer *line, wp_value **out, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer text = {0};
    for (size_t at = 0; at < line->size;) {
        uint32_t point = (uint8_t)line->data[at++];
        const char *next = line->data + at;
        size_t digits = point != '\\' ? 0 : *next == 'u' ? 4 : *next == 'U' ? 8 : 0;
        if ((digits && read_digits(next + 1, digits, 16, &point) != digits) ||
            !wp_code_point_write(&text, point)) {
            WP_CHECK(WP_PICKLE_MALFORMED(pickle, "a string", error));
        }
        at += digits ? digits + 1 : 0;
    }
    WP_CHECK(wp_buffer_check(&text, error));
    status = wp_value_new_string(pickle, WP_VALUE_TEXT, text.data, text.size, out, error);
done:
    wp_buffer_free(&text);
    return status;
}
