/* Durations and sizes. All arithmetic is on integers and all letters are ASCII, so that the locale
 * changes nothing and "0.1s" is exact. */
#include "base/checked.h"
#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define SECOND UINT64_C(1000000000)
#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)
#define DAY (24 * HOUR)

typedef struct unit {
    const char *names; /* in lower case, each followed by a space */
    uint64_t scale;
} unit;

static const unit TIME_UNITS[] = {
    {"ns nanosecond nanoseconds ", 1},
    {"us \xc2\xb5s \xce\xbcs microsecond microseconds ", 1000},
    {"ms msec millisecond milliseconds ", 1000000},
    {"s sec secs second seconds ", SECOND},
    {"m min mins minute minutes ", MINUTE},
    {"h hr hrs hour hours ", HOUR},
    {"d day days ", DAY},
    {"w week weeks ", 7 * DAY},
};

static const unit SIZE_UNITS[] = {
    {"b byte bytes ", 1},
    {"k kb ", UINT64_C(1000)},
    {"m mb ", UINT64_C(1000000)},
    {"g gb ", UINT64_C(1000000000)},
    {"t tb ", UINT64_C(1000000000000)},
    {"p pb ", UINT64_C(1000000000000000)},
    {"e eb ", UINT64_C(1000000000000000000)},
    {"ki kib ", UINT64_C(1) << 10U},
    {"mi mib ", UINT64_C(1) << 20U},
    {"gi gib ", UINT64_C(1) << 30U},
    {"ti tib ", UINT64_C(1) << 40U},
    {"pi pib ", UINT64_C(1) << 50U},
    {"ei eib ", UINT64_C(1) << 60U},
};

typedef struct grammar {
    const char *noun;
    const char *advice;
    const unit *units;
    size_t unit_count;
    uint64_t bare_scale;
    bool sums; /* as in 1h30m */
} grammar;

static const grammar DURATION = {"duration", "Write it like 90s, 10m, 1.5h, 1h30m or 2d.",
                                 TIME_UNITS, WP_COUNT(TIME_UNITS),
                                 SECOND,     true};
static const grammar SIZE = {
    "size", "Write it like 4096, 500MB or 2GiB.", SIZE_UNITS, WP_COUNT(SIZE_UNITS), 1, false};

/* whole + numerator / denominator */
typedef struct decimal {
    uint64_t whole; /* UINT64_MAX if it is too large */
    uint64_t numerator;
    uint64_t denominator;
} decimal;

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static int lower(char c) {
    return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

static const char *skip_spaces(const char *at) {
    return at + strspn(at, " \t\r\n");
}

static size_t word_length(const char *at) {
    size_t length = 0;
    while ((lower(at[length]) >= 'a' && lower(at[length]) <= 'z') ||
           (unsigned char)at[length] >= 0x80) {
        length++;
    }
    return length;
}

/* Returns the end of the number at `at`, or NULL if there is none. */
static const char *read_decimal(const char *at, decimal *number) {
    *number = (decimal){.denominator = 1};
    if (!is_digit(at[0]) && !(at[0] == '.' && is_digit(at[1]))) {
        return NULL;
    }
    for (; is_digit(*at); at++) {
        if (!wp_multiply(number->whole, 10, &number->whole) ||
            !wp_add(number->whole, (uint64_t)(*at - '0'), &number->whole)) {
            number->whole = UINT64_MAX;
        }
    }
    if (*at == '.') {
        for (at++; is_digit(*at); at++) {
            if (number->denominator <= UINT64_MAX / 10) {
                number->numerator = number->numerator * 10 + (uint64_t)(*at - '0');
                number->denominator *= 10;
            }
        }
    }
    return at;
}

static bool add_scaled(const decimal *number, uint64_t scale, uint64_t *total) {
    uint64_t part = (uint64_t)(((__uint128_t)number->numerator * scale + number->denominator / 2) /
                               number->denominator);
    uint64_t whole = 0;
    return wp_multiply(number->whole, scale, &whole) && wp_add(*total, whole, total) &&
           wp_add(*total, part, total);
}

/* 0 for an unknown unit. */
static uint64_t unit_scale(const grammar *kind, const char *word, size_t length) {
    for (size_t i = 0; i < kind->unit_count; i++) {
        for (const char *name = kind->units[i].names; *name; name += strcspn(name, " ") + 1) {
            size_t same = 0;
            while (same < length && lower(word[same]) == name[same]) {
                same++;
            }
            if (same == length && name[same] == ' ') {
                return kind->units[i].scale;
            }
        }
    }
    return 0;
}

static wp_status refuse(const grammar *kind, const char *text, const char *cause, wp_error *error) {
    return WP_FAIL(error, WP_INVALID, "\"%.200s\" is not a %s%s. %s", text, kind->noun, cause,
                   kind->advice);
}

static wp_status parse(const grammar *kind, const char *text, uint64_t *total, wp_error *error) {
    text = text ? text : "";
    const char *at = skip_spaces(text);
    if (*at == '-') {
        return refuse(kind, text, ": it is negative", error);
    }
    uint64_t previous = UINT64_MAX;
    *total = 0;
    do {
        decimal number;
        at = read_decimal(at, &number);
        if (!at) {
            return refuse(kind, text, "", error);
        }
        at = skip_spaces(at);
        size_t length = word_length(at);
        if (length == 0 && (*at || previous != UINT64_MAX)) {
            return refuse(kind, text, *at ? "" : ": its last number has no unit", error);
        }
        uint64_t scale = length ? unit_scale(kind, at, length) : kind->bare_scale;
        if (scale == 0) {
            char cause[80];
            (void)snprintf(cause, sizeof cause, ": \"%.*s\" is not a unit", (int)wp_min(length, 40),
                           at);
            return refuse(kind, text, cause, error);
        }
        if (scale >= previous) {
            return refuse(kind, text, ": each unit must be smaller than the one before", error);
        }
        if (!add_scaled(&number, scale, total)) {
            return refuse(kind, text, ": it is too large", error);
        }
        previous = scale;
        at = skip_spaces(at + length);
    } while (*at && kind->sums);
    return *at ? refuse(kind, text, "", error) : WP_OK;
}

wp_status wp_duration_parse(const char *text, int64_t *duration_ns, wp_error *error) {
    uint64_t total = 0;
    WP_TRY(parse(&DURATION, text, &total, error));
    *duration_ns = (int64_t)total;
    return WP_OK;
}

wp_status wp_size_parse(const char *text, uint64_t *size_bytes, wp_error *error) {
    uint64_t total = 0;
    WP_TRY(parse(&SIZE, text, &total, error));
    *size_bytes = total;
    return WP_OK;
}

static uint64_t divide_rounding(uint64_t value, uint64_t divisor) {
    return (uint64_t)(((__uint128_t)value + divisor / 2) / divisor);
}

/* Writes three significant digits at most, and returns the power of 1000 that they count. */
static unsigned significant_digits(uint64_t value, char digits[16]) {
    uint64_t divisor = 1;
    unsigned dropped = 0;
    while (divide_rounding(value, divisor) >= 1000) {
        divisor *= 10;
        dropped++;
    }
    unsigned kept = (unsigned)divide_rounding(value, divisor) % 1000;
    unsigned decimals = (3 - dropped % 3) % 3;
    for (; decimals > 0 && kept % 10 == 0; decimals--) {
        kept /= 10;
    }
    unsigned one = decimals == 2 ? 100 : 10;
    if (decimals) {
        (void)snprintf(digits, 16, decimals == 2 ? "%u.%02u" : "%u.%u", kept / one, kept % one);
    } else {
        (void)snprintf(digits, 16, "%u", kept);
    }
    return (dropped + 2) / 3;
}

const char *wp_size_format(uint64_t size_bytes, char text[32]) {
    static const char *const names[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    char digits[16];
    unsigned power = significant_digits(size_bytes, digits);
    (void)snprintf(text, 32, "%s %s", digits, names[power]);
    return text;
}

const char *wp_duration_format(int64_t duration_ns, char text[32]) {
    static const uint64_t scales[] = {SECOND, MINUTE, HOUR, DAY};
    static const char letters[] = "smhd";
    static const char *const short_names[] = {"ns", "us", "ms", "s"};
    const char *sign = duration_ns < 0 ? "-" : "";
    uint64_t length = duration_ns < 0 ? 0 - (uint64_t)duration_ns : (uint64_t)duration_ns;

    if (divide_rounding(length, SECOND / 10) < 600) {
        char digits[16];
        unsigned power = significant_digits(length, digits);
        (void)snprintf(text, 32, "%s%s%s", sign, digits, length ? short_names[power] : "s");
        return text;
    }
    /* The two largest units, chosen after rounding so that 59m59.9s reads 1h. */
    size_t large = 1;
    while (large < 3 &&
           divide_rounding(length, scales[large - 1]) >= scales[large + 1] / scales[large - 1]) {
        large++;
    }
    uint64_t count = divide_rounding(length, scales[large - 1]);
    uint64_t ratio = scales[large] / scales[large - 1];
    int used = snprintf(text, 32, "%s%" PRIu64 "%c", sign, count / ratio, letters[large]);
    if (count % ratio) {
        (void)snprintf(text + used, 32 - (size_t)used, "%" PRIu64 "%c", count % ratio,
                       letters[large - 1]);
    }
    return text;
}
