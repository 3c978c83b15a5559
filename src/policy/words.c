#include "policy/words.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

static bool is_among(const char *words, const char *word, size_t size) {
    char spaced[32];
    if (size + 3 > sizeof spaced) {
        return false;
    }
    (void)snprintf(spaced, sizeof spaced, " %.*s ", (int)size, word);
    return strcasestr(words, spaced) != NULL;
}

/* A word ends at a sign or at a capital after two small letters, so "mAP" and "mIoU" stay whole. */
static size_t word_size(const unsigned char *word) {
    size_t size = 0;
    while (isalnum(word[size]) && !(size > 1 && isupper(word[size]) && islower(word[size - 1]) &&
                                    islower(word[size - 2]))) {
        size++;
    }
    return size;
}

bool wp_name_has_word(const char *name, const char *words) {
    for (size_t size = 0; name && *name; name += size ? size : 1) {
        size = word_size((const unsigned char *)name);
        size_t stem = size;
        while (stem > 0 && isdigit((unsigned char)name[stem - 1])) {
            stem--;
        }
        if (is_among(words, name, size) || is_among(words, name, stem)) {
            return true;
        }
    }
    return false;
}
