/* "Did you mean ...?" */
#include "base/checked.h"
#include "waypost.h"

#include <string.h>

enum { LONGEST = 256, MOST_EDITS = 3 };

/* Letter case and the choice between - and _ are never what tells two names apart. */
static int fold(char c) {
    if (c >= 'A' && c <= 'Z') {
        return c - 'A' + 'a';
    }
    return c == '_' ? '-' : c;
}

static size_t common_start(const char *a, const char *b) {
    size_t same = 0;
    while (a[same] && fold(a[same]) == fold(b[same])) {
        same++;
    }
    return same;
}

/* Counts insertions, deletions, changes and swaps of neighbours. Gives up with SIZE_MAX once they
 * pass `limit`, which keeps a search through many long names cheap. */
static size_t edit_distance(const char *a, const char *b, size_t limit) {
    size_t same = common_start(a, b);
    a += same;
    b += same;
    size_t a_length = strlen(a);
    size_t b_length = strlen(b);
    if (b_length > LONGEST || a_length > b_length + limit || b_length > a_length + limit) {
        return SIZE_MAX;
    }
    uint16_t rows[3][LONGEST + 1] = {{0}};
    for (size_t j = 0; j <= b_length; j++) {
        rows[0][j] = (uint16_t)j;
    }
    for (size_t i = 1; i <= a_length; i++) {
        uint16_t *row = rows[i % 3];
        const uint16_t *above = rows[(i + 2) % 3];
        const uint16_t *two_above = rows[(i + 1) % 3];
        uint64_t least = row[0] = (uint16_t)i;
        for (size_t j = 1; j <= b_length; j++) {
            uint64_t cost = wp_min(wp_min(above[j], row[j - 1]) + 1,
                                   above[j - 1] + (fold(a[i - 1]) != fold(b[j - 1])));
            if (i > 1 && j > 1 && fold(a[i - 1]) == fold(b[j - 2]) &&
                fold(a[i - 2]) == fold(b[j - 1])) {
                cost = wp_min(cost, two_above[j - 2] + 1U);
            }
            row[j] = (uint16_t)cost;
            least = wp_min(least, cost);
        }
        if (least > limit) {
            return SIZE_MAX;
        }
    }
    size_t distance = rows[a_length % 3][b_length];
    return distance <= limit ? distance : SIZE_MAX;
}

const char *wp_word_suggest(const char *word, const char *const *candidates, size_t count) {
    if (!word) {
        return NULL;
    }
    /* The dashes of a flag are no evidence of what was meant. */
    size_t letters = strlen(word + strspn(word, "-"));
    size_t limit = wp_min((letters + 1) / 3, MOST_EDITS);
    const char *best = NULL;
    size_t best_distance = SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        if (!candidates[i]) {
            continue;
        }
        size_t distance = edit_distance(word, candidates[i], limit);
        /* An abbreviation counts, but less than any misspelling. */
        if (distance == SIZE_MAX && letters >= 3 && !word[common_start(word, candidates[i])]) {
            distance = MOST_EDITS + strlen(candidates[i]);
        }
        if (distance < best_distance) {
            best = candidates[i];
            best_distance = distance;
        }
    }
    return best;
}
