/* How alike two names are, across the habits of different frameworks. */
#include "names/pairing.h"

#include "base/checked.h"

#include <string.h>

enum { WORD_BYTES = 32, ROLE_BONUS = 200 };

static const char DIGITS[] = "0123456789";

typedef struct synonym {
    const char *word;
    const char *meaning; /* empty for a word that says nothing */
    wp_role role;
} synonym;

static const synonym SYNONYMS[] = {
    {"weight", "weight", WP_ROLE_WEIGHT},
    {"weights", "weight", WP_ROLE_WEIGHT},
    {"w", "weight", WP_ROLE_WEIGHT},
    {"kernel", "weight", WP_ROLE_WEIGHT},
    {"gamma", "weight", WP_ROLE_WEIGHT},
    {"scale", "weight", WP_ROLE_WEIGHT},
    {"bias", "bias", WP_ROLE_BIAS},
    {"biases", "bias", WP_ROLE_BIAS},
    {"b", "bias", WP_ROLE_BIAS},
    {"beta", "bias", WP_ROLE_BIAS},
    {"mean", "mean", WP_ROLE_MEAN},
    {"var", "var", WP_ROLE_VARIANCE},
    {"variance", "var", WP_ROLE_VARIANCE},
    {"embedding", "embed", WP_ROLE_WEIGHT},
    {"embeddings", "embed", WP_ROLE_WEIGHT},
    {"q", "query", 0},
    {"k", "key", 0},
    {"v", "value", 0},
    {"o", "out", 0},
    {"output", "out", 0},
    {"attention", "attn", 0},
    {"ln", "norm", 0},
    {"bn", "norm", 0},
    {"layernorm", "norm", 0},
    {"normalization", "norm", 0},
    {"dense", "fc", 0},
    {"linear", "fc", 0},
    {"ffn", "mlp", 0},
    {"layers", "layer", 0},
    {"block", "layer", 0},
    {"blocks", "layer", 0},
    {"moving", "", 0},
    {"running", "", 0},
    {"params", "", 0},
};

/* These ignore the locale, unlike <ctype.h>. */
static bool is_upper(char c) {
    return c >= 'A' && c <= 'Z';
}

static bool is_letter(char c) {
    return is_upper(c) || (c >= 'a' && c <= 'z') || (uint8_t)c >= 0x80;
}

static void add_feature(wp_features *features, uint64_t hash) {
    features->letters[hash >> 62U] |= UINT64_C(1) << (hash >> 56U & 63U);
}

static void add_word(wp_features *features, const char *word) {
    features->role = WP_ROLE_UNKNOWN;
    features->kernel = strcmp(word, "kernel") == 0;
    for (size_t i = 0; i < WP_COUNT(SYNONYMS); i++) {
        if (*word == *SYNONYMS[i].word && strcmp(word, SYNONYMS[i].word) == 0) {
            features->role = SYNONYMS[i].role;
            word = SYNONYMS[i].meaning;
            break;
        }
    }
    if (!*word) {
        return;
    }
    uint64_t whole = 0;
    uint64_t before = 0;
    for (const char *at = word; *at; at++) {
        add_feature(features, wp_stir(wp_stir(0, before), (uint8_t)*at));
        before = (uint8_t)*at;
        whole = wp_stir(whole, before);
    }
    add_feature(features, wp_stir(whole, 1));
    features->words = wp_stir(features->words, whole);
}

size_t wp_name_stem_bytes(const char *name) {
    const char *end = strstr(name, "/.ATTRIBUTES/");
    size_t size = end ? (size_t)(end - name) : strlen(name);
    return size > 2 && strncmp(name + size - 2, ":0", 2) == 0 ? size - 2 : size;
}

void wp_features_of(const char *name, wp_features *features) {
    const char *end = name + wp_name_stem_bytes(name);
    *features = (wp_features){0};
    for (const char *at = name; at < end;) {
        if (is_letter(*at)) {
            char word[WORD_BYTES] = {0};
            size_t size = 0;
            do {
                word[size++] = (char)(is_upper(*at) ? *at - 'A' + 'a' : *at);
                at++;
            } while (size + 1 < WORD_BYTES && is_letter(*at) &&
                     !(is_upper(*at) && !is_upper(at[-1])));
            add_word(features, word);
        } else {
            at++;
        }
    }
}

int wp_likeness(const wp_features *a, const wp_features *b) {
    if (a->role && b->role && a->role != b->role) {
        return -1;
    }
    int both = 0;
    int either = 0;
    for (size_t i = 0; i < WP_COUNT(a->letters); i++) {
        both += __builtin_popcountll(a->letters[i] & b->letters[i]);
        either += __builtin_popcountll(a->letters[i] | b->letters[i]);
    }
    int overlap = either ? (WP_MOST_ALIKE - ROLE_BONUS) * both / either : 0;
    return overlap + (a->role == b->role ? ROLE_BONUS : 0);
}

int wp_numbers_compare(const char *a, const char *b) {
    for (;;) {
        a += strcspn(a, DIGITS);
        b += strcspn(b, DIGITS);
        size_t a_size = strspn(a, DIGITS);
        size_t b_size = strspn(b, DIGITS);
        if (a_size != b_size || !a_size) {
            return WP_ORDER(a_size, b_size);
        }
        int order = memcmp(a, b, a_size);
        if (order) {
            return order;
        }
        a += a_size;
        b += b_size;
    }
}
